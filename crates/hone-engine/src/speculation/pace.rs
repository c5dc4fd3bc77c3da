//! What a step costs on this machine, learnt from the steps themselves. The unit is a step with one row.

use std::time::Duration;

/// How far one comparison moves an estimate, and the largest surprise, as a logarithm, that it takes seriously.
const LEARNING_RATE: f64 = 0.15;
const LARGEST_SURPRISE: f64 = 0.4;

pub(super) struct Pace {
    /// What each further row adds: little while a step waits for memory.
    pub row: f64,
    /// The rows and seconds of the last step, if it only decoded.
    last: Option<(usize, f64)>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { row: 0.2, last: None }
    }
}

impl Pace {
    pub(super) fn step(&self, rows: usize) -> f64 {
        1.0 + self.row * (rows - 1) as f64
    }

    /// The unit in seconds, as things are now.
    pub(super) fn unit(&self) -> Option<f64> {
        self.last.map(|(rows, seconds)| seconds / self.step(rows))
    }

    /// Only neighbouring steps are compared, so a growing context or a busy machine does not mislead it.
    pub(super) fn note(&mut self, decoded_rows: Option<usize>, time: Duration) {
        let now = decoded_rows.map(|rows| (rows, time.as_secs_f64().max(1e-9)));
        if let (Some((rows, seconds)), Some((last_rows, last_seconds))) = (now, self.last) {
            let surprise = (seconds / last_seconds * self.step(last_rows) / self.step(rows)).ln();
            // How the logarithm of the expected ratio grows with that of `row`.
            let slope = self.step(last_rows).recip() - self.step(rows).recip();
            let change = surprise.clamp(-LARGEST_SURPRISE, LARGEST_SURPRISE) * slope / (slope * slope + 0.02);
            self.row = (self.row * (LEARNING_RATE * change).exp()).clamp(0.01, 1.0);
        }
        self.last = now;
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
                pace.note(Some(rows), Duration::from_secs_f64(unit * (1.0 + truth * (rows - 1) as f64)));
            }
            assert!((pace.row / truth - 1.0).abs() < 0.3, "{} is not {truth}", pace.row);
        }
    }
}
