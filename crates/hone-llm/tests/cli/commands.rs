use std::io::Write;
use std::process::Stdio;

use hone_testkit::{TinyModel, prose};

use crate::Scratch;

#[test]
fn inspect_counts_what_the_config_implies() {
    let scratch = Scratch::new();
    let found = scratch.json("inspect model");
    let parameters = 300 * 64 + 64 + 3 * (2 * 64 + 2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64);
    assert_eq!((&found["parameters"], &found["bytes"]), (&parameters.into(), &(4 * parameters).into()));
    assert_eq!(found["kv_bytes_per_token"], 3 * 2 * 32 * 2);
    assert_eq!(found["tensors"].as_array().unwrap().len(), 2 + 3 * 9);
    let [before, after] = ["before", "after"].map(|when| &found["fusion"][when]);
    assert_eq!((&before["ops"], &after["ops"]), (&(4 + 3 * 17).into(), &(5 + 3 * 8).into()));
    assert!(after["intermediate_bytes_per_token"].as_u64() < before["intermediate_bytes_per_token"].as_u64());
    assert!(scratch.run("inspect model").0.contains("384 bytes per token"));
}

#[test]
fn bench_says_which_workloads_the_context_cannot_hold() {
    let scratch = Scratch::new();
    let speeds = &scratch.json("bench model --repeats 1")["tokens_per_second"];
    let measured: Vec<_> = speeds.as_object().unwrap().values().map(|speed| speed.as_f64() > Some(0.0)).collect();
    assert_eq!(measured, [true, false, true, false, true]);
    assert!(scratch.run("bench model --only prefill_4096").1.contains("needs a context of 4096"));
}

#[test]
fn chat_streams_the_same_reply_for_a_seed_and_remembers_turns() {
    let scratch = Scratch::new();
    let reply = |seed| scratch.json(&format!("chat model hello --max-tokens 20 --seed {seed}"))["text"].clone();
    let first = reply(1).as_str().unwrap().to_owned() + "\n";
    assert_eq!(scratch.run("chat model hello --max-tokens 20 --seed 1 --threads 3").0, first);
    assert_ne!(reply(1), reply(2));

    let mut command = scratch.command("chat model --max-tokens 20 --seed 1");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"hello\r\n\nhello\n/clear\nhello\n/exit\nunread\n").unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    let second = output.strip_prefix(&first).unwrap().strip_suffix(&first).unwrap();
    assert!(second != first && !second.is_empty());
}

#[test]
fn every_instruction_set_gives_the_same_reply() {
    let scratch = Scratch::new();
    let with =
        |isa| scratch.command("chat model hello --max-tokens 30 --seed 1").env("HONE_ISA", isa).output().unwrap();
    assert!(with("scalar").status.success() && with("scalar").stdout == with("").stdout);
    assert!(String::from_utf8(with("mmx").stderr).unwrap().contains("HONE_ISA=mmx is not available"));
}

#[test]
fn bad_models_prompts_and_options_are_refused() {
    let mut model = TinyModel::named("smol");
    model.tokenizer_config["chat_template"].take();
    let scratch = Scratch::new();
    model.write(&scratch.path(""), "base");
    scratch.assert_refused("chat base hello", 1, "no chat template");
    scratch.assert_refused("inspect missing.gguf", 1, "missing.gguf does not exist");
    scratch.assert_refused("inspect text.txt", 1, "not a GGUF file");
    scratch.assert_refused("inspect .", 1, "has no config.json");
    scratch.assert_refused("optimize owner/name", 1, "HF_HUB_OFFLINE");
    scratch.assert_refused(&format!("chat model {}", prose(900, 1).replace(' ', "_")), 1, "the context holds 640");
    scratch.assert_refused("chat model hello --top-p 2", 2, "top_p");
    scratch.assert_refused("chat model hello --threads 0", 2, "--threads");
    scratch.assert_refused("chat model hello --device cuda", 2, "cuda");
}
