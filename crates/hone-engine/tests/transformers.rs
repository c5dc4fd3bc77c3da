//! Logits and greedy text against `transformers`.
#![allow(clippy::print_stdout)]

use std::sync::{Arc, mpsc};

use hone_cpu::Cpu;
use hone_engine::{Event, Limits, LoadOptions, Model, Request, Scheduler, Speculation};
use hone_graph::{Batch, Device, Fusion, KvType, Sampling, reference};
use hone_models::{Checkpoint, Hub};
use hone_testkit::{REAL_MODEL, TINY_MODELS, TinyModel, fixture, ids};
use serde_json::Value;

#[track_caller]
fn assert_logits_match(logits: &[f32], vocabulary: usize, expected: &Value) {
    let step = |key: &str| expected[key].as_u64().unwrap() as usize;
    let rows = logits.chunks(vocabulary).step_by(step("position_step"));
    let found: Vec<_> = rows.flat_map(|row| row.iter().step_by(step("token_step"))).collect();
    let wanted = serde_json::from_value::<Vec<Vec<f32>>>(expected["logits"].clone()).unwrap().concat();
    assert_eq!(found.len(), wanted.len());
    let worst = found.iter().zip(&wanted).map(|(&a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    println!("the worst of {} logits is off by {worst:e}", found.len());
    assert!(worst < 1e-3, "a logit is off by {worst}");
}

/// The weights are widened to f32, as they were for `transformers`.
fn check_on_cpu(checkpoint: &Checkpoint, expected: &Value) -> String {
    let device: Arc<dyn Device> = Arc::new(Cpu::new(2).unwrap());
    let (tokens, mut batch) = (ids(&expected["tokens"]), Batch::default());
    batch.push(&tokens, 0, (0..10).collect(), tokens.len());
    let options = |fusion| LoadOptions { kv_type: KvType::F32, fusion };
    let logits = |model: &mut Model| device.download(&model.run(&batch, &[]).unwrap()[0]).unwrap();

    let mut widened = checkpoint.graph.clone();
    widened.weights.iter_mut().for_each(|weight| weight.format = hone_graph::Format::F32);
    let read =
        |weight: &hone_graph::WeightInfo| Ok(weight.format.encode(&read_floats(checkpoint, &weight.name)).unwrap());
    let mut model = Model::from_graph(widened, &device, options(Fusion::On), read).unwrap();
    let found = logits(&mut model);
    assert_logits_match(&found, checkpoint.vocabulary(), expected);
    let unfused_as_stored = logits(&mut Model::load(checkpoint, &device, options(Fusion::Off)).unwrap());
    assert!(unfused_as_stored == found);

    let limits = Limits::for_model(&model, checkpoint.context);
    let mut scheduler = Scheduler::new(model, Arc::clone(&checkpoint.codec), limits, Speculation::OFF);
    let (sender, events) = mpsc::channel();
    let request = Request { max_tokens: Some(48), ..Request::new(ids(&expected["chat_ids"]), Sampling::GREEDY) };
    scheduler.submit(request, Box::new(sender)).unwrap();
    while !scheduler.is_idle() {
        scheduler.step();
    }
    let pieces =
        events.iter().filter_map(|event| if let Event::Token { id, text } = event { Some((id, text)) } else { None });
    let (greedy, text): (Vec<_>, String) = pieces.unzip();
    assert_eq!(greedy, ids(&expected["greedy_ids"]));
    text
}

fn read_floats(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    checkpoint.tensors.info(name).unwrap().format.decode(&checkpoint.tensors.read(name).unwrap())
}

#[test]
fn tiny_models_match_on_the_reference_interpreter_and_on_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    for name in TINY_MODELS {
        let (model, expected) =
            (Checkpoint::open_path(&TinyModel::named(name).write(folder.path(), name)).unwrap(), fixture(name));
        let weights: Vec<_> = model.graph.weights.iter().map(|weight| read_floats(&model, &weight.name)).collect();
        let logits = reference::interpret(&model.graph, &weights, &ids(&expected["tokens"]))[0].concat();
        assert_logits_match(&logits, model.vocabulary(), &expected);
        check_on_cpu(&model, &expected);
    }
}

#[test]
fn the_real_model_matches() {
    let (model, expected) = (Checkpoint::open(REAL_MODEL, &Hub::from_env(), &hone_io::Quiet).unwrap(), fixture("real"));
    assert_eq!(check_on_cpu(&model, &expected), expected["greedy_text"]);
}
