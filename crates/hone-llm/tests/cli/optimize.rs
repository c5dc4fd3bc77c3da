use hone_testkit::{TinyModel, prose};
use serde_json::Value;

use crate::{Scratch, kl};

const JOB: &str = "optimize model --calibration text.txt";

#[test]
fn calibration_lowers_the_loss_and_so_do_more_bits() {
    let scratch = Scratch::new();
    let [rtn, ptq, gptq] =
        ["rtn", "ptq", "gptq"].map(|method| kl(&scratch.json(&format!("{JOB} --type q4_0 --method {method}"))));
    assert!(gptq < 0.8 * ptq && ptq < rtn, "{gptq} {ptq} {rtn}");
    assert!(kl(&scratch.json(&format!("{JOB} --type Q8_0"))) < gptq / 10.0);
}

#[test]
fn every_family_keeps_its_predictions_through_scaling_and_a_survey() {
    for name in ["llama3", "mixtral", "qwen2", "qwen3_5", "gemma3", "gemma4", "gemma4_moe", "phi3", "gpt2", "lfm2"] {
        let scratch = Scratch::with(&TinyModel::named(name));
        let report = scratch.json(&format!("{JOB} --calibration-tokens 1024 --effort quick --max-size 1GB"));
        assert!(kl(&report) < 2e-3, "{name}: {}", kl(&report));
    }
}

#[test]
fn training_on_the_rounded_weights_is_kept_only_if_it_helps() {
    let scratch = Scratch::new();
    let report = scratch.json(&format!("{JOB} --type q4_0 --calibration-tokens 256 --effort max --qat-tokens 40000"));
    let [before, after] = crate::tune::change(&report, "qat_kl_divergence");
    assert!(after < 0.9 * before && kl(&report) == after, "{before} to {after}");
    let plain = scratch.json(&format!("{JOB} --type q4_0 --calibration-tokens 256 -o plain.gguf"));
    assert_eq!((kl(&plain), &plain["metrics"]["bytes"]), (before, &report["metrics"]["bytes"]));
    let report = scratch.json(&format!("{JOB} --type q8_0 --effort max --qat-tokens 64 -o short.gguf"));
    let [before, after] = crate::tune::change(&report, "qat_kl_divergence");
    assert_eq!(kl(&report), before.min(after));
    scratch.assert_refused(&format!("{JOB} --qat-tokens 99"), 2, "--effort max");
    scratch.assert_refused(&format!("{JOB} --effort max --method ptq"), 2, "gptq");
}

#[test]
fn a_noisy_move_is_shortened_on_text_that_was_set_aside() {
    let scratch = Scratch::new();
    scratch.write("text.txt", prose(8000, 1));
    let report = scratch.json(&format!("{JOB} --type q4_0 --calibration-tokens 8704 --effort max --qat-tokens 8192"));
    let ([before, after], method) = (crate::tune::change(&report, "qat_kl_divergence"), report["method"].to_string());
    assert!(after < before && method.contains("% of its move") && !method.contains("100% of its move"), "{method}");
}

#[test]
fn the_default_job_writes_its_own_text_and_its_reports_and_is_done_once() {
    let scratch = Scratch::new();
    let report = scratch.json("optimize model --calibration-tokens 3000");
    let (name, old_name) = ("model-optimized.gguf", "model-iq4_nl.gguf");
    let beside = scratch.files().into_iter().filter_map(|file| Some(file.strip_prefix(name)?.to_owned()));
    assert_eq!(Vec::from_iter(beside), ["", ".Modelfile", ".report.html", ".report.json"]);
    assert!(scratch.read(old_name) == scratch.read(name) && scratch.files().len() == 9);
    assert_eq!(serde_json::from_slice::<Value>(&scratch.read(&format!("{name}.report.json"))).unwrap(), report);
    assert_eq!(report["metrics"]["bytes"]["after"], scratch.read(name).len());
    assert_eq!(report["provenance"]["output"]["sha256"], hone_io::Sha256::of(&scratch.read(name)));
    assert!(report["metrics"]["kl_divergence"]["standard_error"].as_f64().unwrap() < kl(&report));
    assert_eq!(report["plots"][0]["series"][0]["points"].as_array().unwrap().len(), 3);
    scratch.run(&format!("chat {name} hello --max-tokens 4"));

    let first = scratch.read(name);
    let (text, log) = scratch.run("optimize model --calibration-tokens 3000 --threads 1");
    assert!(log.contains("up to date") && text.contains("KL divergence") && text.contains("on 3000 tokens"));
    // Writing in place would change the link too.
    std::fs::remove_file(scratch.path(name)).unwrap();
    scratch.write(name, &first[1..]);
    assert!(!scratch.run("optimize model --calibration-tokens 3000 --threads 3").1.contains("up to date"));
    assert!(scratch.read(name) == first, "the thread count changed the file");
    scratch.run("optimize model --calibration-tokens 3000 --seed 1");
    assert!(scratch.read(name) != first && scratch.read(old_name) == scratch.read(name));
    scratch.run("optimize model --calibration-tokens 3000 --type iq4_nl");
    scratch.run("optimize model --calibration-tokens 3000");
    assert!(scratch.read(old_name) != scratch.read(name), "a file of one type was replaced");
}

