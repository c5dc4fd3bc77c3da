//! Sharing the starts of windows must not change a bit of their log-probabilities.

use std::collections::HashSet;

use fastrand::Rng;
use hone_engine::*;
use hone_graph::{Batch, KvType};
use hone_testkit::TinyModel;

use crate::{cpu, logits, open, random_tokens};

#[test]
fn windows_score_as_they_do_alone_and_what_they_share_is_read_once() {
    let mut rng = Rng::with_seed(4);
    for name in ["smol", "mistral", "qwen3_5", "lfm2", "gemma4", "phi3", "t5"] {
        let (checkpoint, _folder) = open(&TinyModel::named(name));
        let load = LoadOptions { kv_type: KvType::F32, ..LoadOptions::default() };
        let mut scorer =
            Scorer::load(&checkpoint, &cpu(2), EngineOptions { load, ..EngineOptions::default() }).unwrap();
        let (mut windows, most) = (Vec::<Window>::new(), checkpoint.context.min(600));
        while windows.len() < 40 {
            let earlier =
                windows.get(rng.usize(..=windows.len())).cloned().unwrap_or(Window { tokens: vec![1], scored_from: 1 });
            let window = match checkpoint.codec.reply_start {
                Some(start) if earlier.scored_from == 1 || rng.u8(..4) == 0 => {
                    let source = random_tokens(&mut rng, 50);
                    Window { scored_from: source.len() + 1, tokens: [source, vec![start, 5]].concat() }
                }
                Some(_) => Window { tokens: [earlier.tokens, random_tokens(&mut rng, 9)].concat(), ..earlier },
                None => {
                    let (kept, added) = (rng.usize(1..=earlier.tokens.len()), [2, 9, 400][rng.usize(..3)]);
                    let tokens = [&earlier.tokens[..kept], &random_tokens(&mut rng, added)].concat();
                    Window { scored_from: rng.usize(1..tokens.len()), tokens }
                }
            };
            windows.extend((window.tokens.len() <= most).then_some(window));
        }
        let scored = scorer.score(&windows, drop).unwrap();
        let mut model = Model::load(&checkpoint, &cpu(1), load).unwrap();
        for (window, found) in windows.iter().zip(&scored.logprobs) {
            assert_eq!(&scorer.score(std::slice::from_ref(window), drop).unwrap().logprobs[0], found, "{name}");
            let (mut batch, source) =
                (Batch::default(), checkpoint.codec.reply_start.map_or(0, |_| window.scored_from - 1));
            batch.push_with_source(
                &window.tokens[..window.tokens.len() - 1],
                0,
                (0..20).collect(),
                window.targets().len(),
                source,
            );
            let all = logits(&mut model, &batch);
            assert_eq!(found.len(), window.targets().len());
            for ((row, &target), found) in all.chunks(checkpoint.vocabulary()).zip(window.targets()).zip(found) {
                let expected =
                    f64::from(row[target as usize]) - row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
                assert!((expected - f64::from(*found)).abs() < 1e-4, "{name}: {found} is not {expected}");
            }
        }
        let starts: HashSet<_> =
            windows.iter().flat_map(|window| (1..window.tokens.len()).map(|len| &window.tokens[..len])).collect();
        assert!(scored.computed_tokens == starts.len() || ["phi3", "t5"].contains(&name), "{name}");
    }
}
