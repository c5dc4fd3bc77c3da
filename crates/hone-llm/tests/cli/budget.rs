//! `optimize` under limits.

use serde_json::{Value, json};

use crate::{Scratch, after, kl};

const JOB: &str = "optimize model --calibration text.txt --effort quick --calibration-tokens 4096 -o out.gguf";

/// The options that a refusal names as the nearest that can be met.
#[track_caller]
fn nearest(scratch: &Scratch, limits: &str) -> String {
    let output = scratch.finish(&format!("{JOB} {limits}"));
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(3) && !log.contains("Quantizing") && !scratch.path("out.gguf").exists(),
        "{log}"
    );
    log.split("the nearest that can be met is ").nth(1).unwrap().split([',', '\n']).next().unwrap().into()
}

#[test]
fn a_size_is_filled_with_the_types_that_lose_least() {
    let scratch = Scratch::new();
    let uniform = scratch.json(&format!("{JOB} --type q4_0"));
    let (bytes, mut losses) = (after(&uniform, "bytes"), vec![kl(&uniform)]);
    for limit in [bytes, 1.2 * bytes, 1.5 * bytes].map(f64::floor) {
        let report = scratch.json(&format!("{JOB} --max-size {limit}"));
        let size = scratch.read("out.gguf").len() as f64;
        assert!(size <= limit && size > 0.97 * limit && report["provenance"]["settings"]["limits"][0]["met"] == true);
        let frontier = &report["plots"][1]["series"];
        assert_eq!(frontier[1]["points"], json!([[size / 1e6, kl(&report)]]));
        let points = frontier[0]["points"].as_array().unwrap();
        assert!(points.len() > 5 && points[0][1].as_f64() > points[points.len() - 1][1].as_f64());
        losses.push(kl(&report));
    }
    assert!(losses.is_sorted_by(|a, b| a > b), "{losses:?}");
}

#[test]
fn a_limit_on_loss_gives_a_small_file_within_it() {
    let scratch = Scratch::new();
    let coarse = kl(&scratch.json(&format!("{JOB} --type q4_0")));
    let [loose, tight] = [coarse, coarse / 8.0].map(|limit| {
        let report = scratch.json(&format!("{JOB} --max-kl {limit}"));
        assert!(kl(&report) <= limit && kl(&report) > limit / 3.0, "{} for {limit}", kl(&report));
        after(&report, "bytes")
    });
    assert!(loose < tight);
}

#[test]
fn what_cannot_be_met_is_refused_early_with_what_can() {
    let scratch = Scratch::new();
    for limits in ["--min-speed 1e8", "--max-latency 0.001ms --prompt-tokens 600", "--max-size 110kB --max-kl 0.00001"]
    {
        assert!(nearest(&scratch, limits).starts_with(limits.split(' ').next().unwrap()));
    }
    let size = nearest(&scratch, "--max-size 10kB");
    scratch.run(&format!("{JOB} {size}"));
    scratch.assert_refused(&format!("{JOB} --max-size 1MB --type q4_0"), 2, "--type");
    scratch.assert_refused(&format!("{JOB} --context 64"), 2, "--max-memory");
    scratch.assert_refused(&format!("{JOB} --max-memory 1GB --context 641"), 2, "--context");
    scratch.assert_refused(&format!("{JOB} --profile text.txt"), 2, "--min-speed");
    scratch.assert_refused(&format!("{JOB} --profile text.txt --min-speed 1"), 1, "text.txt");
}

#[test]
fn a_file_for_a_memory_limit_runs_within_it() {
    let (scratch, load) = (Scratch::new(), "--context 640 --streams 400");
    let least = nearest(&scratch, &format!("--max-memory 100MB {load}"));
    let report = scratch.json(&format!("{JOB} {least} {load}"));
    // Three layers of two heads of 16, as keys and values in f16.
    assert!(after(&report, "memory") > (640 * 400 * 3 * 2 * 16 * 2 * 2) as f64);
    scratch.run(&format!("chat out.gguf hello --max-tokens 2 --max-model-len 640 {least}"));
}

#[test]
fn another_machines_speed_follows_from_its_profile() {
    let scratch = Scratch::new();
    let mut profile = scratch.json("profile model --repeats 1");
    for rate in profile["kernels"].as_object_mut().unwrap().values_mut() {
        *rate = json!({"decode": 1e5, "prefill": 1e5});
    }
    scratch.write("slow.json", profile.to_string());
    // It has over 1e5 weights to multiply.
    let speed: f64 = nearest(&scratch, "--min-speed 5 --profile slow.json").split(' ').nth(1).unwrap().parse().unwrap();
    assert!(speed < 1.0);
    let report = scratch.json(&format!("{JOB} --min-speed 0.001 --profile slow.json"));
    assert!(
        after(&report, "estimated_decode_speed") < 1.0 && report["method"].to_string().contains("were not measured")
    );
}

#[test]
fn a_task_gates_the_result_and_a_miss_stays_a_miss() {
    let scratch = Scratch::new();
    let row = |at: usize| json!({"goal": format!("the cat {at}"), "sol1": "on", "sol2": "in", "label": at % 2});
    scratch.write_rows("rows.jsonl", (0..12).map(row));
    let job = format!("{JOB} --type q8_0 --task piqa --task-data rows.jsonl");
    let report = scratch.json(&job);
    assert!(report["metrics"]["task_accuracy"]["before"].is_number());
    assert_eq!(report["provenance"]["settings"]["limits"][0]["limit"], "not-worse:accuracy");
    for _ in 0..2 {
        let output = scratch.finish(&format!("{job} --require accuracy>1 --json"));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.code() == Some(3) && report["notes"].to_string().contains("NOT MET: accuracy>1"));
    }
    assert_eq!(scratch.json(&job), report, "the miss replaced a good file");
    scratch.assert_refused(&format!("{job} --require bleu>1"), 2, "bleu is not among");
    scratch.assert_refused(&format!("{JOB} --task piqa"), 2, "--task-data");
}

#[test]
fn files_that_the_user_named_or_edited_are_kept() {
    let scratch = Scratch::new();
    let plain = "optimize model --calibration text.txt --calibration-tokens 1024";
    scratch.json(&format!("{plain} --max-kl 5 -o model-iq4_nl.gguf"));
    let own = scratch.read("model-iq4_nl.gguf");
    for name in ["model-optimized.gguf.Modelfile", "copy.gguf.Modelfile"] {
        std::fs::write(scratch.path(name), "mine").unwrap();
    }
    scratch.json(plain);
    assert!(scratch.read("model-iq4_nl.gguf") == own && scratch.read("model-optimized.gguf") != own);
    assert_eq!(scratch.read("model-optimized.gguf.Modelfile.old"), b"mine");
    scratch.assert_refused("export model --held-out text.txt -o copy.gguf", 1, "copy.gguf.Modelfile");
}

#[test]
fn a_limit_that_needs_no_rounding_says_so_and_trains_nothing() {
    let report = Scratch::new().json(&format!("{} --max-size 1GB", JOB.replace("quick", "max")));
    assert!(report["notes"].to_string().contains("nothing is quantized"), "{}", report["notes"]);
    assert!(report["metrics"]["qat_kl_divergence"].is_null() && !report["method"].to_string().contains("larger"));
}
