//! Log-probabilities: the fields that ask for them, and the three shapes that they are given in.

use hone_graph::Logprobs;
use hone_models::Tokenizer;
use serde_json::{Map, Value, json};

use super::Route;
use crate::error::ApiError;
use crate::fields::Fields;

const COUNT: &str = "a whole number";

/// The numbers are of each token's likeliest rivals.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wanted {
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    /// Whether the reply starts with the prompt.
    pub echo: bool,
}

impl Fields {
    pub(crate) fn wanted(&mut self, route: Route) -> Result<Wanted, ApiError> {
        let top = self.take::<usize>("top_logprobs", COUNT)?.unwrap_or(0);
        let logprobs = match (route, self.take::<Value>("logprobs", "")?) {
            (_, None | Some(Value::Bool(false))) => None,
            (Route::Chat, Some(Value::Bool(true))) => Some(top),
            (Route::Chat, _) => return Err(ApiError::invalid("logprobs", "logprobs must be true or false")),
            (Route::Completions, Some(count)) => {
                Some(count.as_u64().ok_or_else(|| ApiError::invalid("logprobs", format!("logprobs must be {COUNT}")))?
                    as usize)
            }
        };
        if top > 0 && (logprobs.is_none() || route != Route::Chat) {
            return Err(ApiError::invalid("top_logprobs", "top_logprobs is for a chat with logprobs set to true"));
        }
        let echo = self.take("echo", "true or false")?.unwrap_or(false);
        if echo && route == Route::Chat {
            return Err(ApiError::invalid("echo", "echo is for completions; a chat has prompt_logprobs"));
        }
        Ok(Wanted { logprobs, prompt_logprobs: self.take("prompt_logprobs", COUNT)?, echo })
    }
}

impl Wanted {
    /// What the engine must gather. It takes a request for no tokens only if that has the prompt scored.
    pub(crate) fn of_prompt(&self, max_tokens: Option<usize>) -> Option<usize> {
        let echoed = self.logprobs.or((max_tokens == Some(0)).then_some(0)).filter(|_| self.echo);
        self.prompt_logprobs.max(echoed)
    }
}

/// A token with its place in the text, in characters. A prompt's first has no log-probability.
pub(crate) struct Scored {
    pub token: u32,
    pub offset: usize,
    pub logprobs: Option<Logprobs>,
}

pub(crate) fn for_chat(tokens: &[Scored], tokenizer: &Tokenizer) -> Value {
    let entry = |(token, logprob)| json!({"token": tokenizer.token_label(token), "logprob": logprob, "bytes": tokenizer.token_bytes(token)});
    let content = tokens.iter().filter_map(|scored| scored.logprobs.as_ref()).map(|found| {
        let mut own: Value = entry((found.token, found.logprob));
        own["top_logprobs"] = found.top.iter().copied().map(entry).collect();
        own
    });
    json!({"content": content.collect::<Value>()})
}

/// The `top` likeliest, and the token itself.
fn rivals(found: &Logprobs, top: usize) -> impl Iterator<Item = (u32, f32, usize)> {
    let likeliest = (1..).zip(&found.top).take(top).map(|(rank, &(token, logprob))| (token, logprob, rank));
    let is_among = likeliest.clone().any(|(token, ..)| token == found.token);
    likeliest.chain((!is_among).then_some((found.token, found.logprob, found.rank)))
}

pub(crate) fn for_completion(tokens: &[Scored], top: usize, tokenizer: &Tokenizer) -> Value {
    let by_text = |found: &Logprobs| {
        let mut rivals_by_text = Map::new();
        // Of two tokens with one text, the likelier counts.
        rivals(found, top).for_each(|(token, logprob, _)| {
            _ = rivals_by_text.entry(tokenizer.token_label(token)).or_insert(logprob.into())
        });
        rivals_by_text
    };
    json!({
        "tokens": tokens.iter().map(|scored| tokenizer.token_label(scored.token)).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|scored| scored.logprobs.as_ref().map(|found| found.logprob)).collect::<Value>(),
        "top_logprobs": tokens.iter().map(|scored| scored.logprobs.as_ref().map(by_text)).collect::<Value>(),
        "text_offset": tokens.iter().map(|scored| scored.offset).collect::<Value>(),
    })
}

/// vLLM's `prompt_logprobs`.
pub(crate) fn for_prompt(all: &[Logprobs], top: usize, tokenizer: &Tokenizer) -> Value {
    let entry = |(token, logprob, rank): (u32, f32, usize)| {
        (token.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": tokenizer.token_label(token)}))
    };
    std::iter::once(Value::Null).chain(all.iter().map(|found| rivals(found, top).map(entry).collect())).collect()
}