#[test]
fn a_file_saved_on_windows_gives_the_same_model() {
    let scratch = Scratch::new();
    let saved = format!("\u{feff}{}\n\n", prose(5000, 1)).replace('\n', "\r\n");
    scratch.write("windows.txt", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scratch.run(&format!("{JOB} -o a.gguf"));
    scratch.run("optimize model --calibration windows.txt -o b.gguf");
    assert!(scratch.read("a.gguf") == scratch.read("b.gguf"));
}

#[test]
fn the_report_owns_up_to_what_limits_it() {
    let scratch = Scratch::with(&TinyModel::named("llama2"));
    let notes = |arguments: &str| scratch.json(arguments)["notes"].to_string();
    scratch.write("repeats.txt", prose(300, 2).repeat(20));
    assert!(notes("optimize model --calibration repeats.txt").contains("also occurs in the calibration text"));
    scratch.write("rows.jsonl", prose(500, 3));
    let report = scratch.json("optimize model --calibration rows.jsonl --calibration-tokens 513");
    assert!(report["notes"].to_string().contains("rows.jsonl was read as plain text"));
    assert!(report["method"][0].as_str().unwrap().contains("on 512 tokens"));
    let plain = notes(&format!("{JOB} --type q8_0 -o q8.gguf"));
    assert!(
        plain.contains("3 matrices, such as blk.0.ffn_down.weight, were not quantized")
            && !plain.contains("also occurs")
    );
    assert!(notes("optimize q8.gguf --method rtn --held-out text.txt").contains("already quantized"));
    scratch.assert_refused("optimize q8.gguf --type q8_0", 1, "would not shrink");
}

#[test]
fn markup_in_a_name_stays_text_on_the_page() {
    let scratch = Scratch::new();
    TinyModel::named("smol").write(&scratch.path(""), "a&b'c");
    scratch.run("optimize a&b'c --method rtn --held-out text.txt -o out.gguf");
    let page = String::from_utf8(scratch.read("out.gguf.report.html")).unwrap();
    assert!(page.contains("a&amp;b&#39;c") && !page.contains("a&b") && page.contains("<svg") && !page.contains("http"));
}

#[test]
fn bad_inputs_and_idle_options_are_refused_before_anything_is_written() {
    let scratch = Scratch::new();
    for (contents, cause) in [
        ("", "is empty"),
        ("\u{feff} \r\n", "is empty"),
        ("a few words", "too short"),
        ("a\0\0\0b\0\0\0\0", "not plain text"),
    ] {
        scratch.write("bad.txt", contents);
        scratch.assert_refused("optimize model --calibration bad.txt", 1, cause);
    }
    scratch.assert_refused("optimize model --calibration absent.txt", 1, "absent.txt");
    scratch.assert_refused("optimize model -o absent/out.gguf", 1, "folder does not exist");
    scratch.assert_refused("optimize model -o text.txt", 1, "not a model");
    scratch.assert_refused("optimize model -o model", 1, "ordinary file");
    scratch.assert_refused("optimize model -o model/../model/model.safetensors", 1, "never overwritten");
    scratch.assert_refused(&format!("{JOB} -o text.txt"), 1, "never overwritten");
    scratch.assert_refused(&format!("{JOB} --held-out ./text.txt"), 2, "--held-out");
    scratch.assert_refused("optimize model --method rtn --calibration-tokens 99", 2, "--calibration-tokens");
    scratch.assert_refused("optimize model --port 1", 2, "--serve");

    for (value, cause) in [(f32::NAN, "blk.2.attn_v.weight has NaN"), (f32::MAX, "became NaN or infinite")] {
        let mut model = TinyModel::named("smol");
        model.tensor("model.layers.2.self_attn.v_proj.weight").fill(value);
        Scratch::with(&model).assert_refused(JOB, 1, cause);
    }
}

#[test]
fn a_killed_job_resumes_to_the_same_file() {
    // Gemma 4 carries more than a hidden state from block to block.
    ["smol", "gemma4"].into_iter().for_each(kill_and_resume);
}

fn kill_and_resume(name: &str) {
    let scratch = Scratch::with(&TinyModel::named(name));
    scratch.write("text.txt", prose(4000, 1));
    scratch.run(&format!("{JOB} -o whole.gguf"));
    let job = format!("{JOB} -o out.gguf --threads 1");
    // The scalar kernels give the same bits slowly, which leaves time to strike between two blocks.
    let mut child =
        scratch.command(&job).env("HONE_ISA", "scalar").stderr(std::process::Stdio::null()).spawn().unwrap();
    while !scratch.path("out.gguf.work/block-1.piece").exists() {
        assert!(child.try_wait().unwrap().is_none(), "the job ended before it could be killed");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!scratch.path("out.gguf").exists());
    assert!(scratch.run(&job).1.contains("resuming"));
    assert!(scratch.read("out.gguf") == scratch.read("whole.gguf") && !scratch.path("out.gguf.work").exists());
}

/// A limit on file size fails a write just as a full disk does.
#[cfg(unix)]
#[test]
fn a_failed_write_leaves_no_output_and_loses_no_finished_block() {
    let scratch = Scratch::new();
    let job = "optimize model --method rtn --held-out text.txt -o out.gguf";
    let limited = |kibibytes: usize| {
        let script = format!("ulimit -f {kibibytes}; exec \"$0\" {job}");
        let output = scratch.program("bash").args(["-c", &script, env!("CARGO_BIN_EXE_hone")]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(limited(4).contains("cannot write"));
    assert_eq!(scratch.files(), ["model", "text.txt"]);
    assert!(limited(40).contains("the same command resumes"));
    assert_eq!(scratch.files(), ["model", "out.gguf.work", "text.txt"]);
    assert!(scratch.run(job).1.contains("3 of 3 blocks are done"));
}
