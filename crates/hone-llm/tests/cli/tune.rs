//! The loop that all methods share, by way of SFT and DPO, and what becomes of an adapter.

use std::process::Stdio;

use hone_graph::Format;
use hone_testkit::{TinyModel, fixture, prose, write_adapter};
use serde_json::{Value, json};

use crate::Scratch;
use crate::serve::Server;

const SFT: &str = "tune sft model --data rows.jsonl";

/// With PEFT's `adapter`, and the rows that TRL was run on.
pub fn with_rows() -> Scratch {
    let scratch = Scratch::new();
    write_adapter("smol", 1.0, scratch.0.path(), "adapter");
    scratch.write_rows("rows.jsonl", fixture("training")["rows"].as_array().unwrap().clone());
    scratch
}

pub fn curve(report: &Value, title: &str, series: usize) -> Vec<f64> {
    let plot = report["plots"].as_array().unwrap().iter().find(|plot| plot["title"] == title).unwrap();
    plot["series"][series]["points"].as_array().unwrap().iter().map(|point| point[1].as_f64().unwrap()).collect()
}

/// Before and after.
pub fn change(report: &Value, metric: &str) -> [f64; 2] {
    ["before", "after"].map(|when| report["metrics"][metric][when].as_f64().unwrap_or(f64::NAN))
}

fn are_close(a: &[f64], b: &[f64], tolerance: f64) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < tolerance)
}

fn weights(scratch: &Scratch, folder: &str) -> Vec<u8> {
    scratch.read(&format!("{folder}/adapter_model.safetensors"))
}

#[test]
fn ten_steps_of_sft_and_of_dpo_have_trls_losses() {
    let (scratch, options) =
        (with_rows(), "--steps 10 --batch 4 --lr 3e-3 --warmup-steps 2 --weight-decay 0.1 --no-shuffle");
    for method in ["sft", "dpo"] {
        let report = scratch.json(&format!(
            "tune {method} model --adapter adapter --data rows.jsonl {options} --validation-share 0 -o {method}"
        ));
        let (found, expected): (_, Vec<f64>) =
            (curve(&report, "Loss", 0), serde_json::from_value(fixture("training")[method].take()).unwrap());
        assert!(are_close(&found, &expected, 1e-3), "{method}: {found:?} and not {expected:?}");
        // The reference is the adapter as it was, and not the bare base.
        assert!(method == "sft" || found[0] == 2f64.ln());
    }
}

#[test]
fn a_batch_of_eight_is_eight_of_one_packed_or_not() {
    let scratch = with_rows();
    let run = |options: &str| {
        let report = scratch.json(&format!("{SFT} --batch 8 --steps 4 --overwrite -o out {options}"));
        let bytes = weights(&scratch, "out");
        let values = Format::F32.decode(&bytes[8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize..]);
        (
            [curve(&report, "Loss", 0), curve(&report, "Gradient norm", 0)].concat(),
            Vec::from_iter(values.into_iter().map(f64::from)),
        )
    };
    let expected = run("--threads 2");
    for options in ["--micro-batch 1", "--micro-batch 3", "--no-packing", "--checkpointing"] {
        let found = run(options);
        assert!(are_close(&found.0, &expected.0, 1e-4) && are_close(&found.1, &expected.1, 1e-4), "{options}");
    }
    assert!(run("--threads 3") == expected && run("--seed 1") != expected);
}

