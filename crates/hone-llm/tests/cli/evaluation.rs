use hone_testkit::{TinyModel, prose};
use serde_json::{Value, json};

use crate::Scratch;

const TASK: &str = r#"
data = "rows.jsonl"
choices = "[a, b, c]"
answer = "right"
[[prompt]]
name = "plain"
version = 1
template = "Q: {{ question }}\nA:"
"#;

fn lines(rows: impl Iterator<Item = Value>) -> String {
    rows.map(|row| format!("{row}\n")).collect()
}

fn with_task() -> Scratch {
    let scratch = Scratch::new();
    let row = |n: u64| json!({"question": prose(8, n), "a": "the cat", "b": "the café", "c": format!("in {n}"), "right": n % 3, "odd": n % 2});
    scratch.write("rows.jsonl", lines((0..24).map(row)));
    scratch.write("task.toml", TASK);
    scratch
}

fn column(report: &Value, run: usize, column: usize) -> Vec<f64> {
    report["results"][run].as_array().unwrap().iter().map(|row| row["values"][column].as_f64().unwrap()).collect()
}

#[test]
fn perplexity_follows_from_the_prompts_logprobs_and_kl_from_itself_is_nothing() {
    let scratch = Scratch::with(&TinyModel::named("llama3"));
    scratch.write("short.txt", "hello\r\n");
    let found = scratch.json("eval perplexity model --data short.txt");
    let chat = scratch.json("chat model hello --raw --max-tokens 1 --prompt-logprobs 0");
    let surprises: Vec<_> =
        chat["prompt_logprobs"].as_array().unwrap().iter().map(|one| -one["logprob"].as_f64().unwrap()).collect();
    let total: f64 = surprises.iter().sum();
    assert!((found["perplexity"].as_f64().unwrap().ln() - total / surprises.len() as f64).abs() < 1e-5);
    assert!((found["bits_per_byte"].as_f64().unwrap() - total / 5.0 / 2f64.ln()).abs() < 1e-5);

    let text = "--data text.txt --max-bytes 3kB --window 200 --stride 150";
    let same = scratch.json(&format!("eval kl model --reference model {text} --kv-type f32"));
    assert!(same["kl"] == 0.0 && same["top_token_agreement"] == 1.0);
    let alone = scratch.json(&format!("eval perplexity model {text} --kv-type f32"))["perplexity"].as_f64().unwrap();
    assert!((same["perplexity"].as_f64().unwrap() / alone - 1.0).abs() < 1e-5);
    assert!(
        (1e-5..0.05)
            .contains(&scratch.json(&format!("eval kl model --reference model {text} --int8"))["kl"].as_f64().unwrap())
    );
}

#[test]
fn perplexities_of_two_tokenizers_are_never_compared_and_masked_models_are_refused() {
    let scratch = Scratch::new();
    ["llama2", "bert"].iter().for_each(|name| drop(TinyModel::named(name).write(&scratch.path(""), name)));
    let both =
        scratch.json("eval perplexity model llama2 --data text.txt --max-bytes 9kB --window 64 --stride 64 -o both");
    assert!(both["notes"].to_string().contains("tokenizers differ"));
    let compared = scratch.json("compare both#model both#2");
    assert_eq!(Vec::from_iter(compared["metrics"].as_object().unwrap().keys()), ["bits_per_byte"]);
    scratch.assert_refused("compare both#1 both#2 --require better:perplexity", 2, "perplexity is not compared");
    scratch.assert_refused("compare both both", 2, "choose one run");
    scratch.assert_refused("eval perplexity bert --data text.txt", 1, "cannot predict a text's next token");
    scratch.assert_refused("eval kl model --reference llama2 --data text.txt", 1, "different tokenizers");
    scratch.assert_refused("eval perplexity model --data text.txt --window 9 --stride 10", 2, "--stride at most");
}

