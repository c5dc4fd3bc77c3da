//! What a scheduler takes on at once, and the memory arithmetic behind it.

use hone_graph::{PAGE_TOKENS, Plan};
use hone_io::{bytes_text, machine};
use hone_models::Codec;

use crate::{Error, Model, Request, RequestError, Result};

/// Requests that are being read or are waiting get a quarter of the memory beside the model, within these bounds.
const BYTES_FOR_REQUESTS: (u64, u64) = (12_000_000, 96_000_000);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one sequence.
    pub context: usize,
    pub vocabulary: usize,
    /// The most tokens in one step.
    pub step_tokens: usize,
    /// The most prompt tokens in a step that decoding requests are waiting for.
    pub prompt_tokens_beside_streams: usize,
    /// The most requests that run together.
    pub running: usize,
    pub kv_pages: usize,
    /// Whether pages are kept, and shared, for requests that start with the same tokens.
    pub shares_prefixes: bool,
}

impl Limits {
    pub const STEP_TOKENS: usize = 256;
    pub const PROMPT_TOKENS_BESIDE_STREAMS: usize = 64;
    pub const RUNNING: usize = 64;

    pub fn new(context: usize, vocabulary: usize, kv_pages: usize) -> Self {
        Self {
            context: context.min(kv_pages.saturating_mul(PAGE_TOKENS)),
            vocabulary,
            step_tokens: Self::STEP_TOKENS,
            prompt_tokens_beside_streams: Self::PROMPT_TOKENS_BESIDE_STREAMS,
            running: Self::RUNNING,
            kv_pages,
            shares_prefixes: true,
        }
    }

    /// Lets the cache have half of the memory that is still free, and shortens the context if that is too little.
    pub fn for_model(model: &Model, context: usize) -> Self {
        let budget = machine::available_memory().map_or(usize::MAX, |bytes| (bytes / 2) as usize);
        let kv_pages = (budget / (model.kv_bytes_per_token() * PAGE_TOKENS)).clamp(1, u32::MAX as usize);
        Self::new(context, model.vocabulary(), kv_pages)
    }

    /// The most rows of logits in a step.
    pub(crate) fn most_outputs(&self) -> usize {
        self.running.max(Self::RUNNING).min(self.step_tokens)
    }

    pub fn check(&self, request: &Request) -> Result<(), RequestError> {
        let Self { context, vocabulary, .. } = *self;
        let prompt = request.prompt.len();
        request.check_settings()?;
        if let Some(&id) = request.prompt.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(RequestError::UnknownToken { id, vocabulary });
        }
        match request.max_tokens {
            _ if prompt == 0 => Err(RequestError::EmptyPrompt),
            _ if prompt >= context => Err(RequestError::PromptTooLong { prompt, context }),
            Some(reply) if reply > context - prompt => Err(RequestError::ReplyTooLong { prompt, reply, context }),
            _ => Ok(()),
        }
    }
}

/// How the process's memory is divided, in bytes. It is worked out before a weight is read.
#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub limit: u64,
    pub weights: u64,
    /// The tokenizer, the buffers of a full step, and `requests`.
    pub working: u64,
    requests: u64,
    pub kv_page_bytes: u64,
    pub kv_pages: usize,
}

impl MemoryPlan {
    /// `plans` are the model's and its draft model's, which between them take `kv_bytes_per_token`.
    pub(crate) fn new(
        plans: &[Plan],
        kv_bytes_per_token: usize,
        step_tokens: usize,
        context: usize,
        asked: Option<u64>,
    ) -> Result<Self> {
        // Huge pages round each mapping up.
        let resident = |bytes: u64| bytes + bytes / 32;
        let step_bytes = |plan: &Plan| {
            let logits = Limits::RUNNING * plan.graph.value(plan.graph.outputs[0]).row_bytes();
            // The device may keep a product's input in a second form.
            (plan.scratch_bytes(step_tokens, Limits::RUNNING) * 3 / 2 + logits) as u64
        };
        let memory = machine::Memory::now();
        let weights = plans.iter().map(|plan| plan.graph.weight_bytes()).sum();
        let buffers = memory.resident + plans.iter().map(step_bytes).sum::<u64>();
        let (fixed, kv_page_bytes) = (resident(weights) + buffers, (kv_bytes_per_token * PAGE_TOKENS) as u64);

        // A cgroup's memory is this process's to use, but the machine's is shared with other programs.
        let [machine, cgroup] = [memory.machine, memory.cgroup].map(|free| free.map(|free| free + memory.resident));
        let most = machine.into_iter().chain(cgroup.map(|limit| limit - limit / 20)).min().unwrap_or(u64::MAX);
        let limit = asked.or(machine.map(|free| fixed.midpoint(free))).unwrap_or(most).min(most);
        if asked.is_some_and(|asked| asked > most) {
            tracing::warn!("only {} of memory is available, so that is the limit", bytes_text(most));
        }
        let requests = (limit.saturating_sub(fixed) / 4).clamp(BYTES_FOR_REQUESTS.0, BYTES_FOR_REQUESTS.1);
        // The longest prompt, and so the memory to tokenize it, grows with the cache until that holds the context.
        let working =
            |pages: u64| buffers + requests + Codec::encoding_bytes(context.min(pages as usize * PAGE_TOKENS)) as u64;
        let total = |pages: u64| {
            resident(weights) + working(pages) + pages.saturating_mul(resident(kv_page_bytes)).min(1 << 62)
        };
        let kv_pages =
            (0..32).rev().fold(0, |pages, bit| if total(pages | 1 << bit) <= limit { pages | 1 << bit } else { pages });
        let needed = total(1);
        match asked {
            _ if kv_pages > 0 => Ok(Self {
                limit,
                weights,
                working: working(kv_pages),
                requests,
                kv_page_bytes,
                kv_pages: kv_pages as usize,
            }),
            Some(limit) if limit < needed => Err(Error::MemoryLimit { needed, limit }),
            _ => {
                let remedy = "use a smaller or a quantized model";
                Err(hone_io::Error::Memory { what: "the model", needed, free: most, remedy }.into())
            }
        }
    }

    /// For requests that are unfinished.
    pub(crate) fn queue(&self) -> u64 {
        self.requests / 2
    }

    /// For the text of requests that are being read, which takes up to three times this as it grows and is parsed.
    pub fn request_bodies(&self) -> u64 {
        self.requests / 6
    }

    pub fn kv_tokens(&self) -> usize {
        self.kv_pages.saturating_mul(PAGE_TOKENS)
    }

    pub fn kv_bytes(&self) -> u64 {
        self.kv_page_bytes * self.kv_pages as u64
    }
}
