//! Nothing about how requests are batched may change what they get.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use fastrand::Rng;
use hone_cpu::Cpu;
use hone_engine::*;
use hone_graph::{Batch, Device, Format, PAGE_TOKENS, Sampling, Shape, WeightInfo};
use hone_models::Checkpoint;
use hone_testkit::TinyModel;

fn open(model: &TinyModel) -> (Checkpoint, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap(), folder)
}

/// The model with its matrices in every format that has a kernel.
fn load_mixed(checkpoint: &Checkpoint, threads: usize) -> Model {
    let device: Arc<dyn Device> = Arc::new(Cpu::new(threads).unwrap());
    let mut graph = checkpoint.graph.clone();
    let formats = [Format::Q8_0, Format::Q4_0, Format::Iq4Nl, Format::F16, Format::Bf16, Format::F32];
    let matrices = graph.weights.iter_mut().filter(|weight| matches!(weight.shape, Shape::Matrix { .. }));
    matrices.zip(formats.iter().cycle()).for_each(|(weight, &format)| weight.format = format);
    let read = |w: &WeightInfo| Ok(w.format.encode(&Format::F32.decode(&checkpoint.tensors.read(&w.name)?)).unwrap());
    Model::from_graph(graph, &device, LoadOptions::default(), read).unwrap()
}

fn random_tokens(rng: &mut Rng, most: usize) -> Vec<u32> {
    (0..rng.usize(1..most)).map(|_| rng.u32(..300)).collect()
}

fn logits(model: &mut Model, batch: &Batch) -> Vec<f32> {
    let device = Arc::clone(model.device());
    device.download(&model.run(batch, &[]).unwrap()[0]).unwrap()
}

