//! Embedders and classifiers against sentence-transformers and `transformers`.
#![allow(clippy::print_stdout)]

use hone_engine::{Encoder, Error, cosine, entities};
use hone_models::{Checkpoint, Marked, Task};
use hone_testkit::{ENCODERS, TinyModel, fixture, ids};
use serde_json::Value;

use crate::{cpu, open, open_real};

fn run(encoder: &mut Encoder, texts: &[Marked]) -> Vec<Vec<f32>> {
    let mut results = Vec::new();
    let keep = |result| {
        results.push(result);
        Ok::<_, Error>(())
    };
    encoder.run(texts, keep).unwrap();
    results
}

/// Each case's result, and what was expected.
fn results(checkpoint: &Checkpoint, fixture: &Value) -> Vec<(Vec<f32>, Vec<f32>)> {
    let (mut encoder, cases) = (Encoder::load(checkpoint, &cpu(2)).unwrap(), fixture["cases"].as_array().unwrap());
    for case in fixture["texts"].as_array().unwrap() {
        assert_eq!(encoder.tokenize(case["text"].as_str().unwrap(), None, false).unwrap().ids, ids(&case["ids"]));
    }
    let tokenize =
        |case: &Value| encoder.tokenize(case["text"].as_str().unwrap(), case["second"].as_str(), true).unwrap();
    let texts: Vec<_> = cases.iter().map(tokenize).collect();
    let together = run(&mut encoder, &texts);
    assert!(
        texts.chunks(1).map(|text| run(&mut encoder, text).remove(0)).eq(together.clone()),
        "the batch changed a result"
    );
    together.into_iter().zip(cases.iter().map(|case| serde_json::from_value(case["result"].clone()).unwrap())).collect()
}

fn check(name: &str, checkpoint: Checkpoint, fixture: &Value, least_int8_cosine: f32) {
    let exact = results(&checkpoint, fixture);
    assert!(exact.iter().all(|(found, expected)| found.len() == expected.len()));
    let worst =
        exact.iter().flat_map(|(a, b)| a.iter().zip(b).map(|(a, b)| (a - b).abs())).max_by(f32::total_cmp).unwrap();
    let (found, expected): (Vec<_>, Vec<_>) = results(&checkpoint.into_int8().unwrap(), fixture).into_iter().unzip();
    let rough = cosine(&found.concat(), &expected.concat());
    println!("{name}: off by {worst:e} in float, and a cosine of {rough} in 8 bits");
    assert!(worst < 2e-4 && rough > least_int8_cosine && found[0] != exact[0].0, "{name}");
}

#[test]
fn tiny_encoders_match_in_float_and_nearly_in_8_bits() {
    for name in ENCODERS {
        let (checkpoint, _folder) = open(&TinyModel::named(name));
        check(name, checkpoint, &fixture(name), 0.995);
    }
}

#[test]
fn the_real_encoders_match() {
    for name in ["real_embedder", "real_reranker", "real_ner"] {
        check(name, open_real(&fixture(name)), &fixture(name), 0.998);
    }
}

#[test]
fn words_with_one_label_become_an_entity() {
    let (checkpoint, text) =
        (open_real(&fixture("real_ner")), "Zoë and Ada Lovelace flew from Ouagadougou to New York.");
    let mut encoder = Encoder::load(&checkpoint, &cpu(2)).unwrap();
    let tokens = [encoder.tokenize(text, None, false).unwrap()];
    let found = entities(&tokens[0], &run(&mut encoder, &tokens)[0], &checkpoint.labels);
    let found: Vec<_> = found.iter().map(|entity| (&entity.label[..], &text[entity.bytes.clone()])).collect();
    assert_eq!(found, [("PER", "Zoë"), ("PER", "Ada Lovelace"), ("LOC", "Ouagadougou"), ("LOC", "New York")]);
}

#[test]
fn a_decoder_embeds_with_its_last_token_and_a_long_text_is_refused_or_cut() {
    let (checkpoint, _folder) = open(&TinyModel::named("lfm2"));
    let checkpoint = checkpoint.into_embedder(None).unwrap();
    let mut encoder = Encoder::load(&checkpoint, &cpu(1)).unwrap();
    assert_eq!((checkpoint.task, checkpoint.embedding.pooling.name(), encoder.width()), (Task::Embed, "lasttoken", 64));
    for len in [640, 100_000] {
        assert!(
            encoder.tokenize(&"x".repeat(len), None, false).unwrap_err().to_string().contains("at most 640 tokens")
        );
        let cut = encoder.tokenize(&"x".repeat(len), None, true).unwrap();
        assert!(cut.ids.len() == 640 && cut.lost > 0);
    }
    let texts = ["the cat", "a cat", "the cat"].map(|text| encoder.tokenize(text, None, false).unwrap());
    let vectors = run(&mut encoder, &texts);
    assert!(vectors[0] == vectors[2] && vectors[0] != vectors[1]);
}
