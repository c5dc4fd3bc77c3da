//! A scheduler on its own thread, which any number of threads can send requests to.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use hone_graph::Device;
use hone_models::{Checkpoint, Codec};

use crate::{Error, Limits, Listener, LoadOptions, Model, Request, Result, Scheduler};

type Submission = (Request, Box<dyn Listener>);

/// The thread sleeps while there is no work, and ends once this is dropped and its requests are done.
pub struct Engine {
    submissions: mpsc::Sender<Submission>,
    codec: Arc<Codec>,
    limits: Limits,
}

impl Engine {
    /// Loads a model with the limits that this machine allows.
    pub fn load(checkpoint: Checkpoint, device: &Arc<dyn Device>) -> Result<Self> {
        let model = Model::load(&checkpoint, device, LoadOptions::default())?;
        let limits = Limits::for_model(&model, checkpoint.context);
        if limits.context < checkpoint.context {
            tracing::warn!(
                "free memory holds a context of {} tokens, not the model's {}",
                limits.context,
                checkpoint.context
            );
        }
        Self::start(Scheduler::new(model, checkpoint.codec, limits))
    }

    pub fn start(scheduler: Scheduler) -> Result<Self> {
        let (submissions, received) = mpsc::channel();
        let engine = Self { submissions, codec: Arc::clone(scheduler.codec()), limits: scheduler.limits() };
        let thread = std::thread::Builder::new().name("hone-engine".into()).spawn(move || work(scheduler, received));
        thread.map_err(|error| Error::Engine(format!("its thread could not start: {error}")))?;
        Ok(engine)
    }

    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Refuses the request at once, or queues it.
    pub fn submit(&self, request: Request, listener: impl Listener + 'static) -> Result<()> {
        self.limits.check(&request)?;
        self.submissions.send((request, Box::new(listener))).map_err(|_| Error::Engine("its thread has ended".into()))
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
