//! Nothing about how requests are batched may change what they get.

mod scheduling;
mod watched;

use std::sync::Arc;

use fastrand::Rng;
use hone_cpu::Cpu;
use hone_engine::*;
use hone_graph::{Batch, Device, Format, KvType, Shape, WeightInfo};
use hone_models::Checkpoint;
use hone_testkit::TinyModel;

fn open(model: &TinyModel) -> (Checkpoint, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap(), folder)
}

/// The model with its matrices in every format that has a kernel.
fn load_mixed(checkpoint: &Checkpoint, device: Arc<dyn Device>, kv_type: KvType) -> Model {
    let mut graph = checkpoint.graph.clone();
    let formats = [Format::Q8_0, Format::Q4_0, Format::Iq4Nl, Format::F16, Format::Bf16, Format::F32];
    let matrices = graph.weights.iter_mut().filter(|weight| matches!(weight.shape, Shape::Matrix { .. }));
    matrices.zip(formats.iter().cycle()).for_each(|(weight, &format)| weight.format = format);
    let read = |w: &WeightInfo| Ok(w.format.encode(&Format::F32.decode(&checkpoint.tensors.read(&w.name)?)).unwrap());
    Model::from_graph(graph, &device, LoadOptions { kv_type, ..LoadOptions::default() }, read).unwrap()
}

fn random_tokens(rng: &mut Rng, most: usize) -> Vec<u32> {
    (0..rng.usize(1..most)).map(|_| rng.u32(..300)).collect()
}

fn logits(model: &mut Model, batch: &Batch) -> Vec<f32> {
    let device = Arc::clone(model.device());
    device.download(&model.run(batch, &[]).unwrap()[0]).unwrap()
}

fn cpu(threads: usize) -> Arc<dyn Device> {
    Arc::new(Cpu::new(threads).unwrap())
}

#[test]
fn logits_are_bit_identical_whatever_the_batch_chunking_and_threads() {
    let ((checkpoint, _folder), mut rng) = (open(&TinyModel::named("smol")), Rng::with_seed(1));
    for (threads, kv_type) in [1, 2, 3, 5].into_iter().zip(KvType::ALL.into_iter().cycle()) {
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
            assert!(logits(&mut single, &whole) == found, "{} tokens on {threads} threads", tokens.len());
        }
    }
}

#[test]
fn a_model_run_stage_by_stage_gives_the_same_bits() {
    let (checkpoint, _folder) = open(&TinyModel::named("llama3"));
    let device = cpu(2);
    let window = Window { tokens: (0..70).collect(), scored_from: 30 };
    let mut text = Layerwise::new(std::slice::from_ref(&window));
    for stage in checkpoint.graph.stages() {
        let read = |weight: &WeightInfo| Ok(checkpoint.tensors.read(&weight.name)?);
        let mut stage =
            Model::from_graph(checkpoint.graph.stage(stage), &device, LoadOptions::default(), read).unwrap();
        text.advance(&mut stage, 0).unwrap();
    }
    let (found, mut batch) = (device.download(text.state(0)).unwrap(), Batch::default());
    batch.push(&window.tokens[..69], 0, vec![0, 1, 2], window.targets().len());
    assert!(logits(&mut Model::load(&checkpoint, &device, LoadOptions::default()).unwrap(), &batch) == found);
}