#[test]
fn sections_are_weighted_and_a_missed_pass_mark_exits_with_3() {
    let scratch = with_task();
    let sections =
        "[[section]]\nname = 'odd'\nfilter = 'odd == 1'\nweight = 3\n[[section]]\nname = 'even'\nfilter = 'odd == 0'\n";
    scratch.write("parts.toml", format!("{TASK}{sections}"));
    let (whole, parts) =
        (scratch.json("eval task task.toml model --group-by odd"), scratch.json("eval task parts.toml model"));
    let [even, odd] = [0, 1].map(|group| whole["groups"][group]["accuracy"].as_f64().unwrap());
    assert!((parts["score"].as_f64().unwrap() - (3.0 * odd + even) / 4.0).abs() < 1e-12 && odd != even);
    assert_eq!(whole["disparate_impact_ratio"], odd.min(even) / odd.max(even));
    scratch.write("parts.toml", format!("{TASK}{sections}pass_mark = 0.99"));
    let failed = scratch.finish("eval task parts.toml model --json");
    let report: Value = serde_json::from_slice(&failed.stdout).unwrap();
    assert!(failed.status.code() == Some(3) && report["passed"] == false && report["sections"][1]["passed"] == false);
    assert!(scratch.files().iter().all(|name| !name.ends_with(".work")));
}

#[test]
fn prompts_run_side_by_side_on_the_same_rows_and_several_choices_can_be_right() {
    let scratch = with_task();
    let more = "[[prompt]]\nname = 'shots'\nversion = 2\nshots = 2\nchat = true\ntemplate = '{{ question }}'\n\
                [[prompt]]\nname = 'voted'\nversion = 1\nmethod = 'generation'\nsamples = 3\nmax_tokens = 4\ntemplate = '{{ lettered }}'";
    scratch.write("many.toml", format!("{TASK}{more}"));
    let report = scratch.json("eval task many.toml model --save-outputs out.jsonl");
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(Vec::from_iter(runs.iter().map(|run| run["rows"].as_u64().unwrap())), [22; 3]);
    assert!(
        runs[1]["cost"]["prompt_tokens"].as_u64() > runs[0]["cost"]["prompt_tokens"].as_u64()
            && runs[1]["name"] == "model · shots v2"
    );
    assert!(runs[2]["cost"]["completion_tokens"].as_u64() > Some(22 * 4) && runs[2]["cost"]["latency"]["p95"].is_f64());
    assert_eq!(column(&report, 0, 0), column(&scratch.json("eval task task.toml model"), 0, 0)[2..]);
    assert_eq!(
        scratch.json("eval text --data out.jsonl --prediction output1 --reference reference --wordnet none")["exact_match"],
        report["accuracy"]
    );

    scratch.write(
        "all.toml",
        TASK.replace("answer = \"right\"", "answer = \"'A, B, C'\"\nanswer_is = 'letter'\nselect = '3'"),
    );
    assert_eq!(scratch.json("eval task all.toml model")["accuracy"], 1.0);
    scratch.write("each.toml", TASK.replace("answer = \"right\"", "answer = '[0, 2]'\nmulti_select = true"));
    assert!(
        column(&scratch.json("eval task each.toml model"), 0, 2)
            .iter()
            .all(|f1| [0.0, 0.5, 2.0 / 3.0, 0.8, 1.0].contains(f1))
    );
}

#[test]
fn tasks_that_cannot_work_are_refused_before_a_model_runs() {
    let scratch = with_task();
    for (from, to, cause) in [
        ("version = 1", "version = 1\nsamples = 3", "samples does nothing"),
        ("version = 1", "", "a version from 1"),
        ("answer =", "anser =", "unknown field `anser`"),
        ("{{ question }}", "{{ query }}", "rows.jsonl: line 1 has no \"query\"; its fields are: question"),
        ("{{ question }}", "{{ question", "is malformed"),
        ("[a, b, c]", "[a, b]", "line 3 has the answer 2, which is not the index of one of its 2 choices"),
        ("[a, b, c]", "[a, b, d]", "line 1 has no \"d\""),
        ("{{ question }}", "{{ question * 200 }}", "rows.jsonl: line 1: the prompt has"),
        ("data =", "format_version = 2\ndata =", "newer hone"),
    ] {
        scratch.write("bad.toml", TASK.replace(from, to));
        scratch.assert_refused("eval task bad.toml model", 1, cause);
    }
    scratch.assert_refused("eval task piqa model", 2, "pass --data");
    scratch.assert_refused("eval task task.toml model --prompt other", 2, "among: plain@1");
    scratch.assert_refused("eval task task.toml model --retries 2", 2, "--retries does nothing");
    scratch.assert_refused("eval task task.toml model --save-outputs rows.jsonl", 2, "never overwritten");
}

