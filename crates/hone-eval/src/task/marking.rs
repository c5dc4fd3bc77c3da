//! What a model made of one question.

use hone_engine::Answer;
use regex::Regex;

use super::extract;
use super::file::{Matching, Part};
use super::items::{Item, Truth};
use crate::subject::Likelihoods;

#[derive(Clone, Default)]
pub(super) struct Mark {
    pub is_right: bool,
    /// With each choice's log-probability divided by its length in characters.
    pub is_right_by_length: bool,
    /// Of the chosen set against the right one.
    pub f1: f64,
    pub is_answered: bool,
    /// How sure the model was of a wrong answer.
    pub badness: f64,
    /// The reply, or the choices that were taken.
    pub output: String,
}

/// The `count` largest, in rising order of their indices. Of equal ones, the first wins.
fn largest(scores: impl Iterator<Item = f64>, count: usize) -> Vec<usize> {
    let mut ranked: Vec<_> = scores.enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut chosen: Vec<_> = ranked.into_iter().take(count).map(|(index, _)| index).collect();
    chosen.sort_unstable();
    chosen
}

impl Matching {
    /// The answer in one spelling, and whether it is among the `right` ones.
    fn judge(self, text: &str, is_marked: bool, right: &[String]) -> Option<(String, bool)> {
        let key = match self {
            Self::Number => extract::number(text, is_marked)?,
            Self::Exact | Self::Contains => extract::plain(text),
        };
        let is_right = right.iter().any(|right| match self {
            Self::Number => extract::numbers(right).any(|right| right == key),
            Self::Exact => extract::plain(right) == key,
            Self::Contains => extract::contains(text, right),
        });
        Some((key, is_right))
    }

    fn read(self, reply: &str, right: &[String]) -> Option<(String, bool)> {
        extract::answers_in(reply, None).iter().find_map(|(text, is_marked)| self.judge(text, *is_marked, right))
    }

    /// Whether a reply gives the answer of `reference`, which for a number may be a worked solution.
    pub fn accepts(self, reply: &str, reference: &str) -> bool {
        let right =
            if self == Self::Number { self.read(reference, &[]).map(|(key, _)| key) } else { Some(reference.into()) };
        self.read(reply, right.as_slice()).is_some_and(|(_, is_right)| is_right)
    }
}

impl Item {
    fn spell(&self, chosen: &[usize]) -> String {
        Vec::from_iter(chosen.iter().map(|&index| &self.choices[index][..])).join(" | ")
    }

    pub(super) fn expected(&self) -> String {
        match &self.truth {
            Truth::Choices(right) => self.spell(right),
            Truth::Texts(texts) => texts.join(" | "),
        }
    }

    fn right(&self) -> &[usize] {
        if let Truth::Choices(right) = &self.truth { right } else { &[] }
    }

    fn mark_choices(&self, chosen: &[usize]) -> Mark {
        let (right, output) = (self.right(), self.spell(chosen));
        let f1 = 2.0 * chosen.iter().filter(|index| right.contains(index)).count() as f64
            / (chosen.len() + right.len()) as f64;
        Mark {
            is_right: chosen == right,
            is_right_by_length: chosen == right,
            f1,
            is_answered: true,
            badness: 0.0,
            output,
        }
    }

    /// `found` has all the choices, or a yes and a no for each.
    pub(super) fn mark_likelihoods(&self, found: &[Likelihoods]) -> Mark {
        if let [(scores, _)] = found {
            let (count, lengths) =
                (self.select.unwrap_or(1), self.choices.iter().map(|choice| choice.chars().count() as f64));
            let chosen = largest(scores.iter().copied(), count);
            let sum = |indices: &[usize]| indices.iter().map(|&index| scores[index]).sum::<f64>();
            let is_right_by_length =
                largest(scores.iter().zip(lengths).map(|(score, len)| score / len), count) == self.right();
            return Mark {
                is_right_by_length,
                badness: sum(&chosen) - sum(self.right()),
                ..self.mark_choices(&chosen)
            };
        }
        let chosen: Vec<_> = (0..found.len()).filter(|&index| found[index].0[0] > found[index].0[1]).collect();
        let mark = self.mark_choices(&chosen);
        Mark { badness: 1.0 - mark.f1, ..mark }
    }

    /// Each reply with an answer has a vote. Of answers with equal votes, the first that came wins.
    pub(super) fn mark_replies(&self, replies: &[Answer], section: &Part, pattern: Option<&Regex>) -> Mark {
        let read_part = |(text, is_marked): &(String, bool)| {
            let Truth::Texts(right) = &self.truth else {
                let chosen = extract::choices(text, &self.choices, section.is_multi_select())?;
                return Some((format!("{chosen:?}"), self.mark_choices(&chosen)));
            };
            let (key, is_right) = section.matching.unwrap_or_default().judge(text, *is_marked, right)?;
            Some((
                key,
                Mark {
                    is_right,
                    is_right_by_length: is_right,
                    f1: is_right.into(),
                    is_answered: true,
                    ..Mark::default()
                },
            ))
        };
        let read = |reply: &Answer| extract::answers_in(&reply.text, pattern).iter().find_map(read_part);
        let votes: Vec<_> = replies.iter().filter_map(|reply| Some((read(reply)?, &reply.text))).collect();
        let support = |key: &String| votes.iter().filter(|((other, _), _)| other == key).count();
        match votes.iter().rev().max_by_key(|((key, _), _)| support(key)) {
            Some(((key, mark), text)) => {
                Mark { badness: support(key) as f64 / replies.len() as f64, output: (*text).clone(), ..mark.clone() }
            }
            None => Mark { output: replies[0].text.clone(), ..Mark::default() },
        }
    }
}
