//! The scheduler: chunks, shared prefixes, preemption and speculation.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use fastrand::Rng;
use hone_engine::*;
use hone_graph::{KvType, PAGE_TOKENS, Sampling};
use hone_models::Checkpoint;
use hone_testkit::TinyModel;

use crate::watched::Watched;
use crate::{cpu, load_mixed, open, random_tokens};

const CONTEXT_PAGES: usize = 7;

struct Leaving(mpsc::Sender<Event>, Arc<AtomicBool>);

impl Listener for Leaving {
    fn send(&mut self, event: Event) {
        self.0.send(event).unwrap();
    }

    fn is_gone(&self) -> bool {
        self.1.load(Ordering::Relaxed)
    }
}

struct Client {
    events: mpsc::Receiver<Event>,
    gone: Arc<AtomicBool>,
}

impl Client {
    fn submit(scheduler: &mut Scheduler, request: Request) -> Self {
        let ((sender, events), gone) = (mpsc::channel(), Arc::default());
        scheduler.submit(request, Box::new(Leaving(sender, Arc::clone(&gone)))).unwrap();
        Self { events, gone }
    }

    fn leave(&self) {
        self.gone.store(true, Ordering::Relaxed);
    }

    /// The events so far, with the savings taken out of them.
    fn reply(&self) -> (Vec<Event>, Savings) {
        let mut events: Vec<_> = self.events.try_iter().collect();
        match events.last_mut() {
            Some(Event::Finished(_, savings)) => {
                let savings = std::mem::take(savings);
                (events, savings)
            }
            _ => (events, Savings::default()),
        }
    }
}

fn limits(kv_pages: usize) -> Limits {
    Limits::new(CONTEXT_PAGES * PAGE_TOKENS, 300, kv_pages)
}

fn scheduler(checkpoint: &Checkpoint, limits: Limits, speculation: Speculation) -> Scheduler {
    Scheduler::new(load_mixed(checkpoint, cpu(1), KvType::F16), Arc::clone(&checkpoint.codec), limits, speculation)
}

fn run_dry(scheduler: &mut Scheduler) -> usize {
    std::iter::from_fn(|| (!scheduler.is_idle()).then(|| scheduler.step())).count()
}

fn alone(scheduler: &mut Scheduler, request: Request) -> (Vec<Event>, Savings) {
    let client = Client::submit(scheduler, request);
    run_dry(scheduler);
    client.reply()
}

fn greedy(prompt: Vec<u32>, reply: usize) -> Request {
    Request { ignore_eos: true, max_tokens: Some(reply), ..Request::new(prompt, Sampling::GREEDY) }
}

/// The unquantized model guesses for its quantized self, rightly only some of the time.
fn draft(checkpoint: &Checkpoint, context: usize) -> DraftModel {
    let load = || Model::load(checkpoint, &cpu(1), LoadOptions::default()).unwrap();
    DraftModel::new(load(), context, &load())
}

/// Prompts share their beginnings and repeat themselves, and some end exactly with a page.
fn random_request(rng: &mut Rng, stems: &[Vec<u32>]) -> Request {
    let stem = &stems[rng.usize(..stems.len())];
    let mut prompt = [&stem[..rng.usize(..=stem.len())], &random_tokens(rng, 6).repeat(rng.usize(1..5))].concat();
    if rng.u8(..4) == 0 {
        prompt = stem[..PAGE_TOKENS * rng.usize(1..4)].to_vec();
    }
    let sampling = Sampling { temperature: rng.usize(..3) as f32 / 2.0, top_k: 40, top_p: 0.95, seed: rng.u64(..) };
    let max_tokens = (rng.u8(..5) > 0).then(|| rng.usize(1..70));
    Request { max_tokens, stop: vec!["the".into()], ignore_eos: rng.bool(), ..Request::new(prompt, sampling) }
}

