//! `distill`, and training for a quantized type.

use hone_testkit::{TinyModel, prose};
use serde_json::json;

use crate::tune::change;
use crate::{Scratch, after, kl};

#[test]
fn a_pruned_decoder_is_healed() {
    let scratch = Scratch::new();
    scratch.write_rows("rows.jsonl", (0..200).map(|at| json!({"text": prose(20, at)})));
    let pruned = scratch.json("prune model --calibration text.txt --calibration-tokens 1024 --layers 2 -o pruned");
    let healed = scratch.json("distill model --student pruned --data rows.jsonl --steps 60 --lr 2e-3 -o healed");
    let [before, after] = change(&healed, "validation_loss");
    assert!(after < 0.6 * before && kl(&healed) < 0.8 * kl(&pruned), "{before} to {after}");
    // Leaving tokens out of a divergence can only lower it.
    assert!(after <= kl(&healed) * 1.1 && after > 0.5 * kl(&healed));
    scratch.run("chat healed hello --max-tokens 2");
    TinyModel::named("llama3").write(&scratch.path(""), "other");
    scratch.assert_refused("distill model --student other --data rows.jsonl -o out", 2, "vocabularies");
    scratch.assert_refused("distill model --layers 3 --data rows.jsonl -o out", 2, "below the 3");
    scratch.assert_refused("distill model --layers 1 --data rows.jsonl --temperature 2 -o out", 2, "--temperature");
}

#[test]
fn a_classifier_with_fewer_layers_learns_its_teachers_answers() {
    let scratch = Scratch::with(&TinyModel::named("bert"));
    let row =
        |at: u64| json!({"text": format!("{} {}", prose(3, at), ["cat", "12"][at as usize % 2]), "label": at % 2});
    scratch.write_rows("rows.jsonl", (0..400).map(row));
    scratch.run("tune classify model --data rows.jsonl --lr 2e-3 -o teacher");
    let report = scratch.json("distill teacher --layers 1 --data rows.jsonl --lr 2e-3 -o student");
    let ([before, loss], [large, small]) = (change(&report, "validation_loss"), change(&report, "bytes"));
    assert!(
        loss < before / 2.0 && after(&report, "accuracy") > 0.9 && after(&report, "agreement") > 0.9 && small < large
    );
    scratch.run("classify student cat");
    scratch.assert_refused(
        "distill teacher --layers 1 --data rows.jsonl --label-field text -o out",
        1,
        "does not know",
    );
}

#[test]
fn tuning_for_a_type_stores_the_weights_that_it_validated() {
    let scratch = Scratch::new();
    let rows = |seeds: std::ops::Range<u64>| seeds.map(|at| json!({"text": prose(20, at)}));
    scratch.write_rows("rows.jsonl", rows(0..100));
    scratch.write_rows("held.jsonl", rows(100..110));
    let job = "--data rows.jsonl --validation held.jsonl --lr 2e-3";
    let [before, trained] =
        change(&scratch.json(&format!("tune sft model {job} --steps 30 --qat q4_0 -o out")), "validation_loss");
    let [stored, _] =
        change(&scratch.json(&format!("tune sft out/model.gguf {job} --steps 1 -o again")), "validation_loss");
    assert!(trained < 0.8 * before && (stored - trained).abs() < 1e-3, "{before}, {trained}, {stored}");
    assert!(scratch.run("inspect out/model.gguf").0.contains("Q4_0"));
    scratch.assert_refused(&format!("tune sft model {job} --qat iq2_xs -o new"), 2, "choose from");
}

#[test]
fn a_student_of_a_reranker_reads_both_texts() {
    let scratch = Scratch::with(&TinyModel::named("bert_pairs"));
    let learnt = |second: &str| {
        scratch.write_rows("rows.jsonl", (0..20).map(|at| json!({"text": prose(3, at), "text_pair": second})));
        scratch.run("distill model --layers 1 --data rows.jsonl --steps 2 --overwrite -o student");
        scratch.read("student/model.safetensors")
    };
    assert!(learnt("the cat") != learnt("a dog"));
}
