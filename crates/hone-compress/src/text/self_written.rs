//! Text that the model writes itself, from built-in prompts.

use std::sync::{Arc, mpsc};

use hone_engine::{Event, Limits, LoadOptions, Model, Request, Scheduler, Speculation, Window};
use hone_graph::{Format, PAGE_TOKENS, Sampling, Shape, WeightInfo};
use hone_io::WorkFolder;
use hone_models::{Checkpoint, Message, with_one_format};

use super::{Text, WINDOW_TOKENS};
use crate::encode::encode_if_changed;
use crate::{Resources, Result};

/// One prompt a line: `chat` for a user's message or `text` for a passage to continue, with `\n` for a line break.
const CALIBRATION_PROMPTS: &str = include_str!("calibration_prompts.txt");
const HELD_OUT_PROMPTS: &str = include_str!("held_out_prompts.txt");

/// Enough streams to reach the speed of large batches, within a modest cache.
const STREAMS: usize = 32;
const MAX_KV_BYTES: usize = 2 << 30;

pub(super) struct Writer<'a> {
    model: &'a Checkpoint,
    seed: u64,
    work: &'a WorkFolder,
    resources: Resources<'a>,
    scheduler: Option<Scheduler>,
}

/// One prompt's text so far.
struct Sample {
    window: Window,
    /// `None` once it has ended.
    events: Option<mpsc::Receiver<Event>>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(model: &'a Checkpoint, seed: u64, work: &'a WorkFolder, resources: Resources<'a>) -> Self {
        Self { model, seed, work, resources, scheduler: None }
    }

    pub(super) fn calibration(&mut self, tokens: usize) -> Result<Text> {
        let windows = self.saved_or_written("calibration", CALIBRATION_PROMPTS, tokens)?;
        Ok(Text { windows, origin: "text that the model wrote from built-in prompts".into() })
    }

    pub(super) fn held_out(&mut self, tokens: usize) -> Result<Text> {
        let windows = self.saved_or_written("held-out", HELD_OUT_PROMPTS, tokens)?;
        Ok(Text { windows, origin: "text that the model wrote from prompts kept for measuring".into() })
    }

    fn saved_or_written(&mut self, name: &str, prompts: &str, tokens: usize) -> Result<Vec<Window>> {
        if let Some(windows) = self.work.load(name).and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(windows);
        }
        let mut scheduler = self.scheduler.take().map_or_else(|| self.load(), Ok)?;
        self.resources.progress.begin(&format!("Writing {name} text"), tokens as u64);
        let windows = self.write(&mut scheduler, prompts, tokens)?;
        self.resources.progress.end();
        self.scheduler = Some(scheduler);
        self.work.save(name, &serde_json::to_vec(&windows).expect("plain data"))?;
        Ok(windows)
    }

    /// An 8-bit copy writes nearly the same text as the original, sooner and in less memory.
    fn load(&self) -> Result<Scheduler> {
        let Self { model, resources, .. } = *self;
        let mut graph = with_one_format(&model.graph, Format::Q8_0);
        let mapped = graph
            .weights
            .iter_mut()
            .zip(&model.graph.weights)
            .filter(|(_, own)| matches!(own.shape, Shape::Mapped { .. }));
        mapped.for_each(|(weight, own)| weight.format = own.format);
        let changed = |target: &WeightInfo| encode_if_changed(resources.host, &model.tensors, target);
        let copy = Model::load_changed(graph, &model.tensors, resources.device, LoadOptions::default(), changed)?;
        let limits = Limits::for_model(&copy, model.context.min(WINDOW_TOKENS));
        let modest = (MAX_KV_BYTES / copy.kv_bytes_per_token().max(1)).max(limits.context).div_ceil(PAGE_TOKENS);
        let limits = Limits {
            kv_pages: limits.kv_pages.min(modest),
            running: STREAMS.min(limits.running),
            shares_prefixes: false,
            ..limits
        };
        Ok(Scheduler::new(copy, Arc::clone(&model.codec), limits, Speculation::OFF))
    }

    /// Samples are numbered, seeded by their number and kept in order, so batching does not change the result.
    fn write(&self, scheduler: &mut Scheduler, prompts: &str, tokens: usize) -> Result<Vec<Window>> {
        let mut prompts = prompts.lines().cycle();
        let (mut samples, mut written) = (Vec::<Sample>::new(), 0);
        while written < tokens || !scheduler.is_idle() {
            let running = samples.iter().filter(|sample| sample.events.is_some()).count();
            // Starting no more than the budget is likely to need wastes little at the end.
            if running < STREAMS && written + running * WINDOW_TOKENS / 4 < tokens {
                let sample = self.start(scheduler, prompts.next().expect("the list is not empty"), samples.len())?;
                written += self.count(sample.window.tokens.len(), written, tokens);
                samples.push(sample);
                continue;
            }
            scheduler.step();
            for sample in &mut samples {
                while let Some(event) = sample.events.as_ref().and_then(|events| events.try_recv().ok()) {
                    match event {
                        Event::Token { id, .. } => {
                            sample.window.tokens.push(id);
                            written += self.count(1, written, tokens);
                        }
                        Event::Logprobs(_) | Event::PromptLogprobs(_) => {}
                        Event::Finished(..) => sample.events = None,
                        Event::Failed(problem) => return Err(hone_engine::Error::Engine(problem).into()),
                    }
                }
            }
        }
        let (mut windows, mut room) = (Vec::new(), tokens);
        for Sample { mut window, .. } in samples {
            window.tokens.truncate(room);
            room -= window.tokens.len();
            if window.tokens.len() > 1 {
                window.scored_from = window.scored_from.min(window.tokens.len() - 1);
                windows.push(window);
            }
        }
        Ok(windows)
    }

    fn count(&self, new: usize, written: usize, budget: usize) -> usize {
        self.resources.progress.advance(new.min(budget.saturating_sub(written)) as u64);
        new
    }

    fn start(&self, scheduler: &mut Scheduler, line: &str, number: usize) -> Result<Sample> {
        let (kind, text) = line.split_once(' ').expect("a line has a kind and a prompt");
        let (codec, text) = (&self.model.codec, text.replace("\\n", "\n"));
        let context = self.model.context.max(WINDOW_TOKENS);
        let mut prompt = match kind == "chat" && codec.can_chat() {
            true => codec.encode_chat(&[Message::new("user", text)], context)?,
            false => codec.encode_prompt(&text, context)?,
        };
        // Only a model with a tiny context is cut, and then any start will do.
        prompt.truncate(scheduler.limits().context / 2);
        let seed = self.seed.rotate_left(32).wrapping_add(number as u64);
        let request = Request::new(prompt.clone(), Sampling { temperature: 0.9, top_k: 200, seed, ..Sampling::GREEDY });
        let (sender, events) = mpsc::channel();
        scheduler.submit(request, Box::new(sender)).map_err(hone_engine::Error::from)?;
        Ok(Sample { window: Window { scored_from: prompt.len(), tokens: prompt }, events: Some(events) })
    }
}
