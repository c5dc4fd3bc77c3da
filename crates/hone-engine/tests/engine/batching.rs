//! Nothing about how sequences are batched may change their logits.

use fastrand::Rng;
use hone_engine::*;
use hone_graph::{Batch, KvType};
use hone_testkit::TinyModel;

use crate::{cpu, load_mixed, logits, open, random_tokens};

#[test]
fn logits_are_bit_identical_whatever_the_batch_chunking_and_threads() {
    let (names, mut rng) =
        (["smol", "smol", "qwen3_5", "lfm2", "gemma4", "gemma4_moe", "mistral", "gpt2"], Rng::with_seed(1));
    for (case, name) in names.into_iter().enumerate() {
        let ((checkpoint, _folder), threads, kv_type) =
            (open(&TinyModel::named(name)), [1, 2, 3, 5][case % 4], KvType::ALL[case % 3]);
        let mut single = load_mixed(&checkpoint, cpu(1), kv_type);
        let sequences: Vec<_> = (0..5).map(|_| random_tokens(&mut rng, 600)).collect();
        let mut pages: Vec<_> = (0..100).collect();
        rng.shuffle(&mut pages);
        let (mut model, mut found) =
            (load_mixed(&checkpoint, cpu(threads), kv_type), vec![Vec::new(); sequences.len()]);
        while found.iter().zip(&sequences).any(|(found, tokens)| found.len() < 300 * tokens.len()) {
            let (mut batch, mut owners) = (Batch::default(), Vec::new());
            for (index, tokens) in sequences.iter().enumerate() {
                let start = found[index].len() / 300;
                let len = [0, 1, 1, rng.usize(2..9), rng.usize(9..150)][rng.usize(..5)].min(tokens.len() - start);
                if len > 0 {
                    batch.push(&tokens[start..start + len], start, pages[index * 20..][..20].to_vec(), len);
                    owners.extend(vec![index; len]);
                }
            }
            logits(&mut model, &batch)
                .chunks(300)
                .zip(owners)
                .for_each(|(row, owner)| found[owner].extend_from_slice(row));
        }
        for (tokens, found) in sequences.iter().zip(found) {
            let mut whole = Batch::default();
            whole.push(tokens, 0, (0..20).collect(), tokens.len());
            assert!(logits(&mut single, &whole) == found, "{name}: {} tokens on {threads} threads", tokens.len());
        }
    }
}

#[test]
fn a_model_run_stage_by_stage_gives_the_same_bits() {
    ["llama3", "gemma4", "qwen3_5"].into_iter().for_each(run_by_stages);
}

fn run_by_stages(name: &str) {
    let (checkpoint, _folder) = open(&TinyModel::named(name));
    let device = cpu(2);
    let window = Window { tokens: (0..70).collect(), scored_from: 30 };
    let mut text = Layerwise::new(&checkpoint.graph, std::slice::from_ref(&window));
    for stage in checkpoint.graph.stages() {
        let stage = checkpoint.graph.stage(stage);
        let mut stage =
            Model::load_changed(stage, &checkpoint.tensors, &device, LoadOptions::default(), |_| Ok(None)).unwrap();
        text.advance(&mut stage, 0).unwrap();
    }
    let (found, mut batch) = (device.download(text.state(0)).unwrap(), Batch::default());
    batch.push(&window.tokens[..69], 0, vec![0, 1, 2], window.targets().len());
    assert!(logits(&mut Model::load(&checkpoint, &device, LoadOptions::default()).unwrap(), &batch) == found);
}
