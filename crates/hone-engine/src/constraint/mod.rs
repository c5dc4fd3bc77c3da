//! Constrained decoding, by `llguidance`: at each step, only tokens that can still lead to a match are allowed.

mod reply;
mod schema;

use std::sync::{Arc, OnceLock};

use hone_models::{Codec, ReplyLayout};
use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

pub use self::reply::CallRule;
use crate::{Error, RequestError, Result};

/// What a whole reply must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    JsonSchema(serde_json::Value),
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    Lark(String),
}

/// Compiles constraints for one model.
pub struct Grammars {
    codec: Arc<Codec>,
    vocabulary: usize,
    /// Indexing the vocabulary takes a moment and some memory, so it waits for the first constraint.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// A compiled constraint, and how far a reply has got in it.
pub struct Grammar {
    matcher: Matcher,
    vocabulary: usize,
}

/// `llguidance` follows its reason with its own state.
fn reason(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    format!("{:.600}", text.split("<state>").next().unwrap_or_default().trim())
}

impl Grammars {
    pub fn new(codec: Arc<Codec>, vocabulary: usize) -> Self {
        Self { codec, vocabulary, factory: OnceLock::new() }
    }

    fn index_vocabulary(&self) -> Result<ParserFactory, String> {
        let (Codec { tokenizer, stop_tokens, .. }, beyond) = (&*self.codec, self.vocabulary as u32);
        let word = |id: u32| match tokenizer.token_bytes(id) {
            bytes if bytes.is_empty() || stop_tokens.contains(&id) => {
                let name = tokenizer.token_text(id).unwrap_or_else(|| format!("<[{id}]>"));
                [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat()
            }
            // That byte is in no text, and would be taken for the marker.
            bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            bytes => bytes,
        };
        // A model without a stop token gets one that it cannot choose.
        let stops = if stop_tokens.is_empty() { &[beyond][..] } else { stop_tokens };
        let words: Vec<_> = (0..beyond + u32::from(stop_tokens.is_empty())).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, stops[0]), &words).with_eos_tokens(stops);
        let mut factory =
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv)).map_err(reason)?;
        factory.quiet();
        Ok(factory)
    }

    /// Refuses a constraint that is malformed, too large, or not enforceable in full.
    pub fn compile(&self, constraint: &Constraint) -> Result<Grammar, RequestError> {
        self.start(constraint.grammar()).map_err(|problem| constraint.refusal(problem))
    }

    /// For a reply that may think first, and may call tools in place of giving `answer`. `None` if anything goes.
    pub fn compile_reply(
        &self,
        layout: &ReplyLayout,
        answer: Option<&Constraint>,
        rule: CallRule,
    ) -> Result<Option<Grammar>, RequestError> {
        let alone = answer.map(|answer| self.compile(answer)).transpose()?;
        let binds_calls = layout.calls.as_ref().is_some_and(|(_, tools)| answer.is_some() || rule.binds(tools));
        if !binds_calls && (answer.is_none() || layout.thinking.is_none()) {
            return Ok(alone);
        }
        let attempt = |loosens| self.start(reply::grammar(&self.codec.tokenizer, layout, answer, rule, loosens));
        // Only a strict tool is promised all of its schema.
        let compiled = attempt(false).or_else(|_| attempt(true));
        compiled.map(Some).map_err(|problem| {
            RequestError::Constraint(format!("the tools cannot be enforced: {}", schema::explain(problem)))
        })
    }

    fn start(&self, grammar: Result<TopLevelGrammar, String>) -> Result<Grammar, String> {
        grammar.and_then(|grammar| {
            let factory = self.factory.get_or_init(|| self.index_vocabulary()).as_ref().map_err(String::clone)?;
            let parser = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| factory.create_parser(grammar)));
            let parser = parser.map_err(|_| "its compiler failed".to_owned())?.map_err(reason)?;
            let grammar = Grammar { matcher: Matcher::new(Ok(parser)), vocabulary: self.vocabulary };
            // One that nothing matches shows only at its first token.
            grammar.clone().mask().map(|_| grammar)
        })
    }
}

impl Constraint {
    fn grammar(&self) -> Result<TopLevelGrammar, String> {
        match self {
            Self::JsonSchema(schema) => schema::prepared(schema).map(TopLevelGrammar::from_json_schema),
            Self::Regex(pattern) => Ok(TopLevelGrammar::from_regex(pattern)),
            Self::Choice(texts) if texts.is_empty() => Err("the list is empty".to_owned()),
            Self::Choice(texts) => {
                let literals: Vec<_> = texts.iter().map(|text| literal(text)).collect();
                Ok(TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))))
            }
            Self::Lark(source) => Ok(TopLevelGrammar::from_lark(source.clone())),
        }
    }

    fn refusal(&self, problem: String) -> RequestError {
        let (what, problem) = match self {
            Self::JsonSchema(_) => ("the JSON Schema", schema::explain(problem)),
            Self::Regex(_) => ("the regex", problem),
            Self::Choice(_) => ("the choice", problem),
            Self::Lark(source) if source.contains("::=") => {
                ("the grammar", format!("it must be Lark, and not GBNF: {problem}"))
            }
            Self::Lark(_) => ("the grammar", problem),
        };
        RequestError::Constraint(format!("{what} cannot be enforced: {problem}"))
    }
}

/// A text in Lark's syntax.
fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}

impl Grammar {
    fn mask(&mut self) -> Result<Vec<u32>, String> {
        const STUCK: &str =
            "no token of this model can come next; its vocabulary may lack a character, as T5's lacks braces";
        let mask =
            self.matcher.compute_mask_or_eos().map_err(|error| reason(error).replace("NoExtensionBias", STUCK))?;
        let mut bits = mask.as_slice()[..self.vocabulary.div_ceil(32)].to_vec();
        if let (Some(last), used @ 1..) = (bits.last_mut(), self.vocabulary % 32) {
            *last &= (1 << used) - 1;
        }
        let is_stuck = bits.iter().all(|&word| word == 0) || self.has_failed();
        if is_stuck { Err(STUCK.into()) } else { Ok(bits) }
    }

    fn has_failed(&self) -> bool {
        !matches!(
            self.matcher.stop_reason(),
            StopReason::NotStopped | StopReason::EndOfSentence | StopReason::NoExtension
        )
    }

    /// A bit for each token that may come next.
    pub fn allowed(&mut self) -> Result<Vec<u32>> {
        self.mask().map_err(Error::Constraint)
    }

    /// Takes an allowed token, and says whether the match is complete and can go no further.
    pub fn accept(&mut self, id: u32) -> Result<bool> {
        self.matcher.consume_token(id).map_err(|error| Error::Constraint(reason(error)))?;
        Ok(self.matcher.is_stopped() && !self.has_failed())
    }

    pub(crate) fn count_allowed(&mut self, tokens: &[u32]) -> usize {
        self.matcher.validate_tokens(tokens).unwrap_or(0)
    }
}

/// A copy shares nothing, so that one reply cannot use up another's limits.
impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), vocabulary: self.vocabulary }
    }
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}
