//! The fields that say how much a model may think.

use hone_engine::ThinkingBudget;
use hone_models::{ChatTemplate, Thinking, Tokenizer};
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};
use crate::fields::Fields;

const EFFORT: &str = "reasoning_effort";
const BUDGET: &str = "thinking_token_budget";
const SWITCH: &str = "enable_thinking";
/// The most tokens of thinking, for a template that knows no levels of its own.
const LEVELS: [(&str, Option<usize>); 7] = [
    ("none", Some(0)),
    ("minimal", Some(128)),
    ("low", Some(512)),
    ("medium", Some(2048)),
    ("high", None),
    ("xhigh", None),
    ("max", None),
];

/// Any limit on the tokens of thinking, with the field that set it.
pub(super) struct Effort(Option<(&'static str, usize)>);

impl Fields {
    /// Sets the template's `variables`, unless the request has set them itself.
    pub(super) fn effort(&mut self, template: &ChatTemplate, variables: &mut Map<String, Value>) -> Result<Effort> {
        let (level, budget) = (self.text(EFFORT)?, self.take::<usize>(BUDGET, "a whole number")?);
        let usual = level.as_ref().map(|level| {
            let known = LEVELS.iter().find(|(name, _)| name == level).map(|(_, tokens)| *tokens);
            known.ok_or_else(|| {
                ApiError::invalid(EFFORT, format!("{EFFORT} must be one of {:?}", LEVELS.map(|(name, _)| name)))
            })
        });
        let usual = usual.transpose()?.flatten().filter(|&tokens| tokens == 0 || !template.reads(EFFORT));
        let limit = budget.map(|tokens| (BUDGET, tokens)).or(usual.map(|tokens| (EFFORT, tokens)));
        if level.is_none() && budget.is_none() {
            return Ok(Effort(None));
        }
        let (field, thinks) = (limit.map_or(EFFORT, |(field, _)| field), limit.is_none_or(|(_, tokens)| tokens > 0));
        if thinks && template.thinking().is_none() && !template.reads(EFFORT) {
            return Err(ApiError::invalid(field, format!("{field} asks for thinking, but this model does not think")));
        }
        variables.entry(SWITCH).or_insert(thinks.into());
        level.into_iter().for_each(|level| _ = variables.entry(EFFORT).or_insert(level.into()));
        Ok(Effort(limit))
    }
}

impl Effort {
    /// `thinking` is what the prompt leaves room for.
    pub(super) fn budget(self, thinking: Option<Thinking>, tokenizer: &Tokenizer) -> Result<Option<ThinkingBudget>> {
        let Some(((field, tokens), thinking)) = self.0.zip(thinking) else { return Ok(None) };
        match (tokenizer.token_id(thinking.opening), tokenizer.token_id(thinking.closing)) {
            (Some(opening), Some(closing)) => {
                Ok(Some(ThinkingBudget { tokens, opening: (!thinking.is_open).then_some(opening), closing }))
            }
            _ => Err(ApiError::invalid(
                field,
                format!("{field} cannot limit this model's thinking, since {} is no single token", thinking.closing),
            )),
        }
    }
}