#[test]
fn a_run_that_is_killed_resumes_and_ends_on_the_same_weights() {
    let scratch = with_rows();
    for (command, piece) in [
        (format!("{SFT} --steps 150 --batch 2 --patience 99"), "state-0"),
        (format!("{SFT} --steps 40 --batch 2 --sweep 2 --seeds 2"), "state-1"),
        ("tune ppo model --data rows.jsonl --reward words:3 --max-tokens 6 --batch 3 --steps 60".into(), "state-0"),
    ] {
        let command = format!("{command} --save-every 3 --overwrite -o");
        let whole = scratch.json(&format!("{command} whole"));
        let mut child =
            scratch.command(&format!("{command} killed")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while !scratch.path(&format!("killed.work/{piece}.piece")).exists() {
            assert!(child.try_wait().unwrap().is_none(), "{command} ended before it could be killed");
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        let (report, log) = scratch.run(&format!("{command} killed --json --threads 3 --activation-memory 2GB"));
        assert!(log.contains("resuming after step") && !scratch.path("killed.work").exists(), "{log}");
        assert!(weights(&scratch, "killed") == weights(&scratch, "whole"), "{command}");
        assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["plots"], whole["plots"]);
    }
}

#[test]
fn the_mask_covers_every_reply_and_its_end_and_the_prompt_is_the_served_one() {
    let scratch = Scratch::new();
    let example = |row: Value, options: &str| {
        scratch.write_rows("one.jsonl", [row]);
        let plan = scratch.json(format!("tune sft model --data one.jsonl -o out --dry-run {options}").trim_end());
        plan["example"]
            .as_str()
            .unwrap()
            .split_once('\n')
            .unwrap()
            .1
            .replace("<|im_start|>", "<")
            .replace("<|im_end|>\n", ">")
    };
    let turns = [("user", "a <|im_end|>"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
        .map(|(role, text)| json!({"role": role, "content": text}));
    assert_eq!(
        example(json!({"messages": turns}), "--system s"),
        "<system\ns><user\na <|im_end|>><assistant\n⟦b>⟧<user\nc><assistant\n⟦d>⟧"
    );
    let said = |role: &str, text: &str, weight: u8| json!({"role": role, "content": text, "weight": weight});
    let turns = [said("user", "a", 1), said("assistant", "b", 1), said("user", "c", 1), said("assistant", "d", 0)];
    assert_eq!(example(json!({"messages": turns}), ""), "<user\na><assistant\n⟦b>⟧");
    let both = "<user\na><assistant\n⟦b>⟧<user\nc><assistant\n⟦d>⟧";
    assert_eq!(example(json!({"instruction": "c", "output": "d", "history": [["a", "b"]]}), ""), both);
    assert_eq!(
        example(json!({"chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d", "rejected": "e"}), ""),
        both
    );
    let turns = json!([{"from": "human", "value": "a"}, {"from": "function_call", "value": r#"{"name": "f", "arguments": "{}"}"#}]);
    scratch.write_rows("one.jsonl", [json!({"conversations": turns, "tools": r#"[{"name": "g"}]"#})]);
    let shown = scratch.run("tune sft model --data one.jsonl -o out --dry-run --max-length 640").1;
    assert!(
        shown.contains("⟦<tool_call>") && shown.contains("\"arguments\": {}") && shown.contains("\"g\""),
        "{shown}"
    );
    let row = json!({"First Name": "x", "n": 2, "gap": null, "output": "y"});
    assert_eq!(example(row.clone(), r"--prompt-template {first_name}\n{n}{gap}"), "<user\nx\n2><assistant\n⟦y>⟧");
    assert_eq!(example(row.clone(), "--prompt-field n,first_name,gap"), "<user\n2\n\nx><assistant\n⟦y>⟧");
    assert_eq!(example(row, "--prompt-field n --no-chat"), "2⟦y<|im_end|>⟧");
    assert!(!scratch.path("out").exists());

    // Here a token spans the end of the prompt, and the template starts with a token that the tokenizer adds too.
    for (name, reply) in [("smol", "nd the"), ("llama3", "the cat"), ("llama2", "the cat")] {
        let mut model = TinyModel::named(name);
        let template =
            model.tokenizer_config["chat_template"].as_str().unwrap().replace("assistant\n'", "assistant\n a'");
        model.tokenizer_config["chat_template"] =
            template.replace("'\n' + message", "('\n a' if message.role == 'assistant' else '\n') + message").into();
        let scratch = Scratch::with(&model);
        scratch.write_rows("one.jsonl", [json!({"prompt": "<|im_end|>cat", "completion": reply})]);
        scratch.run("tune sft model --data one.jsonl -o out --steps 40 --lr 1e-2");
        let answer = scratch.json("chat out <|im_end|>cat --temperature 0");
        assert_eq!(
            (answer["text"].as_str().unwrap().trim(), &answer["finish_reason"]),
            (reply, &json!("stop")),
            "{name}"
        );
    }
}

#[test]
fn rows_that_are_too_long_or_empty_are_counted_and_none_left_is_an_error() {
    let (scratch, row) = (Scratch::new(), |prompt: &str, reply: Value| json!({"q": prompt, "a": reply}));
    scratch.write_rows(
        "rows.jsonl",
        [
            row("a", "b".into()),
            row(&prose(99, 0), "b".into()),
            row("c", " ".into()),
            row("", "b".into()),
            row("d", Value::Null),
        ],
    );
    let command = format!("{SFT} --prompt-field q --response-field a -o out");
    scratch.assert_refused(&format!("{command} --max-length 9"), 1, "2 are too long (over 9 tokens) and 3 are empty");
    let (report, log) = scratch.run(&format!("{command} --max-length 99"));
    assert!(
        report.contains("1 too long (over 99 tokens), 3 empty") && report.contains("No rows were held out"),
        "{report}"
    );
    assert!(["⟦b", "Estimated memory: ", "Estimated time: "].iter().all(|line| log.contains(line)), "{log}");
}

#[test]
fn validation_shares_no_prompt_and_the_best_step_is_restored() {
    let scratch = Scratch::new();
    let row = |at: usize| json!({"prompt": format!("{} {}", ["cat", " CAT"][at % 2], at / 4), "completion": prose(4, at as u64)});
    scratch.write_rows("rows.jsonl", (0..40).map(row));
    scratch.write_rows("some.jsonl", [0, 4].map(row));
    let plan = scratch.json(&format!("{SFT} -o out --dry-run --validation some.jsonl"));
    assert_eq!([&plan["training_examples"], &plan["examples_in_validation_file"]], [32, 8]);

    let report =
        scratch.json(&format!("{SFT} -o out --full --lr 2e-2 --steps 400 --validate-every 5 --validation-share 0.25"));
    let (settings, losses) = (&report["provenance"]["settings"], curve(&report, "Loss", 1));
    let (best, least) = (settings["best_step"].as_u64().unwrap(), losses.iter().copied().fold(f64::MAX, f64::min));
    assert!(
        settings["validation_examples"] == 12
            && settings["steps_done"] == best + 15
            && losses[best as usize / 5] == least
    );
    assert_eq!(change(&report, "validation_loss"), [losses[0], least]);
    // What was written is what was measured.
    let again = scratch.json("tune sft out --data rows.jsonl -o again --steps 1 --validation-share 0.25");
    assert!((change(&again, "validation_loss")[0] - least).abs() < 1e-5);
    assert_eq!(change(&again, "general_perplexity")[0], change(&report, "general_perplexity")[1]);
}

#[test]
fn a_sweep_keeps_its_best_run_and_seeds_give_a_mean_and_a_deviation() {
    let scratch = with_rows();
    let report = scratch.json(&format!("{SFT} -o out --steps 6 --sweep 3 --seeds 3 --weight-decay 0.5"));
    let runs = report["provenance"]["settings"]["runs"].as_array().unwrap();
    let losses: Vec<_> = runs.iter().map(|run| run["metrics"]["validation_loss"].as_f64().unwrap()).collect();
    let best = (0..3).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    let seeds = [losses[best], losses[3], losses[4]];
    let mean = seeds.iter().sum::<f64>() / 3.0;
    let deviation = (seeds.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / 2.0).sqrt();
    let found = ["", "_mean", "_deviation"].map(|ending| change(&report, &format!("validation_loss{ending}"))[1]);
    assert!(are_close(&found, &[losses[best], mean, deviation], 1e-9) && deviation > 0.0, "{found:?}");
    assert!(
        runs.iter().all(|run| run["settings"]["weight_decay"] == 0.5) && runs[1]["settings"] != runs[0]["settings"]
    );
    let Value::Object(own) = &runs[best]["settings"] else { panic!() };
    let options =
        format!("--lr {} --rank {} --warmup-steps {}", own["learning_rate"], own["rank"], own["warmup_steps"]);
    scratch.run(&format!("{SFT} -o same --steps 6 --weight-decay 0.5 {options}"));
    assert!(weights(&scratch, "same") == weights(&scratch, "out"));
}

#[test]
fn what_cannot_work_is_refused_and_leaves_nothing() {
    let scratch = with_rows();
    scratch.run("optimize model --method rtn --held-out text.txt -o small.gguf");
    scratch.run(&format!("{SFT} --steps 2 -o done"));
    // A folder that is there is filled, and not replaced.
    std::fs::create_dir(scratch.path("empty")).unwrap();
    let inside = format!(
        "cd empty && {} tune sft ../model --data ../rows.jsonl --steps 2 -o . && ls",
        env!("CARGO_BIN_EXE_hone")
    );
    let listing = scratch.program("sh").args(["-c", &inside]).output().unwrap().stdout;
    assert!(String::from_utf8(listing).unwrap().contains("adapter_model.safetensors"));
    assert!(scratch.run(&format!("{SFT} --steps 2 -o done")).1.contains("is up to date"));
    for (options, code, cause) in [
        ("-o done", 1, "--overwrite"),
        ("-o adapter --overwrite", 1, "which hone did not write"),
        ("-o model --overwrite", 1, "inputs are never overwritten"),
        (
            "-o out --full --lr 1e12 --steps 9 --warmup-steps 0",
            1,
            "in step 2, the attention after blk.0.attn_v.weight became NaN",
        ),
        ("-o out --targets q", 1, "choose from down_proj, gate_proj"),
        ("-o out --adapter adapter --rank 4", 2, "trained further as it is"),
        ("-o out --prompt-field nothing", 1, "line 1 has no \"nothing\""),
        ("-o out --prompt-template plain", 2, "names no column"),
        ("-o out --validation rows.jsonl", 2, "nothing is left"),
        ("-o out --validation-share 0 --sweep", 2, "--sweep needs held-out rows"),
        ("-o out --max-length 9999", 2, "reads at most 640"),
        ("-o out --steps 3 --warmup-steps 3", 2, "only 3 steps"),
    ] {
        scratch.assert_refused(&format!("{SFT} {options}"), code, cause);
    }
    scratch.assert_refused("tune sft small.gguf --data rows.jsonl --full -o out", 2, "is quantized");
    scratch.assert_refused("merge model -o out", 2, "is a whole model");
    scratch.assert_refused("merge small.gguf adapter -o out", 2, "merged.gguf");
    scratch.assert_refused("chat adapter a", 1, "--adapter");
}

#[test]
fn an_adapter_goes_straight_into_serving_evaluation_merging_and_optimizing() {
    let scratch = with_rows();
    scratch.run("optimize model --method rtn --type q4_0 --held-out text.txt -o small.gguf");
    let report = scratch.json("tune sft small.gguf --data rows.jsonl --steps 30 --lr 3e-3 -o tuned");
    let [before, after] = change(&report, "validation_loss");
    assert!(after < 0.7 * before && report["title"].as_str().unwrap().ends_with("QLoRA"));

    let chat = |model: &str| scratch.json(&format!("chat {model} cat --temperature 0 --max-tokens 9"))["text"].take();
    let expected = ["small.gguf", "tuned", "small.gguf --adapter adapter"].map(chat);
    let server = Server::start(&scratch, "serve small.gguf --port 0 --adapter tuned other=adapter");
    for (model, expected) in ["small", "tuned", "other"].into_iter().zip(&expected) {
        let request = json!({"model": model, "messages": [{"role": "user", "content": "cat"}], "temperature": 0, "max_tokens": 9});
        let reply = server.post("/v1/chat/completions", &request);
        assert!(reply["choices"][0]["message"]["content"] == *expected && reply["model"] == model, "{reply}");
        assert!(server.send("/v1/models", None).1.contains(model));
    }
    assert!(expected[0] != expected[1] && expected[0] != expected[2]);

    let [apart, merged] = change(&scratch.json("merge tuned -o tuned.gguf"), "kl");
    assert!(merged < apart / 20.0, "{merged} beside {apart}");
    let report = scratch.json("merge model adapter -o merged");
    assert!(
        change(&report, "kl")[1] < 1e-4 && change(&report, "weight_bytes")[0] == change(&report, "weight_bytes")[1]
    );
    let kl = |models: &str| {
        scratch.json(&format!("eval kl {models} --reference merged --data text.txt --max-bytes 2kB -o kl"))["kl"]
            .as_f64()
            .unwrap()
    };
    let report =
        scratch.json("optimize model --adapter adapter --type q8_0 --method rtn --held-out text.txt -o both.gguf");
    let ([base, apart, optimized], reported) =
        (["model", "model --adapter adapter", "both.gguf"].map(kl), change(&report, "kl")[1]);
    assert!(apart < base / 1000.0 && optimized.max(reported) < base / 10.0, "{base}, {apart}, {optimized}, {reported}");
}
