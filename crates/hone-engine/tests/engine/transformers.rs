//! Logits, greedy text and beams against `transformers`.
#![allow(clippy::print_stdout)]

use hone_engine::{Beams, LoadOptions, Model, Penalties, Request};
use hone_graph::{Batch, Fusion, KvType, Sampling, reference};
use hone_models::Checkpoint;
use hone_testkit::{DECODERS, ENCODER_DECODERS, TinyModel, fixture, ids};
use serde_json::Value;

use crate::{cpu, exact_scheduler, logits, open, open_real, replies, spoken};

#[track_caller]
fn assert_logits_match(model: &Checkpoint, logits: &[f32], expected: &Value) {
    let step = |key: &str| expected[key].as_u64().unwrap() as usize;
    let rows = logits.chunks(model.vocabulary()).step_by(step("position_step"));
    let found: Vec<_> = rows.flat_map(|row| row.iter().step_by(step("token_step"))).collect();
    let wanted = serde_json::from_value::<Vec<Vec<f32>>>(expected["logits"].clone()).unwrap().concat();
    assert_eq!(found.len(), wanted.len());
    let worst = found.iter().zip(&wanted).map(|(&a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    println!("{}: the worst of {} logits is off by {worst:e}", model.architecture, found.len());
    // GPT-2's logits reach 290, where `transformers` is itself 7e-4 from its result in f64.
    let largest = wanted.iter().fold(0.0, |largest: f32, logit| largest.max(logit.abs()));
    assert!(worst < f32::max(1e-3, 1e-5 * largest), "{}: a logit is off by {worst}", model.architecture);
}

/// An encoder-decoder reads the tokens, and then predicts them.
fn whole_batch(model: &Checkpoint, expected: &Value) -> Batch {
    let (tokens, mut batch) = (ids(&expected["tokens"]), Batch::default());
    let source_len = model.codec.reply_start.map_or(0, |_| tokens.len());
    let reply = model.codec.reply_start.into_iter().chain(tokens.iter().copied()).take(tokens.len());
    batch.push_with_source(
        &tokens[..source_len].iter().copied().chain(reply).collect::<Vec<_>>(),
        0,
        (0..20).collect(),
        tokens.len(),
        source_len,
    );
    batch
}

/// Gives the greedy text.
fn check_on_cpu(checkpoint: &Checkpoint, expected: &Value) -> String {
    let [fused, unfused] = [Fusion::On, Fusion::Off].map(|fusion| {
        let mut model = Model::load(checkpoint, &cpu(2), LoadOptions { kv_type: KvType::F32, fusion }).unwrap();
        logits(&mut model, &whole_batch(checkpoint, expected))
    });
    assert_logits_match(checkpoint, &fused, expected);
    assert!(unfused == fused);

    let (mut scheduler, name) = (exact_scheduler(checkpoint), checkpoint.architecture);
    let request =
        |tokens| Request { max_tokens: Some(tokens), ..Request::new(ids(&expected["chat_ids"]), Sampling::GREEDY) };
    let (greedy, text) = spoken(&replies(&mut scheduler, request(48), 1)[0]);
    assert_eq!(greedy, ids(&expected["greedy_ids"]), "{name}");

    let penalized = Request {
        penalties: Penalties { repetition: 1.7, ..Penalties::NONE },
        logit_bias: vec![(greedy[0], -3.0)],
        ..request(16)
    };
    assert_eq!(spoken(&replies(&mut scheduler, penalized, 1)[0]).0, ids(&expected["penalized_ids"]), "{name}");

    let search =
        Request { beams: Some(Beams { width: 4, length_penalty: 0.6 }), logit_bias: vec![(2, 2.0)], ..request(12) };
    let found: Vec<_> = replies(&mut scheduler, search, 3).iter().map(|events| spoken(events).0).collect();
    assert_eq!(found, expected["beam_ids"].as_array().unwrap().iter().map(ids).collect::<Vec<_>>(), "{name}");
    text
}

#[test]
fn tiny_models_match_on_the_reference_interpreter_and_on_the_cpu() {
    for name in DECODERS.into_iter().chain(ENCODER_DECODERS) {
        let ((model, _folder), expected) = (open(&TinyModel::named(name)), fixture(name));
        let weights: Vec<_> =
            model.graph.weights.iter().map(|w| w.format.decode(&model.tensors.read(&w.name).unwrap())).collect();
        let logits = reference::interpret_batch(&model.graph, &weights, &whole_batch(&model, &expected))[0].concat();
        assert_logits_match(&model, &logits, &expected);
        check_on_cpu(&model, &expected);
    }
}

#[test]
fn the_real_models_match() {
    for expected in ["real", "real_gpt2", "real_flan"].map(fixture) {
        let model = open_real(&expected);
        for case in expected["texts"].as_array().unwrap() {
            assert_eq!(model.codec.encode_prompt(case["text"].as_str().unwrap(), 512).unwrap(), ids(&case["ids"]));
        }
        assert_eq!(check_on_cpu(&model, &expected), expected["greedy_text"]);
    }
}
