//! A scheduler on its own thread, which any number of threads can send requests to.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use hone_graph::{Device, Plan};
use hone_models::{Checkpoint, Codec};

use crate::{
    DraftModel, Error, Event, Limits, Listener, LoadOptions, MemoryPlan, Model, Request, Result, Scheduler, Speculation,
};

/// What an unfinished request holds beside its tokens and stop strings, its connection included.
const BYTES_PER_REQUEST: usize = 48_000;

type Submission = (Request, Box<dyn Listener>);

#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    pub load: LoadOptions,
    /// By default the model's, or as much of it as fits.
    pub context: Option<usize>,
    /// For the whole process. By default it follows from the machine and its cgroup.
    pub max_memory: Option<u64>,
    pub prompt_tokens_beside_streams: usize,
    pub shares_prefixes: bool,
    /// Whether to speculate from a request's own earlier tokens.
    pub lookup: bool,
    pub most_guesses: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            load: LoadOptions::default(),
            context: None,
            max_memory: None,
            prompt_tokens_beside_streams: Limits::PROMPT_TOKENS_BESIDE_STREAMS,
            shares_prefixes: true,
            lookup: true,
            most_guesses: Speculation::MOST_GUESSES,
        }
    }
}

impl EngineOptions {
    /// What would fit, or why nothing does. No weight is read.
    pub fn fit(
        &self,
        model: &Checkpoint,
        draft: Option<&Checkpoint>,
        device: &dyn Device,
    ) -> Result<(Limits, MemoryPlan)> {
        if let Some(asked) = self.context.filter(|&asked| asked > model.context) {
            return Err(Error::ContextBeyondModel { asked, trained: model.context });
        }
        draft.map(|draft| DraftModel::check(draft, model)).transpose()?;
        let graphs = || std::iter::once(model).chain(draft).map(|checkpoint| &checkpoint.graph);
        let plan = |graph: &hone_graph::Graph| Plan::new(graph.clone(), self.load.fusion, |f| device.takes_int8(f));
        let kv_bytes_per_token = graphs().map(|graph| graph.kv_bytes_per_token(self.load.kv_type)).sum();
        let step_tokens = Limits::STEP_TOKENS.max(self.prompt_tokens_beside_streams + Limits::RUNNING);
        let context = self.context.unwrap_or(model.context);
        let plans: Vec<_> = graphs().map(plan).collect();
        let memory = MemoryPlan::new(&plans, kv_bytes_per_token, step_tokens, context, self.max_memory)?;
        if let Some(asked) = self.context.filter(|&asked| asked > memory.kv_tokens()) {
            return Err(Error::ContextBeyondMemory { asked, fits: memory.kv_tokens(), limit: memory.limit });
        }
        let Self { prompt_tokens_beside_streams, shares_prefixes, .. } = *self;
        let limits = Limits::new(context, model.vocabulary(), memory.kv_pages);
        Ok((Limits { step_tokens, prompt_tokens_beside_streams, shares_prefixes, ..limits }, memory))
    }
}

/// The thread sleeps while there is no work, and ends once this is dropped and its requests are done.
pub struct Engine {
    submissions: mpsc::Sender<Submission>,
    codec: Arc<Codec>,
    limits: Limits,
    memory: MemoryPlan,
    queued_bytes: Arc<AtomicUsize>,
}

impl Engine {
    pub fn load(
        checkpoint: Checkpoint,
        draft: Option<Checkpoint>,
        device: &Arc<dyn Device>,
        options: EngineOptions,
    ) -> Result<Self> {
        let (limits, memory) = options.fit(&checkpoint, draft.as_ref(), &**device)?;
        if options.context.is_none() && limits.context < checkpoint.context {
            let (fits, trained) = (limits.context, checkpoint.context);
            tracing::warn!("memory holds a context of {fits} tokens, not the model's {trained}");
        }
        if draft.as_ref().is_some_and(|draft| 2 * draft.graph.weight_bytes() > checkpoint.graph.weight_bytes()) {
            tracing::warn!("the draft model is over half the size of the model, so it will hardly ever pay");
        }
        let model = Model::load(&checkpoint, device, options.load)?;
        let draft = match draft {
            Some(draft) => Some(DraftModel::new(Model::load(&draft, device, options.load)?, draft.context, &model)),
            None => None,
        };
        let speculation =
            Speculation { lookup: options.lookup, draft, most_guesses: options.most_guesses, backs_off: true };
        let scheduler = Scheduler::new(model, Arc::clone(&checkpoint.codec), limits, speculation);
        let (submissions, received) = mpsc::channel();
        let thread = std::thread::Builder::new().name("hone-engine".into()).spawn(move || work(scheduler, received));
        thread.map_err(|error| Error::Engine(format!("its thread could not start: {error}")))?;
        Ok(Self { submissions, codec: checkpoint.codec, limits, memory, queued_bytes: Arc::default() })
    }

    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn memory(&self) -> MemoryPlan {
        self.memory
    }

    /// Refuses the request at once, or queues it.
    pub fn submit(&self, request: Request, listener: impl Listener + 'static) -> Result<()> {
        self.limits.check(&request)?;
        let bytes =
            BYTES_PER_REQUEST + size_of_val(&request.prompt[..]) + request.stop.iter().map(String::len).sum::<usize>();
        let queued = Queued { listener, bytes, total: Arc::clone(&self.queued_bytes) };
        let before = queued.total.fetch_add(bytes, Ordering::Relaxed);
        if before > 0 && (before + bytes) as u64 > self.memory.queue() {
            return Err(Error::QueueFull);
        }
        self.submissions.send((request, Box::new(queued))).map_err(|_| Error::Engine("its thread has ended".into()))
    }
}

/// A listener that holds its request's place in the queue.
struct Queued<L> {
    listener: L,
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl<L: Listener> Listener for Queued<L> {
    fn send(&mut self, event: Event) {
        self.listener.send(event);
    }

    fn is_gone(&self) -> bool {
        self.listener.is_gone()
    }
}

impl<L> Drop for Queued<L> {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

fn work(mut scheduler: Scheduler, received: mpsc::Receiver<Submission>) {
    while let Ok((request, listener)) = received.recv() {
        scheduler.enqueue(request, listener);
        while !scheduler.is_idle() {
            received.try_iter().for_each(|(request, listener)| scheduler.enqueue(request, listener));
            if catch_unwind(AssertUnwindSafe(|| scheduler.step())).is_err() {
                scheduler.fail_running(&Error::Engine("a step panicked, which is a bug in hone".into()));
            }
        }
    }
}