#[test]
fn logits_and_replies_are_those_of_a_request_alone_under_any_load_and_no_page_leaks() {
    let ((checkpoint, _folder), mut rng) = (open(&TinyModel::named("smol")), Rng::with_seed(2));
    let (mut preemptions, mut all_savings) = (0, Vec::new());
    for case in 0..24 {
        let (kv_type, kv_pages) = (KvType::ALL[case % 3], CONTEXT_PAGES + [0, 3, 8, 40][rng.usize(..4)]);
        let (quiet_device, busy_device) = (Watched::new(1), Watched::new(rng.usize(1..4)));
        let start = |device: &Arc<Watched>, limits, speculation| {
            let model = load_mixed(&checkpoint, Arc::clone(device) as _, kv_type);
            Scheduler::new(model, Arc::clone(&checkpoint.codec), limits, speculation)
        };
        let limits = Limits {
            step_tokens: rng.usize(1..130),
            prompt_tokens_beside_streams: rng.usize(1..70),
            running: rng.usize(1..10),
            shares_prefixes: case % 8 > 0,
            ..limits(kv_pages)
        };
        let draft = rng.bool().then(|| draft(&checkpoint, rng.usize(100..300)));
        let speculation =
            Speculation { lookup: rng.bool(), draft, most_guesses: rng.usize(1..40), backs_off: case % 5 == 0 };
        let mut quiet = start(&quiet_device, Limits { shares_prefixes: false, ..self::limits(99) }, Speculation::OFF);
        let mut busy = start(&busy_device, limits, speculation);

        let stems = [(); 2].map(|()| (0..130).map(|_| rng.u32(..300)).collect::<Vec<_>>());
        let mut clients = Vec::new();
        while clients.len() < 12 || !busy.is_idle() {
            while clients.len() < 12 && rng.u8(..3) == 0 {
                let request = random_request(&mut rng, &stems);
                clients.push((Client::submit(&mut busy, request.clone()), request));
            }
            if !clients.is_empty() && rng.u8(..) == 0 {
                clients[rng.usize(..clients.len())].0.leave();
            }
            busy.step();
            assert!(busy.pages_in_use() <= kv_pages.min(CONTEXT_PAGES * busy.running()));
        }
        for (client, request) in clients {
            let ((found, savings), (expected, _)) = (client.reply(), alone(&mut quiet, request));
            let logits = std::mem::take(&mut *quiet_device.seen.lock().unwrap());
            assert!(matches!(expected.last(), Some(Event::Finished(..))) && logits.len() == expected.len() - 1);
            if client.gone.load(Ordering::Relaxed) {
                assert!(expected.starts_with(&found), "case {case}");
            } else {
                assert!(found == expected && logits.is_subset(&busy_device.seen.lock().unwrap()), "case {case}");
            }
            all_savings.push(savings);
        }
        preemptions += busy.preemptions();
    }
    let requests_that = |happened: fn(&Savings) -> bool| all_savings.iter().filter(|savings| happened(savings)).count();
    assert!(preemptions > 5 && requests_that(|savings| savings.cached_tokens > 0) > 50, "{preemptions} preemptions");
    assert!(requests_that(|savings| (1..savings.guessed_tokens).contains(&savings.accepted_tokens)) > 50);
}

#[test]
fn requests_that_arrive_together_read_and_hold_their_prefix_once() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let mut scheduler = scheduler(&checkpoint, Limits { step_tokens: 70, ..limits(40) }, Speculation::OFF);
    let request = |last| greedy((0..5 * PAGE_TOKENS as u32).chain([last]).collect(), 20);
    let clients = [1, 2, 3, 4].map(|last| Client::submit(&mut scheduler, request(last)));
    (0..5).for_each(|_| scheduler.step());
    assert_eq!((scheduler.running(), scheduler.pages_in_use()), (4, 5 + 4));
    run_dry(&mut scheduler);
    assert_eq!(clients.iter().map(|client| client.reply().1.cached_tokens).sum::<usize>(), 3 * 5 * PAGE_TOKENS);
    assert_eq!(alone(&mut scheduler, request(5)).1.cached_tokens, 5 * PAGE_TOKENS);
}