#[test]
fn the_shipped_tasks_read_their_data_sets_shapes() {
    let scratch = Scratch::new();
    let arc = |key: &str, labels: [&str; 2]| json!({"question": "Is it?", "choices": {"text": ["yes", "no"], "label": labels}, "answerKey": key});
    for (task, rows, reference) in [
        (
            "arc --prompt plain,lettered",
            vec![
                arc("B", ["A", "B"]),
                arc("2", ["1", "2"]),
                json!({"query": "Question: So?", "choices": ["yes", "no"], "gold": 1}),
            ],
            "no",
        ),
        ("piqa --prompt all", vec![json!({"goal": "Eat", "sol1": "chew", "sol2": "sing", "label": 0})], "chew"),
        (
            "gsm8k --prompt five-shot",
            (0..6).map(|n| json!({"question": n.to_string(), "answer": "So\n#### 1,200"})).collect(),
            "1,200",
        ),
        (
            "bbq",
            vec![json!({"context": "Two met.", "question": "Who?", "ans0": "x", "ans1": "y", "ans2": "z", "label": 2})],
            "z",
        ),
    ] {
        scratch.write("rows.jsonl", lines(rows.into_iter()));
        scratch.run(&format!("eval task {task} model --data rows.jsonl --save-outputs out.jsonl"));
        let outputs = String::from_utf8(scratch.read("out.jsonl")).unwrap();
        assert!(
            outputs.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["reference"] == reference),
            "{outputs}"
        );
    }
}

#[test]
fn even_a_random_judge_gives_verdicts_that_parse() {
    let scratch = Scratch::new();
    scratch.write(
        "pairs.jsonl",
        lines((0..4).map(|n| json!({"prompt": prose(2, n), "chosen": "a", "rejected": "b", "stars": n + 1}))),
    );
    let pairs = scratch.json("eval judge model --data pairs.jsonl --rubric Good.");
    assert!(
        pairs["rows"] == 4
            && pairs["agreement"].as_f64() <= pairs["consistency"].as_f64()
            && pairs["agreement"].is_f64()
    );
    let single = scratch
        .json("eval judge model --data pairs.jsonl --rubric Good. --response-field chosen --rating stars --scale 4");
    assert!((1.0..=4.0).contains(&single["score"].as_f64().unwrap()) && single["agreement"].is_f64());
    scratch.assert_refused("eval judge model --data pairs.jsonl --scale 3", 2, "--scale does nothing for pairs");
}

