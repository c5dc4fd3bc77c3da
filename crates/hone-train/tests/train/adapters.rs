use std::sync::mpsc;

use hone_engine::{Beams, Event, Limits, LoadOptions, Model, Request, Scheduler, Speculation};
use hone_graph::{Batch, KvType, Query, Sampling};
use hone_testkit::{DECODERS, ENCODERS, fixture};
use serde_json::json;

use crate::*;

/// As the engine gives them.
fn served(model: &Checkpoint, sequence: &Sequence) -> Vec<f32> {
    let (device, mut batch) = (cpu(2), Batch::default());
    let mut loaded =
        Model::load(model, &device, LoadOptions { kv_type: KvType::F32, ..LoadOptions::default() }).unwrap();
    batch.push_with_source(&sequence.tokens, 0, vec![0], sequence.scored.len() + 1, sequence.source_len);
    let queries: Vec<_> =
        sequence.scored.iter().enumerate().map(|(row, &(_, token))| Query { row, token, ..Query::default() }).collect();
    let answers = device.logprobs(&loaded.run(&batch, &[]).unwrap()[0], model.vocabulary(), &queries).unwrap();
    answers.into_iter().map(|answer| answer.unwrap().logprob).collect()
}

#[test]
fn pefts_adapters_give_its_logits_when_served_trained_merged_and_written_again() {
    for (name, case) in fixture("adapters").as_object().unwrap() {
        let scratch = tempfile::tempdir().unwrap();
        let (model, path) = (adapted(name, scratch.path()), |name: &str| scratch.path().join(name));
        let (sequence, expected) = (replying(&model, &token_lists()[0]), floats(&case["logprobs"]));
        let merged = model.merged(|_| Format::F32).unwrap();
        merged.write_folder(&path("merged")).unwrap();
        assert_eq!(merged.graph.nodes, open(name, scratch.path()).graph.nodes);
        let trained = learner(&model, Outputs::Logprobs).read(&[&sequence]).unwrap().remove(0).logprobs;
        for found in
            [served(&model, &sequence), trained, served(&Checkpoint::open_path(&path("merged")).unwrap(), &sequence)]
        {
            assert!(distance(&found, &expected) < 2e-3, "{name}: {found:?}");
        }
        assert!(distance(&served(&model.without_adapters().unwrap(), &sequence), &expected) > 0.1, "{name}");

        model.write_adapter(&path("again")).unwrap();
        let [mut theirs, ours] =
            ["adapter", "again"].map(|folder| read_tensors(&path(folder).join("adapter_model.safetensors")));
        theirs.retain(|key, _| !["vision", "visual", "projector"].iter().any(|part| key.contains(part)));
        assert!(ours == theirs, "{name}: {:?}", ours.keys());
        let again = Checkpoint::open(path("again"), &Hub::from_env(), &hone_io::Quiet).unwrap();
        assert!(distance(&served(&again, &sequence), &expected) < 2e-3, "{name}");

        open(name, scratch.path()).with_new_adapter(2, 4.0, &[], 0).unwrap().write_adapter(&path("new")).unwrap();
        assert!(read_tensors(&path("new/adapter_model.safetensors")).keys().eq(theirs.keys()), "{name}");
    }
}

#[test]
fn an_adapter_on_a_gguf_file_has_the_names_and_rows_of_its_folder() {
    for name in ["llama3", "mixtral", "qwen3_5", "gemma4", "phi3", "gpt2", "lfm2"] {
        let scratch = tempfile::tempdir().unwrap();
        let (model, file) = (adapted(name, scratch.path()), scratch.path().join("base.gguf"));
        model.without_adapters().unwrap().write_gguf(&file).unwrap();
        let other = Checkpoint::open_path(&file)
            .unwrap()
            .with_adapter(&open_adapter(&scratch.path().join("adapter")).unwrap())
            .unwrap();
        let sequence = replying(&model, &token_lists()[0]);
        assert_eq!(served(&other, &sequence), served(&model, &sequence), "{name}");
        other.write_adapter(&scratch.path().join("again")).unwrap();
        let [theirs, ours] = ["adapter", "again"]
            .map(|folder| read_tensors(&scratch.path().join(folder).join("adapter_model.safetensors")));
        assert!(ours == theirs, "{name}");
    }
}

