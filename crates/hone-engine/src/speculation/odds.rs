//! How often guesses have been right lately.

/// The first estimate counts as this many guesses.
const FIRST_WEIGHT: f64 = 3.0;
/// What each guess leaves of the weight of those before it.
const MEMORY: f64 = 0.97;

#[derive(Clone, Copy)]
pub(super) struct Odds {
    right: f64,
    all: f64,
}

impl Odds {
    pub(super) fn new(chance: f64) -> Self {
        Self { right: chance * FIRST_WEIGHT, all: FIRST_WEIGHT }
    }

    pub(super) fn note(&mut self, was_right: bool) {
        *self = Self { right: self.right * MEMORY + f64::from(was_right), all: self.all * MEMORY + 1.0 };
    }

    pub(super) fn chance(&self) -> f64 {
        self.right / self.all
    }
}
