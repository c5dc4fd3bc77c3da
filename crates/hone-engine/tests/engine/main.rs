//! The engine on tiny models, and on a few real ones.

mod batching;
mod constraints;
mod decoding;
mod encoders;
mod scheduling;
mod scoring;
mod tools;
mod transformers;
mod watched;

use std::sync::{Arc, mpsc};

use fastrand::Rng;
use hone_cpu::Cpu;
use hone_engine::*;
use hone_graph::{Batch, Device, Format, KvType, Sampling, WeightInfo};
use hone_models::{Checkpoint, Hub, stays_float};
use hone_testkit::TinyModel;

fn open(model: &TinyModel) -> (Checkpoint, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap(), folder)
}

/// The model with its matrices in every format that has a kernel.
fn load_mixed(checkpoint: &Checkpoint, device: Arc<dyn Device>, kv_type: KvType) -> Model {
    let mut graph = checkpoint.graph.clone();
    let formats = [Format::Q8_0, Format::Q4_0, Format::Iq4Nl, Format::F16, Format::Bf16, Format::F32];
    let matrices = graph.weights.iter_mut().filter(|weight| !stays_float(weight));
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

fn open_real(fixture: &serde_json::Value) -> Checkpoint {
    Checkpoint::open(fixture["model"].as_str().unwrap(), &Hub::from_env(), &hone_io::Quiet).unwrap()
}

/// As stored, with an exact cache.
fn exact_scheduler(checkpoint: &Checkpoint) -> Scheduler {
    let model =
        Model::load(checkpoint, &cpu(2), LoadOptions { kv_type: KvType::F32, ..LoadOptions::default() }).unwrap();
    let limits = Limits::new(checkpoint.context, checkpoint.vocabulary(), 200);
    Scheduler::new(model, Arc::clone(&checkpoint.codec), limits, Speculation::OFF)
}

fn run_dry(scheduler: &mut Scheduler) -> usize {
    std::iter::from_fn(|| (!scheduler.is_idle()).then(|| scheduler.step())).count()
}

/// The events of each reply.
fn replies(scheduler: &mut Scheduler, request: Request, count: usize) -> Vec<Vec<Event>> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..count).map(|_| mpsc::channel()).unzip();
    scheduler.submit_many(request, senders.into_iter().map(|sender| Box::new(sender) as _).collect()).unwrap();
    run_dry(scheduler);
    receivers.iter().map(|events| events.try_iter().collect()).collect()
}

fn spoken(events: &[Event]) -> (Vec<u32>, String) {
    events
        .iter()
        .filter_map(|event| if let Event::Token { id, text } = event { Some((*id, &text[..])) } else { None })
        .unzip()
}

fn greedy(prompt: Vec<u32>, reply: usize) -> Request {
    Request { ignore_eos: true, max_tokens: Some(reply), ..Request::new(prompt, Sampling::GREEDY) }
}
