//! What a reply's past does to its next token: penalties, biases, a constraint and a budget for thinking.

use std::collections::BTreeMap;

use hone_graph::{Nudge, Steering};

use crate::{Grammar, Penalties, Request, Result, ThinkingBudget};

#[derive(Clone, Copy, Default)]
struct Standing {
    bias: f32,
    has_occurred: bool,
    times_in_reply: u32,
}

#[derive(Clone)]
pub(crate) struct Steerer {
    penalties: Penalties,
    /// Empty if nothing is penalized or biased.
    tokens: BTreeMap<u32, Standing>,
    grammar: Option<Grammar>,
    /// What is left of it.
    thinking: Option<ThinkingBudget>,
    vocabulary: usize,
}

impl Steerer {
    /// `before` are the tokens that the reply continues.
    pub(crate) fn new(request: &Request, before: &[u32], vocabulary: usize) -> Self {
        let mut tokens = BTreeMap::<_, Standing>::new();
        request.logit_bias.iter().for_each(|&(id, bias)| tokens.entry(id).or_default().bias = bias);
        if request.penalties.repetition != 1.0 {
            before.iter().for_each(|&id| tokens.entry(id).or_default().has_occurred = true);
        }
        Self {
            penalties: request.penalties,
            tokens,
            grammar: request.grammar.clone(),
            thinking: request.thinking_budget,
            vocabulary,
        }
    }

    pub(crate) fn steering(&mut self) -> Result<Steering> {
        let Penalties { repetition, presence, frequency } = self.penalties;
        let nudge = |(&token, standing): (&u32, &Standing)| Nudge {
            token,
            bias: standing.bias,
            factor: if standing.has_occurred { repetition } else { 1.0 },
            penalty: presence * standing.times_in_reply.min(1) as f32 + frequency * standing.times_in_reply as f32,
        };
        let mut allowed = self.grammar.as_mut().map(Grammar::allowed).transpose()?;
        if let Some(ThinkingBudget { tokens: 0, opening: None, closing }) = self.thinking {
            let (word, bit) = (closing as usize / 32, 1 << (closing % 32));
            // A constraint first lets a character be completed.
            if allowed.as_ref().is_none_or(|allowed| allowed[word] & bit != 0) {
                allowed = Some((0..self.vocabulary.div_ceil(32)).map(|at| if at == word { bit } else { 0 }).collect());
            }
        }
        Ok(Steering { nudges: self.tokens.iter().map(nudge).collect(), allowed })
    }

    /// Says whether the constraint is now complete, so that nothing may follow.
    pub(crate) fn accept(&mut self, id: u32) -> Result<bool> {
        if self.penalties != Penalties::NONE {
            let standing = self.tokens.entry(id).or_default();
            (standing.has_occurred, standing.times_in_reply) = (true, standing.times_in_reply + 1);
        }
        self.thinking = self.thinking.filter(|budget| budget.closing != id).map(|budget| match budget.opening {
            None => ThinkingBudget { tokens: budget.tokens.saturating_sub(1), ..budget },
            Some(opening) => ThinkingBudget { opening: (opening != id).then_some(opening), ..budget },
        });
        self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.accept(id))
    }

    /// Drops guesses from the first that the constraint rules out.
    pub(crate) fn trim(&mut self, guesses: &mut Vec<u32>) {
        if let Some(grammar) = self.grammar.as_mut().filter(|_| !guesses.is_empty()) {
            guesses.truncate(grammar.count_allowed(guesses));
        }
    }
}
