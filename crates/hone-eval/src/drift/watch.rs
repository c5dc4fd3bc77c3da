//! One model's traffic on a server, gathered into windows that are held against a reference.

use std::collections::VecDeque;

use super::sample::{Reservoir, Sample};
use super::signals::{GOLDEN, SCORE};
use super::{FEWEST_ROWS, Observation, Samples, Scored, Settings};
use crate::{Data, Evaluation, Result};

/// For how many windows a piece of feedback counts.
const FEEDBACK_WINDOWS: usize = 12;

#[derive(Clone)]
pub struct Reference(Reservoir<Observation>);

impl Reference {
    pub fn read(data: &Data) -> Result<Self> {
        let mut unused = Evaluation::new("drift", String::new(), 0);
        Ok(Self(Sample::read(data, &Settings::default(), 0, &mut unused)?.texts))
    }
}

pub struct Watch {
    /// The most texts of a window, and the fewest.
    size: usize,
    reference: Option<Reference>,
    current: Reservoir<Observation>,
    /// Empty until a window has closed with enough of `feedback`.
    first_feedback: Vec<Scored>,
    /// Each with the number of windows that had closed before it.
    feedback: VecDeque<(usize, Scored)>,
    windows: usize,
    /// The model's, when the last one closed.
    version: Option<u64>,
    first_golden: Option<Vec<Scored>>,
    /// The texts of the last window that closed.
    last: Vec<Observation>,
}

impl Watch {
    /// Without a `reference`, the first window becomes it.
    pub fn new(size: usize, reference: Option<Reference>) -> Self {
        let (current, first_feedback, feedback, first_golden, last) = Default::default();
        Self { size, reference, current, first_feedback, feedback, windows: 0, version: None, first_golden, last }
    }

    pub fn note(&mut self, observe: impl FnOnce() -> Observation) {
        self.current.offer(self.size, &mut fastrand::Rng::new(), observe);
    }

    pub fn note_feedback(&mut self, feedback: Scored) {
        self.feedback.drain(..(self.feedback.len() + 1).saturating_sub(self.size));
        self.feedback.push_back((self.windows, feedback));
    }

    /// How many more texts the window needs.
    pub fn missing(&self) -> usize {
        self.size - self.current.kept.len()
    }

    pub fn last_window(&self) -> &[Observation] {
        &self.last
    }

    /// Begins another window. `golden` is how the model does on a golden set now. `None` if this one is the reference.
    pub fn close(&mut self, title: String, version: Option<u64>, golden: Option<Vec<Scored>>) -> Option<Samples> {
        let (current, mut scores) = (std::mem::take(&mut self.current), Vec::new());
        self.last.clone_from(&current.kept);
        // What was said of another version, or long ago, says nothing of this window.
        let is_same = std::mem::replace(&mut self.version, version).is_none_or(|own| Some(own) == version);
        self.feedback.retain(|own| is_same && own.0 + FEEDBACK_WINDOWS > self.windows);
        self.windows += 1;
        match self.first_feedback.is_empty() {
            _ if self.feedback.len() < FEWEST_ROWS => {}
            true => self.first_feedback.extend(self.feedback.drain(..).map(|own| own.1)),
            false => scores
                .push((SCORE, [self.first_feedback.clone(), self.feedback.iter().map(|own| own.1.clone()).collect()])),
        }
        scores.extend(golden.map(|now| (GOLDEN, [self.first_golden.get_or_insert_with(|| now.clone()).clone(), now])));
        let Some(Reference(reference)) = self.reference.clone() else {
            self.reference = Some(Reference(current));
            return None;
        };
        let (settings, record) = (Settings::default(), Evaluation::new("drift", title, 0));
        Some(Samples { sides: [reference, current], scores, settings, record })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feedback_counts_until_it_is_old_or_the_version_changes() {
        let mut watch = Watch::new(50, None);
        let mut has_scores = |feedback: usize, version: u64| {
            (0..feedback).for_each(|_| watch.note_feedback(Observation::of("", "").scored(1.0)));
            watch.close(String::new(), Some(version), None).is_some_and(|own| !own.scores.is_empty())
        };
        assert!(!has_scores(20, 1) && !has_scores(19, 1) && has_scores(1, 1) && !has_scores(0, 2) && has_scores(20, 2));
        assert_eq!((0..20).filter(|_| has_scores(0, 2)).count(), FEEDBACK_WINDOWS - 1);
    }
}