#[test]
fn logits_are_bit_identical_whatever_the_batch_chunking_and_threads() {
    let ((checkpoint, _folder), mut rng) = (open(&TinyModel::named("smol")), Rng::with_seed(1));
    let mut single = load_mixed(&checkpoint, 1);
    for threads in [1, 2, 3, 5] {
        let sequences: Vec<_> = (0..5).map(|_| random_tokens(&mut rng, 600)).collect();
        let mut pages: Vec<_> = (0..100).collect();
        rng.shuffle(&mut pages);
        let (mut model, mut found) = (load_mixed(&checkpoint, threads), vec![Vec::new(); sequences.len()]);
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
    let device: Arc<dyn Device> = Arc::new(Cpu::new(2).unwrap());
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

struct Client(mpsc::Sender<Event>, Arc<AtomicBool>);

impl Listener for Client {
    fn send(&mut self, event: Event) {
        self.0.send(event).unwrap();
    }

    fn is_gone(&self) -> bool {
        self.1.load(Ordering::Relaxed)
    }
}

fn scheduler(
    checkpoint: &Checkpoint,
    threads: usize,
    step_tokens: usize,
    running: usize,
    kv_pages: usize,
) -> Scheduler {
    let limits = Limits { context: 6 * PAGE_TOKENS, vocabulary: 300, step_tokens, running, kv_pages };
    Scheduler::new(load_mixed(checkpoint, threads), Arc::clone(&checkpoint.codec), limits)
}

fn alone(scheduler: &mut Scheduler, request: Request) -> Vec<Event> {
    let (sender, events) = mpsc::channel();
    scheduler.submit(request, Box::new(sender)).unwrap();
    while !scheduler.is_idle() {
        scheduler.step();
    }
    events.try_iter().collect()
}

#[test]
fn every_reply_is_the_one_it_gets_alone_under_any_load_and_no_page_leaks() {
    let ((checkpoint, _folder), mut rng) = (open(&TinyModel::named("smol")), Rng::with_seed(2));
    let mut quiet = scheduler(&checkpoint, 1, 256, 1, 6);
    for _ in 0..8 {
        let kv_pages = rng.usize(6..40);
        let mut busy = scheduler(&checkpoint, rng.usize(1..4), rng.usize(1..90), rng.usize(1..10), kv_pages);
        let mut clients = Vec::new();
        while clients.len() < 16 || !busy.is_idle() {
            if clients.len() < 16 && rng.u8(..3) == 0 {
                let sampling =
                    Sampling { temperature: rng.usize(..3) as f32, top_k: 40, top_p: 0.95, seed: rng.u64(..) };
                let max_tokens = (rng.u8(..6) > 0).then(|| rng.usize(1..60));
                let request = Request {
                    max_tokens,
                    stop: vec!["he".into()],
                    ..Request::new(random_tokens(&mut rng, 130), sampling)
                };
                let ((sender, events), gone) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
                busy.submit(request.clone(), Box::new(Client(sender, Arc::clone(&gone)))).unwrap();
                clients.push((request, events, gone));
            }
            if !clients.is_empty() && rng.u8(..) == 0 {
                clients[rng.usize(..clients.len())].2.store(true, Ordering::Relaxed);
            }
            busy.step();
            assert!(busy.pages_in_use() <= kv_pages.min(6 * busy.running()));
        }
        for (request, events, gone) in clients {
            let (found, expected) = (events.try_iter().collect::<Vec<_>>(), alone(&mut quiet, request));
            assert!(matches!(expected.last(), Some(Event::Finished(_))));
            assert!(found == expected || (gone.load(Ordering::Relaxed) && expected.starts_with(&found)));
        }
    }
}

#[test]
fn a_long_prompt_does_not_stall_a_stream_and_a_departed_client_stops_costing() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let mut scheduler = scheduler(&checkpoint, 1, 16, 4, 40);
    let ((sender, events), gone) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let endless = |prompt| Request { ignore_eos: true, ..Request::new(prompt, Sampling::GREEDY) };
    scheduler.submit(endless(vec![5]), Box::new(Client(sender.clone(), Arc::clone(&gone)))).unwrap();
    scheduler.submit(endless(vec![7; 150]), Box::new(Client(sender, Arc::clone(&gone)))).unwrap();
    (0..5).for_each(|_| scheduler.step());
    assert_eq!((events.try_iter().count(), scheduler.pages_in_use()), (5, 1 + 3));
    gone.store(true, Ordering::Relaxed);
    scheduler.step();
    assert!(scheduler.is_idle() && scheduler.pages_in_use() == 0 && events.try_recv().is_err());
}

#[test]
fn a_request_whose_activations_become_nan_fails_alone() {
    // The other request runs beside it, or after it on the same page.
    [2, 1].into_iter().for_each(fail_one_of_two_requests);
}

fn fail_one_of_two_requests(running: usize) {
    let mut model = TinyModel::named("llama3");
    model.tensor("model.embed_tokens.weight")[299 * 64..].fill(0.0);
    // With no epsilon, the norm of that all-zero embedding divides zero by zero.
    let (mut checkpoint, _folder) = open(&model);
    for node in &mut checkpoint.graph.nodes {
        if let hone_graph::Op::Norm(norm) = &mut node.op {
            norm.epsilon = 0.0;
        }
    }
    let model = Model::load(&checkpoint, &(Arc::new(Cpu::new(1).unwrap()) as _), LoadOptions::default()).unwrap();
    let limits = Limits { running, ..Limits::for_model(&model, 64) };
    let mut scheduler = Scheduler::new(model, checkpoint.codec, limits);
    let request = |prompt| Request { max_tokens: Some(3), ..Request::new(prompt, Sampling::GREEDY) };
    let expected = alone(&mut scheduler, request(vec![5, 6]));

    let (sender, events) = mpsc::channel();
    scheduler.submit(request(vec![299; 20]), Box::new(sender)).unwrap();
    assert_eq!(alone(&mut scheduler, request(vec![5, 6])), expected);
    assert!(matches!(events.recv().unwrap(), Event::Failed(problem) if problem.contains("NaN")));
}
