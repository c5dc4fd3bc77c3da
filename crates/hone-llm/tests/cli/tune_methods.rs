//! Each method learns what it is for, and its result can be used.

use hone_testkit::{TinyModel, prose};
use serde_json::json;

use crate::Scratch;
use crate::tune::{change, curve};

const ANIMALS: [&str; 3] = ["cat", "12", "there"];

/// Noise, with the animals whose bits are set.
fn text_with(animals: usize, seed: usize) -> String {
    let noise = |at: usize| ["on", "in", "and", "is", "he"][(seed / 5usize.pow(at as u32)) % 5];
    (0..3)
        .map(|at| format!("{} {}", noise(at), if animals >> at & 1 == 1 { ANIMALS[at] } else { "" }))
        .collect::<Vec<_>>()
        .join(" ")
}

fn with_prompts() -> Scratch {
    let scratch = Scratch::new();
    scratch.write_rows(
        "rows.jsonl",
        (0..80).map(
            |at| json!({"prompt": text_with(0, at), "chosen": "cat", "rejected": prose(1 + at % 3, at as u64) + "x"}),
        ),
    );
    scratch
}

#[test]
fn grpo_and_ppo_raise_a_reward_from_a_check_a_command_or_a_model() {
    let scratch = with_prompts();
    let ranked = scratch.json("tune reward model --data rows.jsonl --steps 30 --lr 3e-3 -o scorer");
    assert_eq!(change(&ranked, "preference_accuracy")[1], 1.0);
    // Each line of JSON gives one if its reply starts with a small letter.
    scratch.write("reward.sh", r#"sed 's/.*"completion":"[a-z].*/1/; t; s/.*/{"reward": 0}/'"#);
    for (method, reward) in [
        ("grpo", "--reward regex:^[a-z]"),
        ("ppo", "--reward regex:^[a-z]"),
        ("grpo", "--reward-command sh${IFS}reward.sh"),
        ("grpo", "--reward-model scorer --kl 0.01 --updates 2"),
    ] {
        let report = scratch.json(&format!(
            "tune {method} model --data rows.jsonl {reward} --max-tokens 2 --steps 80 --lr 2e-3 --batch 8 --patience 0 --overwrite -o out"
        ));
        let [before, after] = change(&report, "reward");
        assert!(after > before + 0.2, "{method} {reward}: from {before} to {after}");
    }
    let idle =
        scratch.json("tune grpo model --data rows.jsonl --reward regex:unheard --max-tokens 2 --steps 2 -o idle");
    assert!(curve(&idle, "Gradient norm", 0) == [0.0; 2] && idle["notes"].to_string().contains("the same reward"));
    for (options, code, cause) in [
        ("--reward-command false", 1, "failed"),
        ("--reward-command true", 1, "printed 0 numbers"),
        ("--reward-command cat", 1, "in place of a finite number"),
        ("--reward-command exec${IFS}sleep${IFS}9 --reward-timeout 50ms", 1, "did not end"),
        ("--reward-model model", 2, "does not give one score"),
        ("--reward json --samples 1", 2, "2 or more"),
        ("--reward json --clip 0.1", 2, "--clip does nothing"),
        ("--reward exact --prompt-field prompt --response-field answer", 1, "has no \"answer\""),
    ] {
        scratch.assert_refused(
            &format!("tune grpo model --data rows.jsonl --max-tokens 2 -o new {options}"),
            code,
            cause,
        );
    }
}

#[test]
fn dpo_comes_to_prefer_the_chosen_replies() {
    let report = with_prompts().json("tune dpo model --data rows.jsonl --lr 1e-3 -o out");
    assert_eq!(change(&report, "preference_accuracy"), [0.5, 1.0]);
}

#[test]
fn a_classifier_learns_one_label_or_several_and_suggests_a_threshold() {
    for (name, options) in [("distilbert", "--lr 2e-3"), ("smol", "--lr 5e-3"), ("modernbert", "--rank 4 --lr 1e-2")] {
        let scratch = Scratch::with(&TinyModel::named(name));
        scratch.write_rows(
            "one.jsonl",
            (0..240).map(|at| json!({"text": text_with(1 << (at % 3), at / 3), "kind": ANIMALS[at % 3]})),
        );
        let report = scratch.json(&format!(
            "tune classify model --data one.jsonl --label-field kind --steps 60 --batch 8 {options} -o out"
        ));
        assert!(
            change(&report, "accuracy")[1] > 0.9 && change(&report, "answered_accuracy")[1] >= 0.95,
            "{name}: {}",
            report["metrics"]
        );
        assert!(change(&report, "abstain_threshold")[1] > 0.33 && change(&report, "general_similarity")[1] < 0.9999);
        scratch.write("new.txt", text_with(4, 124));
        assert_eq!(scratch.json("classify out --file new.txt")["results"][0]["label"], "there", "{name}");
    }
    let scratch = Scratch::with(&TinyModel::named("modernbert"));
    let labels = |animals: usize| Vec::from_iter((0..3).filter(|at| animals >> at & 1 == 1).map(|at| ANIMALS[at]));
    scratch.write_rows(
        "lists.jsonl",
        (0..320).map(|at| json!({"text": text_with(at % 8, at / 8), "labels": labels(at % 8)})),
    );
    let table = (0..320).map(|at| format!("{},{}\n", text_with(at % 8, at / 8), labels(at % 8).join("; ")));
    scratch.write("table.csv", format!("text,labels\n{}", table.collect::<String>()));
    for data in ["lists.jsonl -o lists", "table.csv --multi-label -o table"] {
        assert!(
            change(
                &scratch.json(&format!("tune classify model --steps 150 --batch 8 --lr 2e-3 --data {data}")),
                "macro_f1"
            )[1] > 0.9
        );
    }
    assert!(scratch.read("lists/model.safetensors") == scratch.read("table/model.safetensors"));
    scratch.write("new.txt", text_with(6, 124));
    let scores: Vec<f64> =
        serde_json::from_value(scratch.json("classify lists --file new.txt")["results"][0]["scores"].take()).unwrap();
    assert!(scores[0] > 0.5 && scores[1] < 0.5 && scores[2] > 0.5, "{scores:?}");
    scratch.write_rows(
        "flags.jsonl",
        (0..8).map(|at| json!({"text": text_with(at, 0), "labels": [at & 1, at >> 1 & 1, at >> 2]})),
    );
    let plan = scratch.json("tune classify model --data flags.jsonl --steps 1 -o flags");
    assert_eq!(scratch.json("classify flags cat")["labels"], json!(["0", "1", "2"]), "{plan}");
    scratch.assert_refused("tune classify model --data table.csv --label-field text -o new", 2, "check --label-field");
}

#[test]
fn an_embedder_learns_from_labels_and_from_pairs() {
    let scratch = Scratch::with(&TinyModel::named("bert"));
    scratch.write_rows("labels.jsonl", (0..240).map(|at| json!({"text": text_with(at % 8, at / 8), "label": at % 8})));
    let row = |at: usize| json!({"query": text_with(1 << (at % 3), at / 3), "positive": format!("on {}", at % 3), "negatives": ["and", "in"]});
    scratch.write_rows("pairs.jsonl", (0..240).map(row));
    for data in ["labels.jsonl --label-field label", "pairs.jsonl"] {
        let report =
            scratch.json(&format!("tune embed model --steps 100 --batch 6 --lr 2e-3 --overwrite -o out --data {data}"));
        let ([before, after], losses) =
            (change(&report, "nearest_neighbour_accuracy"), change(&report, "validation_loss"));
        assert!(after > before && losses[1] < losses[0] / 2.0, "{data}: {}", report["metrics"]);
    }
    // The pooling and the dense layer came along.
    let again = scratch.json("tune embed out --steps 1 --batch 6 --data pairs.jsonl -o again");
    assert!(change(&again, "nearest_neighbour_accuracy")[0] > 0.9);
    assert_eq!(scratch.json("embed out cat")["embeddings"][0].as_array().unwrap().len(), 24);
}

#[test]
fn pretraining_goes_on_or_starts_from_a_config_for_decoders_and_encoders() {
    for (name, start) in
        [("llama3", "model"), ("gpt2", "model/config.json"), ("bert", "model"), ("bert", "model --from-config")]
    {
        let scratch = Scratch::with(&TinyModel::named(name));
        let command = "--data text.txt --max-length 32 --steps 30 --lr 3e-3";
        let report = scratch.json(&format!("tune pretrain {start} {command} -o out"));
        let [before, after] = change(&report, "perplexity");
        assert!(
            after < before / 4.0 && report["notes"][0].as_str().unwrap().contains("compute-optimal"),
            "{name}: {before} to {after}"
        );
        // A BF16 model stays so, and gives what was measured.
        assert_eq!(scratch.json("inspect out").to_string().contains("BF16"), name == "llama3");
        assert_eq!(
            change(&scratch.json(&format!("tune pretrain out {command} -o again")), "perplexity")[0],
            after,
            "{name}"
        );
        let objective = if name == "bert" { "causal" } else { "masked" };
        scratch.assert_refused(&format!("tune pretrain model {command} --objective {objective} -o new"), 2, "mask");
    }
}
