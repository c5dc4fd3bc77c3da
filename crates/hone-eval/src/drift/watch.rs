//! One model's traffic on a server, gathered into windows that are held against a reference.

use std::collections::VecDeque;

use super::sample::{Reservoir, Sample};
use super::signals::{GOLDEN, SCORE};
use super::{FEWEST_ROWS, Observation, Samples, Scored, Settings};
use crate::{Data, Evaluation, Result};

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
    feedback: VecDeque<Scored>,
    first_golden: Option<Vec<Scored>>,
    /// The texts of the last window that closed.
    last: Vec<Observation>,
}

impl Watch {
    /// Without a `reference`, the first window becomes it.
    pub fn new(size: usize, reference: Option<Reference>) -> Self {
        let (current, first_feedback, feedback, first_golden, last) = Default::default();
        Self { size, reference, current, first_feedback, feedback, first_golden, last }
    }

    pub fn note(&mut self, observe: impl FnOnce() -> Observation) {
        self.current.offer(self.size, &mut fastrand::Rng::new(), observe);
    }

    pub fn note_feedback(&mut self, feedback: Scored) {
        self.feedback.drain(..(self.feedback.len() + 1).saturating_sub(self.size));
        self.feedback.push_back(feedback);
    }

    /// How many more texts the window needs.
    pub fn missing(&self) -> usize {
        self.size - self.current.kept.len()
    }

    pub fn last_window(&self) -> &[Observation] {
        &self.last
    }

    /// Begins another window. `golden` is how the model does on a golden set now. `None` if this one is the reference.
    pub fn close(&mut self, title: String, golden: Option<Vec<Scored>>) -> Option<Samples> {
        let (current, mut scores) = (std::mem::take(&mut self.current), Vec::new());
        self.last.clone_from(&current.kept);
        match self.first_feedback.is_empty() {
            _ if self.feedback.len() < FEWEST_ROWS => {}
            true => self.first_feedback.extend(self.feedback.drain(..)),
            false => scores.push((SCORE, [self.first_feedback.clone(), self.feedback.clone().into()])),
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
