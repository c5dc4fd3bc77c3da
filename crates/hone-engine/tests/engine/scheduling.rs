//! The scheduler: chunks, shared prefixes, preemption and speculation.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use fastrand::Rng;
use hone_engine::*;
use hone_graph::{KvType, PAGE_TOKENS, Sampling};
use hone_models::Checkpoint;
use hone_testkit::TinyModel;

use crate::watched::Watched;
use crate::{cpu, greedy, load_mixed, open, random_tokens, run_dry};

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
        Self::submit_many(scheduler, request, 1).remove(0)
    }

    fn submit_many(scheduler: &mut Scheduler, request: Request, replies: usize) -> Vec<Self> {
        let connect = |_| {
            let ((sender, events), gone) = (mpsc::channel(), Arc::default());
            (Box::new(Leaving(sender, Arc::clone(&gone))) as _, Self { events, gone })
        };
        let (listeners, clients) = (0..replies).map(connect).unzip();
        scheduler.submit_many(request, listeners).unwrap();
        clients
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

fn alone(scheduler: &mut Scheduler, request: Request) -> (Vec<Event>, Savings) {
    let client = Client::submit(scheduler, request);
    run_dry(scheduler);
    client.reply()
}

/// The unquantized model guesses for its quantized self, rightly only some of the time.
fn draft(checkpoint: &Checkpoint, context: usize) -> DraftModel {
    let load = || Model::load(checkpoint, &cpu(1), LoadOptions::default()).unwrap();
    DraftModel::new(load(), context, &load())
}

/// Prompts share their beginnings and repeat themselves, and some end exactly with a page.
fn random_request(rng: &mut Rng, stems: &[Vec<u32>], grammar: &Grammar, limits: Limits) -> (Request, usize) {
    let stem = &stems[rng.usize(..stems.len())];
    let mut prompt = [&stem[..rng.usize(..=stem.len())], &random_tokens(rng, 6).repeat(rng.usize(1..5))].concat();
    if rng.u8(..4) == 0 {
        prompt = stem[..PAGE_TOKENS * rng.usize(1..4)].to_vec();
    }
    let sampling =
        Sampling { temperature: rng.usize(..3) as f32 / 2.0, top_k: 40, top_p: 0.95, min_p: 0.0, seed: rng.u64(..) };
    let max_tokens = (rng.u8(..5) > 0).then(|| rng.usize(1..70));
    let plain =
        Request { max_tokens, stop: vec!["the".into()], ignore_eos: rng.bool(), ..Request::new(prompt, sampling) };
    let replies = if rng.u8(..4) == 0 { rng.usize(2..5) } else { 1 };
    let request = match rng.u8(..10) {
        0 => Request { penalties: Penalties { repetition: 1.1, presence: 0.2, frequency: -0.1 }, ..plain.clone() },
        1 => Request { logprobs: Some(2), prompt_logprobs: Some(1), ..plain.clone() },
        2 | 3 => Request { grammar: Some(grammar.clone()), ignore_eos: false, ..plain.clone() },
        4 | 5 => Request {
            beams: Some(Beams { width: 4, length_penalty: 1.0 }),
            max_tokens: Some(rng.usize(1..40)),
            ..plain.clone()
        },
        _ => plain.clone(),
    };
    (if limits.check(&request, replies).is_ok() { request } else { plain }, replies)
}

#[test]
fn logits_and_replies_are_those_of_a_request_alone_under_any_load_and_no_page_leaks() {
    run_under_load("smol", 24);
}

#[test]
fn the_same_holds_for_recurrent_layers() {
    ["qwen3_5", "lfm2"].into_iter().for_each(|name| run_under_load(name, 16));
}

#[test]
fn the_same_holds_for_shared_keys_changing_frequencies_and_an_encoder() {
    ["gemma4", "phi3", "flan"].into_iter().for_each(|name| run_under_load(name, 10));
}

fn run_under_load(name: &str, cases: usize) {
    let (mut model, mut rng) = (TinyModel::named(name), Rng::with_seed(2));
    model.config["original_max_position_embeddings"] = 96.into();
    let (checkpoint, _folder) = open(&model);
    let grammar = Grammars::new(Arc::clone(&checkpoint.codec), 300)
        .compile(&Constraint::Regex("([a-e]{1,3} ){9}[0-9]+".into()))
        .unwrap();
    let (mut preemptions, mut all_savings, has_source) = (0, Vec::new(), checkpoint.graph.has_source());
    for case in 0..cases {
        let (kv_type, kv_pages) = (KvType::ALL[case % 3], CONTEXT_PAGES + [0, 3, 8, 40][rng.usize(..4)]);
        let (quiet_device, busy_device) = (Watched::new(1), Watched::new(rng.usize(1..4)));
        let start = |device: &Arc<Watched>, limits, speculation| {
            let model = load_mixed(&checkpoint, Arc::clone(device) as _, kv_type);
            Scheduler::new(model, Arc::clone(&checkpoint.codec), limits, speculation)
        };
        let states = [2, 9, 30, 200][rng.usize(..4)];
        let limits = Limits {
            step_tokens: rng.usize(1..130),
            prompt_tokens_beside_streams: rng.usize(1..70),
            running: rng.usize(1..10),
            shares_prefixes: case % 8 > 0,
            ..limits(kv_pages)
        };
        let limits = if checkpoint.graph.state_bytes() > 0 { limits.with_states(states) } else { limits };
        let draft = (rng.bool() && !has_source).then(|| draft(&checkpoint, rng.usize(100..300)));
        let speculation =
            Speculation { lookup: rng.bool(), draft, most_guesses: rng.usize(1..40), backs_off: case % 5 == 0 };
        let mut quiet = start(&quiet_device, Limits { shares_prefixes: false, ..self::limits(99) }, Speculation::OFF);
        let mut busy = start(&busy_device, limits, speculation);

        let stems = [(); 2].map(|()| (0..130).map(|_| rng.u32(..300)).collect::<Vec<_>>());
        let mut requests = Vec::new();
        while requests.len() < 12 || !busy.is_idle() {
            while requests.len() < 12 && rng.u8(..3) == 0 {
                let (request, replies) = random_request(&mut rng, &stems, &grammar, busy.limits());
                requests.push((Client::submit_many(&mut busy, request.clone(), replies), request));
            }
            if !requests.is_empty() && rng.u8(..) == 0 {
                requests[rng.usize(..requests.len())].0[0].leave();
            }
            busy.step();
            assert!(busy.pages_in_use() <= kv_pages && busy.peak_states() <= states, "{name} {case}");
        }
        assert_eq!(busy.pages_in_use(), 0);
        for (clients, request) in requests {
            for (index, client) in clients.iter().enumerate() {
                // Each sample is the reply to the next seed, and each beam the next best.
                let skipped = if request.beams.is_some() { index } else { 0 };
                let sampling = Sampling { seed: request.sampling.seed.wrapping_add(index as u64), ..request.sampling };
                let twins = Client::submit_many(&mut quiet, Request { sampling, ..request.clone() }, skipped + 1);
                run_dry(&mut quiet);
                let ((found, savings), (expected, _)) = (client.reply(), twins[skipped].reply());
                let logits = std::mem::take(&mut *quiet_device.seen.lock().unwrap());
                assert!(matches!(expected.last(), Some(Event::Finished(..))), "{expected:?}");
                assert!(request.beams.is_some() || logits.len() == crate::spoken(&expected).0.len());
                if client.gone.load(Ordering::Relaxed) {
                    assert!(expected.starts_with(&found), "{name} {case}");
                } else {
                    assert!(
                        found == expected && logits.is_subset(&busy_device.seen.lock().unwrap()),
                        "{name} {case}: {request:?}"
                    );
                }
                all_savings.push(savings);
            }
        }
        preemptions += busy.preemptions();
    }
    let replies_that = |happened: fn(&Savings) -> bool| all_savings.iter().filter(|savings| happened(savings)).count();
    let (cached, guessed) =
        (replies_that(|s| s.cached_tokens > 0), replies_that(|s| (1..s.guessed_tokens).contains(&s.accepted_tokens)));
    assert!(
        preemptions > 1 && (cached > cases || has_source) && guessed > cases / 2,
        "{name}: {preemptions}, {cached}, {guessed}"
    );
}

#[test]
fn a_recurrent_model_resumes_from_the_end_of_a_prompt_and_from_where_two_parted() {
    let (checkpoint, _folder) = open(&TinyModel::named("qwen3_5"));
    let mut scheduler = scheduler(&checkpoint, Limits::new(640, 300, 99), Speculation::OFF);
    let mut cached = |parts: &[(u32, usize)]| {
        let prompt = parts.iter().flat_map(|&(id, len)| vec![id; len]).collect();
        alone(&mut scheduler, greedy(prompt, 1)).1.cached_tokens
    };
    assert_eq!([cached(&[(7, 110)]), cached(&[(7, 110), (8, 9)])], [0, 96]);
    assert_eq!([cached(&[(7, 40), (5, 70)]), cached(&[(7, 40), (6, 70)])], [0, 32]);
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
