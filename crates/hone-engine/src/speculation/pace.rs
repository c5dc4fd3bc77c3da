//! What a step costs on this machine, learnt from the steps themselves. The unit is a step with one row.

use std::time::Duration;

/// How far one comparison moves an estimate, and the largest surprise, as a logarithm, that it takes seriously.
const LEARNING_RATE: f64 = 0.15;
const LARGEST_SURPRISE: f64 = 0.4;

const FIRST_ROW: f64 = 0.2;
/// How far a step that teaches nothing moves the estimate back, so that one which stops all guessing cannot last.
const FORGETTING: f64 = 0.01;

/// A step that only decoded.
#[derive(Clone, Copy)]
pub(crate) struct Decoded {
    pub sequences: usize,
    pub rows: usize,
    pub time: Duration,
}

pub(super) struct Pace {
    /// What each further row adds: little while a step waits for memory.
    pub row: f64,
    last: Option<Decoded>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { row: FIRST_ROW, last: None }
    }
}

impl Pace {
    pub(super) fn step(&self, rows: usize) -> f64 {
        1.0 + self.row * (rows - 1) as f64
    }

    /// The unit in seconds, as things are now.
    pub(super) fn unit(&self) -> Option<f64> {
        self.last.map(|last| self.unit_of(last))
    }

    fn unit_of(&self, step: Decoded) -> f64 {
        step.time.as_secs_f64().max(1e-9) / self.step(step.rows)
    }

    /// Only neighbouring steps of as many sequences are compared, so that a growing context, a newcomer's long one or
    /// a busy machine is not taken for the cost of a row.
    pub(super) fn note(&mut self, step: Option<Decoded>) {
        let change = match (std::mem::replace(&mut self.last, step), step) {
            (Some(last), Some(now)) if last.sequences == now.sequences && last.rows != now.rows => {
                let surprise = (self.unit_of(now) / self.unit_of(last)).ln().clamp(-LARGEST_SURPRISE, LARGEST_SURPRISE);
                // How the logarithm of the expected ratio grows with that of `row`.
                let slope = self.step(last.rows).recip() - self.step(now.rows).recip();
                LEARNING_RATE * surprise * slope / (slope * slope + 0.02)
            }
            _ => FORGETTING * (FIRST_ROW / self.row).ln(),
        };
        self.row = (self.row * change.exp()).clamp(0.01, 1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_a_row_is_learnt_through_noise_and_drift() {
        let mut rng = fastrand::Rng::with_seed(1);
        for truth in [0.03, 0.25, 0.9] {
            let mut pace = Pace::default();
            for step in 0..300 {
                let (rows, unit) = (rng.usize(1..10), 0.01 * (1.0 + f64::from(step) / 100.0) * (1.0 + 0.1 * rng.f64()));
                let time = Duration::from_secs_f64(unit * (1.0 + truth * (rows - 1) as f64));
                pace.note(Some(Decoded { sequences: 1, rows, time }));
            }
            assert!((pace.row / truth - 1.0).abs() < 0.3, "{} is not {truth}", pace.row);
        }
    }

    #[test]
    fn a_deep_sequence_that_comes_and_goes_teaches_nothing_and_a_wrong_estimate_fades() {
        let mut pace = Pace { row: 1.0, last: None };
        for (sequences, millis) in [(1, 10), (2, 50)].repeat(200) {
            pace.note(Some(Decoded { sequences, rows: sequences, time: Duration::from_millis(millis) }));
        }
        assert!(pace.row < 1.1 * FIRST_ROW, "{}", pace.row);
    }
}