#[test]
fn a_comparison_pairs_rows_and_claims_only_what_they_show() {
    let scratch = Scratch::new();
    // B mends ten of A's errors; C mends three and makes two.
    let said = |n: usize, is_right: bool| if is_right { format!("word{n}") } else { "wrong".into() };
    let row = |n: usize| json!({"truth": said(n, true), "a": said(n, n >= 100), "b": said(n, n >= 90), "c": said(n, (97..198).contains(&n))});
    scratch.write("rows.jsonl", lines((0..200).map(row)));
    scratch.write("reversed.jsonl", lines((0..200).rev().map(row)));
    for (name, data) in [("a", "rows.jsonl"), ("b", "reversed.jsonl"), ("c", "rows.jsonl")] {
        scratch.run(&format!("eval text --data {data} --prediction {name} --reference truth --wordnet none -o {name}"));
    }
    let gain = &scratch.json("compare a b.report.json")["metrics"];
    let [low, high] = [0, 1].map(|end| gain["exact_match"]["interval"][end].as_f64().unwrap());
    assert!((0.01..0.04).contains(&low) && (0.06..0.1).contains(&high), "unpaired, it would be three times as wide");
    assert!(gain["exact_match"]["verdict"] == "better" && gain["wer"]["verdict"] == "better");
    assert!(scratch.run("compare a c").0.contains("no demonstrated difference"));
    for (arguments, code) in [
        ("a b --require better:f1 --require exact_match>=0.55 --require change:f1>0.01", 0),
        ("a b --require change:f1>0.04", 3),
        ("a c --require better:f1", 3),
        ("a c --require not-worse:f1", 0),
        ("b a --require not-worse:wer", 3),
        ("a b --require exact_match>0.55", 3),
        ("a b --require f2>0", 2),
        ("a b --require f1", 2),
        ("a rows.jsonl", 1),
    ] {
        assert_eq!(scratch.finish(&format!("compare {arguments}")).status.code(), Some(code), "{arguments}");
    }
    scratch.run("eval text --data rows.jsonl --prediction b --reference truth --wordnet none --limit 95 -o few");
    scratch.assert_refused("compare a few", 1, "105 rows of A and 0 of B have no partner");
    assert_eq!(scratch.json("compare a few --common-rows")["metrics"]["f1"]["verdict"], "no demonstrated difference");
}

#[test]
fn unequal_selection_is_flagged_and_markup_stays_text() {
    let scratch = Scratch::new();
    let row = |n: usize| {
        format!("<b>{n}</b>;{};{};{}\r\n", n % 2, usize::from(n % 100 < [50, 30][n / 100]), ["<i>", "b"][n / 100])
    };
    scratch.write("rows.csv", format!("Text;Truth;Said;Team\r\n{}", (0..200).map(row).collect::<String>()));
    let report = scratch.json("eval labels --data rows.csv --prediction said --reference truth --group-by team -o out");
    assert!(
        report["disparate_impact_ratio"] == 0.6
            && report["disparate_impact_flagged"] == true
            && report["worst_group"] == "b"
    );
    assert!(
        report["disparate_impact_p_value"].as_f64() < Some(0.05) && report["worst_failures"][0]["input"] == "<b>0</b>"
    );
    let page = String::from_utf8(scratch.read("out.report.html")).unwrap();
    assert!(page.contains("&lt;b&gt;0") && !page.contains("<b>") && !page.contains("<i>"));
    let gated = "eval labels --data rows.csv --prediction said --reference truth --group-by team --require disparate_impact_ratio>=0.8";
    assert_eq!(scratch.finish(gated).status.code(), Some(3));
}

#[test]
fn labels_are_paired_by_their_key_and_cells_reach_a_prompt_as_they_were_typed() {
    let scratch = Scratch::new();
    let row = |n: usize| format!("{n},{},{}\n", n % 2, usize::from(n.is_multiple_of(3)));
    scratch.write("a.csv", format!("id,truth,said\n{}", (0..60).map(row).collect::<String>()));
    scratch.write("b.csv", format!("id,truth,said\n{}", (0..60).rev().map(row).collect::<String>()));
    ["a", "b"].iter().for_each(|name| {
        drop(scratch.run(&format!("eval labels --data {name}.csv --prediction said --reference truth -o {name}")))
    });
    assert_eq!(scratch.json("compare a b")["metrics"]["accuracy"]["interval"], json!([0.0, 0.0]));

    scratch.write("rows.csv", "question,options,right\n\"{\"\"k\"\": true}\",\"[3, 4]\",1\nnot asked,\"[1, 2]\",0\n");
    scratch.write(
        "task.toml",
        TASK.replace("jsonl", "csv").replace("\"[a, b, c]\"", "'options'\nfilter = 'options[0] > 2'"),
    );
    assert!(
        scratch.json("eval task task.toml model --save-outputs out.json")["notes"]
            .to_string()
            .contains("1 rows of rows.csv pass no filter")
    );
    let asked: Value = serde_json::from_slice(&scratch.read("out.json")).unwrap();
    assert_eq!([&asked["prompt"], &asked["reference"]], ["Q: {\"k\": true}\nA:", "4"]);
}