#[test]
fn a_reply_is_cached_too_and_the_least_recently_used_prefix_goes_from_its_end() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let mut scheduler = scheduler(&checkpoint, limits(8), Speculation::OFF);
    let mut conversation = vec![1; 40];
    let reply = alone(&mut scheduler, greedy(conversation.clone(), 60)).0;
    conversation
        .extend(reply.iter().filter_map(|event| if let Event::Token { id, .. } = event { Some(id) } else { None }));
    let mut cached_pages =
        |prompt: &[u32]| alone(&mut scheduler, greedy(prompt.to_vec(), 1)).1.cached_tokens / PAGE_TOKENS;
    let prompts = [&[2; 100][..], &conversation, &[3; 70], &conversation, &[2; 100]];
    assert_eq!(prompts.map(&mut cached_pages), [0, 3, 0, 3, 2]);
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt_and_a_departed_client_stops_costing() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let limits = Limits { prompt_tokens_beside_streams: 16, ..limits(40) };
    let mut scheduler = scheduler(&checkpoint, limits, Speculation::OFF);
    let clients = [vec![5], vec![7; 150], vec![8; 10]].map(|prompt| Client::submit(&mut scheduler, greedy(prompt, 50)));
    (0..6).for_each(|_| scheduler.step());
    assert_eq!(clients.each_ref().map(|client| client.reply().0.len()), [6, 0, 5]);
    assert_eq!(scheduler.pages_in_use(), 1 + 3 + 1);
    clients.iter().for_each(Client::leave);
    scheduler.step();
    assert!(scheduler.is_idle() && scheduler.pages_in_use() == 0 && clients[0].reply().0.is_empty());
}

#[test]
fn right_guesses_save_steps_and_a_useless_draft_model_is_dropped() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let twin = || load_mixed(&checkpoint, cpu(1), KvType::F16);
    let draft = Some(DraftModel::new(twin(), 999, &twin()));
    let mut eager =
        scheduler(&checkpoint, limits(9), Speculation { lookup: false, draft, most_guesses: 4, backs_off: false });
    // The second request finds the draft model's pages filled as well.
    for cached_tokens in [0, 64] {
        let sampling = Sampling { temperature: 1.0, seed: cached_tokens as u64, ..Sampling::GREEDY };
        let client = Client::submit(&mut eager, Request { sampling, ..greedy((0..70).collect(), 101) });
        assert_eq!(run_dry(&mut eager), 1 + 100 / 5);
        assert_eq!(client.reply().1, Savings { cached_tokens, guessed_tokens: 80, accepted_tokens: 80 });
    }

    let (stranger, _folder) = open(&TinyModel::named("llama3"));
    let speculation = Speculation { draft: Some(self::draft(&stranger, 999)), ..Speculation::OFF };
    let (_, savings) = alone(&mut scheduler(&checkpoint, limits(9), speculation), greedy(vec![1], 200));
    assert!(savings.guessed_tokens < 20, "{savings:?}");
}

#[test]
fn a_request_whose_activations_become_nan_fails_alone() {
    // The other request runs beside it, or after it on the pages that it left.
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
    let start = || {
        let model = Model::load(&checkpoint, &cpu(1), LoadOptions::default()).unwrap();
        Scheduler::new(model, Arc::clone(&checkpoint.codec), Limits { running, ..limits(9) }, Speculation::OFF)
    };
    let prompt = |end: &[u32]| [&(0..32).collect::<Vec<_>>(), end].concat();
    let (expected, mut scheduler) = (alone(&mut start(), greedy(prompt(&[5, 6]), 3)).0, start());

    let failing = Client::submit(&mut scheduler, greedy(prompt(&[299; 20]), 3));
    let (found, savings) = alone(&mut scheduler, greedy(prompt(&[5, 6]), 3));
    assert_eq!((found, savings.cached_tokens), (expected, 32));
    assert!(matches!(&failing.reply().0[..], [Event::Failed(problem)] if problem.contains("NaN")));
}

#[test]
fn a_full_queue_refuses_until_requests_end() {
    /// Holds the engine's thread at its first event, until the gate's other end is dropped.
    struct Gated(mpsc::Receiver<()>);
    impl Listener for Gated {
        fn send(&mut self, _: Event) {
            self.0.recv().ok();
        }
    }
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let engine = Engine::load(checkpoint, None, &cpu(1), EngineOptions::default()).unwrap();
    let ((gate, gated), (sender, events)) = (mpsc::channel(), mpsc::channel());
    engine.submit(greedy(vec![1], 1), Gated(gated)).unwrap();
    let submit = || engine.submit(greedy(vec![1], 1), sender.clone());
    let accepted = (0..2000).take_while(|_| submit().is_ok()).count();
    assert!((100..1000).contains(&accepted), "{accepted}");
    assert!(matches!(submit(), Err(Error::QueueFull)));
    drop(gate);
    events.iter().filter(|event| matches!(event, Event::Finished(..))).take(accepted).for_each(drop);
    submit().unwrap();
}