#[test]
fn a_model_from_its_config_has_the_tensors_that_transformers_saves() {
    for name in DECODERS.iter().chain(&ENCODERS).filter(|name| !["llava", "qwen3_5_vision"].contains(name)) {
        let scratch = tempfile::tempdir().unwrap();
        let shapes = |model: &Checkpoint| {
            Vec::from_iter(
                model
                    .graph
                    .weights
                    .iter()
                    .filter(|weight| !weight.name.starts_with("dense_"))
                    .map(|weight| (weight.name.clone(), weight.shape)),
            )
        };
        let (saved, folder) = (open(name, scratch.path()), scratch.path().join(name));
        let new = Checkpoint::untrained(&folder, None, 1, &Hub::from_env(), &hone_io::Quiet).unwrap();
        new.write_folder(&scratch.path().join("new")).unwrap();
        assert_eq!(shapes(&Checkpoint::open_path(&scratch.path().join("new")).unwrap()), shapes(&saved), "{name}");
        let deviation = length(&new.tensors.floats("token_embd.weight").unwrap())
            / (new.graph.weights[0].shape.values() as f32).sqrt();
        assert!((0.019..0.021).contains(&deviation), "{name}");
    }
}

fn replies(model: &Checkpoint, requests: &[Request], pages: usize) -> Vec<Vec<u32>> {
    let loaded = Model::load(model, &cpu(2), LoadOptions::default()).unwrap();
    let limits = Limits::new(200, model.vocabulary(), pages);
    let mut scheduler = Scheduler::new(loaded, Arc::clone(&model.codec), limits, Speculation::OFF);
    let submit = |request: &Request| {
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..2).map(|_| mpsc::channel()).unzip();
        scheduler
            .submit_many(request.clone(), senders.into_iter().map(|sender| Box::new(sender) as _).collect())
            .unwrap();
        scheduler.step();
        receivers
    };
    let receivers: Vec<_> = requests.iter().flat_map(submit).collect();
    while !scheduler.is_idle() {
        scheduler.step();
    }
    let token = |event| if let Event::Token { id, .. } = event { Some(id) } else { None };
    receivers.iter().map(|events| events.try_iter().filter_map(token).collect()).collect()
}

#[test]
fn adapters_that_share_batches_and_prompts_reply_as_each_does_alone() {
    for name in ["smol", "qwen3_5", "flan"] {
        let scratch = tempfile::tempdir().unwrap();
        let base = open(name, scratch.path());
        let adapters = [1.0, -2.0]
            .map(|factor| open_adapter(&write_adapter(name, factor, scratch.path(), &factor.to_string())).unwrap());
        let request = |adapter: usize, beams| {
            let plain =
                Request::new(token_lists()[2][..70].to_vec(), Sampling { temperature: 0.5, ..Sampling::GREEDY });
            Request { adapter, beams, max_tokens: Some(40), ignore_eos: true, ..plain }
        };
        let alone = [
            base.clone(),
            base.clone().with_adapter(&adapters[0]).unwrap(),
            base.clone().with_adapter(&adapters[1]).unwrap(),
        ];
        let all = base.with_adapters(&adapters).unwrap();
        for beams in [None, Some(Beams { width: 2, length_penalty: 1.0 })] {
            let expected = alone.each_ref().map(|model| replies(model, &[request(0, beams)], 100));
            assert!(expected[0] != expected[1] && expected[1] != expected[2]);
            let order = [1, 0, 2, 1, 2];
            // With few pages, requests are preempted and read again.
            for pages in [100, 12] {
                let found = replies(&all, &order.map(|adapter| request(adapter, beams)), pages);
                assert_eq!(found, order.map(|adapter| expected[adapter].clone()).concat(), "{name}");
            }
        }
    }
}

#[test]
fn an_adapter_that_would_be_misread_is_refused_by_its_cause() {
    let scratch = tempfile::tempdir().unwrap();
    for (key, value, cause) in [
        ("use_dora", json!(true), "use_dora"),
        ("peft_type", json!("IA3"), "IA3"),
        ("bias", json!("all"), "bias"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("r", json!(8), "rank 3"),
        ("alpha_pattern", json!({".*q_proj": 1}), "regular expression"),
    ] {
        let (folder, mut config) =
            (write_adapter("smol", 1.0, scratch.path(), "edited"), fixture("adapters")["smol"]["config"].take());
        config[key] = value;
        std::fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
        assert!(open_adapter(&folder).err().unwrap().to_string().contains(cause), "{key}");
    }
    let adapter = open_adapter(&write_adapter("smol", 1.0, scratch.path(), "plain")).unwrap();
    for (base, cause) in [("llama3", "has the shape"), ("gpt2", "has no linear layer")] {
        assert!(open(base, scratch.path()).with_adapter(&adapter).err().unwrap().to_string().contains(cause));
    }
}
