//! Replies from the engine, with the learner's present weights.

use std::sync::{Arc, mpsc};

use hone_engine::{Event, Finish, Limits, Listener, Request, Scheduler, Speculation};
use hone_graph::Sampling;
use hone_models::Codec;

use crate::{Error, Learner, Result};

#[derive(Default)]
pub(crate) struct Reply {
    /// With the token that ended it, if one did.
    pub tokens: Vec<u32>,
    pub text: String,
    pub has_stopped: bool,
}

/// No token is cut from the distribution, since the loss assumes that none is.
pub(crate) struct Sampler<'a> {
    pub codec: &'a Arc<Codec>,
    pub context: usize,
    pub is_new_text: bool,
    pub max_tokens: usize,
    pub temperature: f32,
    pub samples: usize,
    pub seed: u64,
}

/// The replies to each prompt in turn. The scheduler is new, so no cached prefix is from older weights.
pub(crate) fn sample<'a>(
    learner: &Learner,
    sampler: Sampler<'_>,
    prompts: impl Iterator<Item = &'a [u32]>,
) -> Result<Vec<Reply>> {
    let Sampler { codec, context, is_new_text, max_tokens, temperature, samples, seed } = sampler;
    let (model, mut seeds, mut channels) = (learner.for_engine()?, fastrand::Rng::with_seed(seed), Vec::new());
    let limits = Limits::for_model(&model, context);
    let mut scheduler = Scheduler::new(model, Arc::clone(codec), limits, Speculation::OFF);
    for prompt in prompts {
        let sampling = Sampling { temperature, seed: seeds.u64(..), ..Sampling::GREEDY };
        let max_tokens = Some(max_tokens.min(limits.context.saturating_sub(prompt.len() + 1)).max(1));
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..samples).map(|_| mpsc::channel()).unzip();
        let listeners = senders.into_iter().map(|sender| Box::new(sender) as Box<dyn Listener>).collect();
        let request = Request { max_tokens, is_new_text, ..Request::new(prompt.to_vec(), sampling) };
        scheduler.submit_many(request, listeners).map_err(hone_engine::Error::from)?;
        channels.extend(receivers);
    }
    while !scheduler.is_idle() {
        scheduler.step();
    }
    channels.into_iter().map(gather).collect()
}

fn gather(events: mpsc::Receiver<Event>) -> Result<Reply> {
    let mut reply = Reply::default();
    for event in events.try_iter() {
        match event {
            Event::Token { id, text } => {
                reply.tokens.push(id);
                reply.text += &text;
            }
            Event::Finished(finish, _) => reply.has_stopped = finish == Finish::Stop,
            Event::Failed(problem) if problem == hone_engine::Error::NotFinite.to_string() => {
                return Err(Error::NotFinite("the logits of a reply that was being sampled".into()));
            }
            Event::Failed(problem) => return Err(Error::Invalid(format!("sampling failed: {problem}"))),
            Event::PromptLogprobs(_) | Event::Logprobs(_) => {}
        }
    }
    Ok(reply)
}
