use std::collections::HashSet;

use hone_testkit::TinyModel;
use serde_json::{Value, json};

use crate::{Scratch, after};

/// Sentences that pass the rules for web pages, and are unlike those of any other seed.
fn page(seed: u64, sentences: usize) -> String {
    let words = "river garden window teacher market winter letter village morning bridge doctor forest kitchen station \
                 painter island evening farmer library mountain brother journey harbour summer captain orchard";
    let (words, mut rng) = (Vec::from_iter(words.split(' ')), fastrand::Rng::with_seed(seed));
    let mut sentence = |_| {
        let [a, b, c, d, e] = [(); 5].map(|()| words[rng.usize(..words.len())]);
        let verb = ["passed", "watched", "reached", "followed", "remembered", "found"][rng.usize(..6)];
        format!("The {a} of {b} {verb} {c} with that {d} and {e}.")
    };
    Vec::from_iter((0..sentences).map(&mut sentence)).join(" ")
}

fn chat(question: &str, answer: &str) -> Value {
    let turns = [("system", "Be brief."), ("user", question), ("assistant", answer)];
    json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))})
}

impl Scratch {
    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    fn rows(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Each dropped row's number and reason.
    fn dropped(&self, output: &str) -> Vec<String> {
        let rows = self.rows(&format!("{output}.dropped.jsonl"));
        rows.iter().map(|row| format!("{} {}", row["number"], row["reason"].as_str().unwrap())).collect()
    }
}

#[test]
fn every_row_is_kept_as_it_was_spelt_or_dropped_with_a_reason() {
    let scratch = Scratch::new();
    let row = |text: String| json!({"text": text}).to_string();
    let spelt = format!(r#"{{"id": 12345678901234567890123, "x":1.50,  "text": {:?}, "t": {{"a": []}}}}"#, page(0, 12));
    let french = "Le chat dort sur le canapé pendant que les enfants jouent dans le jardin avec leurs amis de l'école.";
    let lines = [
        spelt.clone(),
        row(page(0, 12)),
        row(page(0, 12) + " Share this page."),
        "{\"text\": \"cut off".into(),
        row("Too short.".into()),
        row(french.into()),
        row("x ".repeat(20_000)),
        row(page(1, 12) + " The cafÃ© isnâ€™t open."),
        row(page(2, 12) + "\nPlease enable JavaScript to see this."),
        row(page(3, 12) + " Lorem ipsum dolor."),
        row(" ".into()),
        "{\"title\": \"no text\"}".into(),
    ];
    let more = (10..30).map(|seed| row(page(seed, 12)));
    scratch.write("in.jsonl", Vec::from_iter(lines.into_iter().chain(more)).join("\n"));
    let report = scratch.json("data curate in.jsonl -o out.jsonl --max-row-size 20kB");
    let reasons = [
        "2 exact_duplicate",
        "3 near_duplicate",
        "4 malformed",
        "5 gopher_top_2_gram",
        "6 language",
        "7 too_large",
        "10 c4_lorem_ipsum",
        "11 empty",
        "12 malformed",
    ];
    assert_eq!(scratch.dropped("out.jsonl"), reasons);
    let (kept, dropped) = (scratch.rows("out.jsonl"), scratch.rows("out.jsonl.dropped.jsonl"));
    assert_eq!(["rows_in", "rows_kept", "rows_dropped"].map(|key| &report[key]), [32, kept.len(), 9]);
    assert_eq!(scratch.text("out.jsonl").lines().next().unwrap(), spelt);
    assert_eq!([&kept[1]["text"], &kept[2]["text"]], [&(page(1, 12) + " The café isn’t open."), &page(2, 12)]);
    assert_eq!(json!([dropped[1]["duplicate_of"], dropped[2]["raw"]]), json!([1, "{\"text\": \"cut off"]));
    assert_eq!(json!([dropped[3]["source"], dropped[3]["row"]]), json!(["in.jsonl, line 5", {"text": "Too short."}]));

    scratch.run("data curate in.jsonl -o out.jsonl --only dedup");
    assert_eq!(
        scratch.dropped("out.jsonl"),
        ["2 exact_duplicate", "3 near_duplicate", "4 malformed", "11 empty", "12 malformed"]
    );
}

#[test]
fn a_giant_row_sinks_no_command() {
    let scratch = Scratch::new();
    let rows = (0..20).map(|seed| json!({"text": if seed == 7 { "x".repeat(70 << 20) } else { page(seed, 9) }}));
    scratch.write_rows("in.jsonl", rows);
    for command in
        ["curate --only dedup -o a.jsonl", "redact --no-model -o b.jsonl", "split -o parts", "convert -o c.csv"]
    {
        let report = scratch.json(&format!("data {command} in.jsonl"));
        assert_eq!(json!([report["rows_kept"], report["reasons"]]), json!([19, {"too_large": 1}]), "{command}");
    }
}

#[test]
fn chats_are_spared_the_rules_for_pages_and_cleared_of_evaluation_items() {
    let scratch = Scratch::new();
    let (question, passage) = (page(1, 2), page(2, 30));
    scratch.write_rows("eval.jsonl", [json!({"question": question, "answer": "7"})]);
    let rows = [
        chat("Hi", "Hello!"),
        chat("Code?", "fn main() {}"),
        chat("Hi", "Hello!"),
        chat(&format!("Solve: {}", question.to_uppercase()), "Seven."),
        chat(&format!("Who? {passage}"), "The captain did."),
        chat(&format!("When? {passage}"), "In winter."),
    ];
    scratch.write_rows("in.jsonl", rows.clone());
    let report = scratch.json("data curate in.jsonl -o out.jsonl --against eval.jsonl");
    assert_eq!(scratch.dropped("out.jsonl"), ["3 exact_duplicate", "4 contaminated"]);
    assert!(report["kind"] == "chat" && scratch.rows("out.jsonl")[..2] == rows[..2]);
}

#[test]
fn the_output_is_the_same_at_any_thread_count_and_after_a_kill() {
    let scratch = Scratch::new();
    // Enough for several pieces of saved work, with duplicates that reach across them.
    let text = |row: u64| page(row % 23_000, 30) + if row > 23_500 { " The end." } else { "" };
    scratch.write_rows("in.jsonl", (0..24_000).map(|row| json!({"text": text(row)})));
    let job = |output: &str, threads| format!("data curate in.jsonl --only dedup -o {output} --threads {threads}");
    assert_eq!(scratch.json(&job("whole.jsonl", 5))["reasons"], json!({"exact_duplicate": 501, "near_duplicate": 499}));
    let mut child = scratch.command(&job("out.jsonl", 1)).stderr(std::process::Stdio::null()).spawn().unwrap();
    while !scratch.path("out.jsonl.work/rows-0.piece").exists() {
        assert!(child.try_wait().unwrap().is_none(), "the job ended before it could be killed");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!scratch.path("out.jsonl").exists());
    assert!(scratch.run(&job("out.jsonl", 1)).1.contains("Resuming"));
    for ending in ["jsonl", "jsonl.dropped.jsonl"] {
        assert!(scratch.read(&format!("out.{ending}")) == scratch.read(&format!("whole.{ending}")));
    }
    assert!(!scratch.path("out.jsonl.work").exists());
}

#[test]
fn models_score_rows_as_their_own_commands_do() {
    let scratch = Scratch::new();
    TinyModel::named("modernbert_texts").write(&scratch.path(""), "judge");
    TinyModel::named("bert").write(&scratch.path(""), "embedder");
    scratch.write("in.txt", "the cat ran there\nanother café in 12\nthen he is on and on\nThe Cat Ran There\n");
    let classified = &scratch.json("classify judge --file in.txt")["results"][1];
    let models =
        format!("--perplexity-model model --classifier judge --label {}", classified["label"].as_str().unwrap());
    scratch.run(&format!("data curate in.txt -o all.jsonl --skip dedup {models}"));
    let rows = scratch.rows("all.jsonl");
    assert!((rows[1]["hone_score"].as_f64().unwrap() - classified["score"].as_f64().unwrap()).abs() < 1e-4);
    for (field, option) in [("hone_score", "--min-score"), ("hone_perplexity", "--min-perplexity")] {
        let best = rows.iter().map(|row| row[field].as_f64().unwrap()).fold(0.0, f64::max);
        scratch.run(&format!("data curate in.txt -o out.jsonl --skip dedup {models} {option} {}", best * 0.9999));
        let kept = scratch.rows("out.jsonl");
        assert!((1..4).contains(&kept.len()) && kept.iter().all(|row| row[field] == best), "{rows:?}");
    }
    scratch.run("data curate in.txt -o out.txt --only semantic --embed-model embedder --cosine 0.9999");
    assert_eq!(scratch.dropped("out.txt"), ["4 semantic_duplicate"]);
}

#[test]
fn a_formula_stays_text_in_a_table() {
    let scratch = Scratch::new();
    scratch.write_rows("in.jsonl", [json!({"text": "=1+1", "@n": -5, "b": " +cmd", "c": "a,\"b\""})]);
    scratch.run("data convert in.jsonl -o out.csv");
    assert_eq!(scratch.text("out.csv"), "text,'@n,b,c\n'=1+1,-5,' +cmd,\"a,\"\"b\"\"\"\n");
    scratch.run("data curate in.jsonl -o out.tsv --raw-cells");
    assert!(scratch.text("out.tsv").contains("\n=1+1\t-5\t"));
}

#[test]
fn redaction_masks_substitutes_or_lists() {
    let scratch = Scratch::new();
    let text = "😀é Mail ann@example.org, or ann@example.org; card 4111 1111 1111 1111, not 4111 1111 1111 1112.";
    let lines = [json!({"text": text, "by": "bo@example.org"}), chat("I am at 10.1.2.3", "Noted.")];
    scratch.write("in.jsonl", format!("{}\n{}\n{{\"text\": \"cy@example.org\n", lines[0], lines[1]));
    let run = |options: &str| {
        let report = scratch.json(&format!("data redact in.jsonl -o out.jsonl --no-model{options}"));
        assert!(report["rows_dropped"] == 1 && !scratch.text("out.jsonl.dropped.jsonl").contains('@'));
        (scratch.rows("out.jsonl"), report)
    };
    let (rows, report) = run("");
    let masked = "😀é Mail [EMAIL_ADDRESS], or [EMAIL_ADDRESS]; card [CREDIT_CARD], not 4111 1111 1111 1112.";
    assert_eq!(rows, [json!({"text": masked, "by": "bo@example.org"}), chat("I am at [IP_ADDRESS]", "Noted.")]);
    assert_eq!(report["untreated_fields"], json!({"by": 1}));
    assert_eq!(run(" --all-fields").0[0]["by"], "[EMAIL_ADDRESS]");

    let (rows, _) = run(" --spans --types email");
    let spans = [8, 28].map(|start| json!({"start": start, "end": start + 15, "type": "EMAIL_ADDRESS"}));
    assert_eq!(rows[0], json!({"text": text, "by": "bo@example.org", "pii": spans}));

    let [first, second] = ["a", "b"].map(|key| run(&format!(" --substitute --key {key}")).0[0]["text"].to_string());
    let emails = Vec::from_iter(first.split([' ', ',', ';']).filter(|word| word.contains('@')));
    assert!(emails[0] == emails[1] && !text.contains(emails[0]) && !second.contains(emails[0]), "{first}");
}

#[test]
fn redaction_knows_tool_calls_and_columns() {
    let scratch = Scratch::new();
    let row = |email: &str| {
        let call = json!({"name": "send", "arguments": json!({"body": format!("Hi,\n{email}")}).to_string()});
        let message = json!({"role": "assistant", "tool_calls": [{"id": "call_2025550143", "type": "function", "function": call}]});
        json!({"messages": [message], "mail": {"from": email, "type": email}})
    };
    scratch.write_rows("in.jsonl", [row("ann@example.org")]);
    scratch.run("data redact in.jsonl -o out.jsonl --no-model --all-fields");
    assert_eq!(scratch.rows("out.jsonl"), [row("[EMAIL_ADDRESS]")]);

    scratch.write("in.csv", ",text,SSN,note,note,\n7,Hi,219099999,a,b,\n");
    assert_eq!(scratch.json("data redact in.csv -o out.csv --no-model")["untreated_fields"], json!({"SSN": 1}));
    scratch.run("data redact in.csv -o out.csv --no-model --all-fields");
    assert_eq!(scratch.text("out.csv"), "column_1,text,SSN,note,note_5\n7,Hi,[NATIONAL_ID],a,b\n");
    scratch.write("in.csv", "Ann,ann@example.org\nBo,bo@example.org\n");
    scratch.assert_refused("data redact in.csv -o out.csv --no-model --all-fields", 1, "header with personal data");
}

#[test]
fn rows_that_differ_in_a_sign_or_a_context_are_not_duplicates() {
    let scratch = Scratch::new();
    let asked = |seed| json!({"question": "Who came?", "context": page(seed, 3), "answer": "The doctor."});
    let short = ["What is 3+5?", "What is 3-5?", "what is 3+5"].map(|text| json!({"text": text}));
    scratch.write_rows("in.jsonl", short.into_iter().chain([asked(0), asked(1)]));
    scratch.run("data curate in.jsonl -o out.jsonl");
    assert_eq!(scratch.dropped("out.jsonl"), ["3 near_duplicate"]);
}

#[test]
fn labelled_texts_and_transcripts_are_spared_the_rules_for_pages() {
    let scratch = Scratch::new();
    let transcript = |seed| json!({"text": format!("### Human: {{x}}? ### Assistant: {}", page(seed, 9))});
    let review = |seed| json!({"text": page(seed, 9).replace('.', ""), "label": 1});
    for rows in [[0, 1].map(transcript), [0, 1].map(review)] {
        scratch.write_rows("in.jsonl", rows);
        assert_eq!(scratch.json("data curate in.jsonl -o out.jsonl")["rows_kept"], 2);
    }
}

#[test]
fn alike_prompts_leak_whatever_their_replies() {
    let scratch = Scratch::new();
    scratch.write_rows("a.jsonl", [chat("What is the capital of Peru?", &page(0, 9)), chat(&page(1, 5), &page(2, 9))]);
    let others = ["what is the capital of peru", &(page(1, 5) + " Thanks."), "And of Chad?"];
    scratch.write_rows("b.jsonl", others.iter().zip(3..).map(|(asked, seed)| chat(asked, &page(seed, 9))));
    let found: Value =
        serde_json::from_slice(&scratch.finish("data split a.jsonl b.jsonl --check --json").stdout).unwrap();
    assert_eq!(after(&found, "leaks"), 2.0);
}

fn labelled(scratch: &Scratch) {
    let row = |id: u64| {
        let text = page(id % 360, 10) + if id >= 360 { " Again." } else { "" };
        json!({"id": id, "text": text, "label": if id.is_multiple_of(4) { "rare" } else { "common" }, "user": id % 360 / 9})
    };
    scratch.write_rows("in.jsonl", (0..400).map(row));
}

fn parts(scratch: &Scratch, options: &str) -> [Vec<Value>; 3] {
    scratch.run(&format!("data split in.jsonl -o parts --overwrite {options}"));
    ["train", "validation", "test"].map(|part| scratch.rows(&format!("parts/{part}.jsonl")))
}

#[test]
fn a_split_keeps_shares_classes_groups_and_near_duplicates() {
    let scratch = Scratch::new();
    labelled(&scratch);
    let rare = |rows: &[Value]| rows.iter().filter(|row| row["label"] == "rare").count();
    let distinct = |parts: &[Vec<Value>], key: fn(&Value) -> Option<u64>| {
        parts.iter().map(|rows| HashSet::<u64>::from_iter(rows.iter().filter_map(key)).len()).sum::<usize>()
    };
    let plain = parts(&scratch, "--stratify label");
    assert_eq!(
        (distinct(&plain, |row| row["id"].as_u64()), distinct(&plain, |row| Some(row["id"].as_u64()? % 360))),
        (400, 360)
    );
    for (rows, size) in plain.iter().zip([320, 40, 40]) {
        assert!(rows.len().abs_diff(size) <= 2 && rare(rows).abs_diff(size / 4) <= 1);
    }
    assert_eq!(after(&scratch.json("data split parts --check"), "leaks"), 0.0);
    assert!(parts(&scratch, "--stratify label --seed 1") != plain);
    for (how, size) in [("up", plain[0].len() - rare(&plain[0])), ("down", rare(&plain[0]))] {
        let even = parts(&scratch, &format!("--stratify label --rebalance {how}"));
        assert!([even[0].len(), rare(&even[0])] == [2 * size, size] && even[1..] == plain[1..]);
    }
    assert_eq!(distinct(&parts(&scratch, "--group-by user"), |row| row["user"].as_u64()), 40);

    scratch.write_rows("test.jsonl", [page(999, 10), page(50, 10) + " More."].map(|text| json!({"text": text})));
    let leaky = scratch.finish("data split in.jsonl test.jsonl --check --json");
    let leaks = json!([{"source": "test.jsonl, line 2", "like": "in.jsonl, line 51"}]);
    assert!(
        leaky.status.code() == Some(3) && serde_json::from_slice::<Value>(&leaky.stdout).unwrap()["leaks"] == leaks
    );
}

#[test]
fn a_conversation_comes_back_through_every_layout_and_kind_of_file() {
    let scratch = Scratch::new();
    let mut row = chat("Line one,\n\"two\"?", "Yes; é");
    row["source"] = "web".into();
    scratch.write_rows("in.jsonl", [row.clone()]);
    for layout in ["sharegpt", "alpaca", "prompt-completion", "openai"] {
        for ending in ["json", "csv", "tsv.gz", "parquet", "jsonl.zst"] {
            scratch.run(&format!("data convert in.jsonl --layout {layout} -o {layout}.{ending}"));
            scratch.run(&format!("data convert {layout}.{ending} --layout openai -o back.jsonl"));
            assert_eq!(scratch.rows("back.jsonl"), [row.clone()], "{layout}.{ending}");
        }
    }
    scratch.assert_refused("data convert in.jsonl --layout preference -o out.jsonl", 1, "no rejected reply");

    row["messages"][2]["reasoning_content"] = "Hm.".into();
    scratch.write_rows("in.jsonl", [row.clone()]);
    for layout in ["sharegpt", "prompt-completion"] {
        scratch.run(&format!("data convert in.jsonl --layout {layout} -o other.jsonl"));
        scratch.run("data convert other.jsonl --layout openai -o back.jsonl");
        assert_eq!(scratch.rows("back.jsonl"), [row.clone()], "{layout}");
    }
    scratch.assert_refused("data convert in.jsonl --layout alpaca -o out.jsonl", 1, "such as its reasoning");
}

#[test]
fn a_profile_counts_what_was_planted() {
    let scratch = Scratch::new();
    TinyModel::named("bert").write(&scratch.path(""), "embedder");
    labelled(&scratch);
    let odd = ["", "cafÃ© <script>alert(1)</script>", "write to ann@example.org", &page(0, 10)];
    scratch.write_rows("odd.jsonl", odd.map(|text| json!({"text": text, "label": "<i>"})));
    let report =
        scratch.json("data profile in.jsonl odd.jsonl --model model --max-length 60 --embed --embed-model embedder");
    let quality = json!({"malformed": 0, "empty": 1, "exact_duplicates": 1, "near_duplicates": 40, "misencoded": 1, "personal_data": 1});
    assert_eq!(report["quality"], quality);
    assert_eq!(report["labels"]["counts"], json!({"<i>": 3, "common": 300, "rare": 100}));
    assert_eq!(json!([report["truncation"]["rows"], report["lengths"]["words"]["median"]]), json!([401, 110]));
    assert!(report["map"]["rows"] == 362 && report["map"]["clusters"][1].is_object());
    let page = scratch.text("in-profile.report.html");
    assert!(page.contains("<svg") && !["<i>", "<script>alert", "ann@"].iter().any(|text| page.contains(text)));

    scratch
        .write_rows("odd.jsonl", ["zed@example.org", "zoe@example.org"].map(|own| json!({"text": own, "label": own})));
    let report = scratch.json("data profile odd.jsonl");
    assert_eq!(report["labels"]["counts"], json!({"[EMAIL_ADDRESS] 1": 1, "[EMAIL_ADDRESS] 2": 1}));
    assert!(report["lengths"]["words"]["total"] == 6 && !report.to_string().contains("zed"));
}

#[test]
fn larger_vocabularies_need_fewer_tokens_and_new_terms_become_one() {
    let scratch = Scratch::new();
    labelled(&scratch);
    let sizes = &scratch.json("tokenizer compare in.jsonl --vocab-sizes 280,340 --width 100")["sizes"];
    assert!(sizes[0]["tokens_per_word"].as_f64() > sizes[1]["tokens_per_word"].as_f64());
    let trained = scratch.json("tokenizer train in.jsonl --vocab-size 280 --width 100 -o own");
    assert_eq!(trained["sizes"][0], sizes[0]);

    scratch.write("terms.txt", "harbour\norchard\n");
    let report = scratch.json("tokenizer extend model --terms terms.txt --data in.jsonl -o grown");
    assert!(report["metrics"]["tokens"]["before"].as_f64().unwrap() > after(&report, "tokens"));
    // The old rows stay as they were, so a text without the terms goes on as it did.
    let reply = |model: &str| scratch.run(&format!("chat {model} the,cat --raw --temperature 0 --max-tokens 4")).0;
    assert_eq!(reply("grown"), reply("model"));
}

#[test]
fn mistakes_are_refused_before_any_work() {
    let scratch = Scratch::new();
    labelled(&scratch);
    scratch.write("empty.jsonl", "");
    for (arguments, code, cause) in [
        ("curate in.jsonl -o in.jsonl --overwrite", 1, "input"),
        ("curate in.jsonl -o text.txt", 2, "only texts"),
        ("curate text.txt -o in.jsonl", 1, "--overwrite"),
        ("curate in.jsonl -o out.xlsx", 2, "must end in"),
        ("curate empty.jsonl -o out.jsonl", 1, "empty.jsonl"),
        ("curate in.jsonl -o out.jsonl --text-field body", 1, "body"),
        ("curate in.jsonl -o out.jsonl --only dedupe", 2, "dedup for exact and minhash"),
        ("curate in.jsonl -o out.jsonl --only exact --similarity 0.9", 2, "does nothing"),
        ("curate in.jsonl -o out.jsonl --only decontaminate", 2, "--against"),
        ("curate in.jsonl -o out.jsonl --cosine 0.9", 2, "--semantic"),
        ("curate in.jsonl -o out.jsonl --raw-cells", 2, "--raw-cells"),
        ("redact in.jsonl -o out.jsonl --no-model --fields text,body", 1, "body"),
        ("redact in.jsonl -o out.jsonl --no-model --types person", 2, "choose from"),
        ("split in.jsonl -o parts --stratify topic", 1, "topic"),
        ("split in.jsonl -o parts --group-by label", 1, "would be empty"),
        ("split in.jsonl --check", 2, "two or more"),
    ] {
        scratch.assert_refused(&format!("data {arguments}"), code, cause);
    }
}
