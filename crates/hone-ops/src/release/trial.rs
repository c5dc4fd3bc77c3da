//! Whether a canary's recent requests went worse than the live version's, by more than chance.

use std::collections::VecDeque;

/// Of each version's requests.
const KEPT: usize = 1000;
/// Before a p95 means anything.
const FEWEST_TIMED: usize = 20;
/// It is small because the question is asked again after every request.
const CHANCE: f64 = 1e-4;
/// A slowdown of less is the scheduler's noise.
const SLACK_SECONDS: f64 = 0.002;
const TIMES: [&str; 2] = ["to the first result", "for each later token"];

#[derive(Clone, Copy, Debug, Default)]
pub struct Observed {
    pub has_failed: bool,
    /// To the first token or the result, and for each later token. A whole reply's would punish longer replies.
    pub seconds: [Option<f64>; 2],
}

#[derive(Clone, Debug)]
pub struct Harm {
    /// `errors`, `latency`, `golden` or `loading`.
    pub kind: &'static str,
    pub message: String,
}

/// The live version's requests, and the canary's.
#[derive(Default)]
pub struct Trial([VecDeque<Observed>; 2]);

/// Fisher's exact test: the chance that the second side has so many of the `bad`, if the sides are alike.
fn chance_of(bad: [usize; 2], all: [usize; 2]) -> f64 {
    let ln_choose =
        |n: usize, k: usize| (0..k.min(n - k)).map(|at| ((n - at) as f64 / (at + 1) as f64).ln()).sum::<f64>();
    let (total, whole) = (bad[0] + bad[1], ln_choose(all[0] + all[1], bad[0] + bad[1]));
    (bad[1]..=total.min(all[1]))
        .map(|own| (ln_choose(all[1], own) + ln_choose(all[0], total - own) - whole).exp())
        .sum()
}

impl Trial {
    pub fn note(&mut self, is_canary: bool, observed: Observed) {
        let own = &mut self.0[usize::from(is_canary)];
        own.drain(..(own.len() + 1).saturating_sub(KEPT));
        own.push_back(observed);
    }

    pub fn harm(&self, max_slowdown: f64) -> Option<Harm> {
        let (failed, all) = (
            self.0.each_ref().map(|own| own.iter().filter(|own| own.has_failed).count()),
            self.0.each_ref().map(VecDeque::len),
        );
        if chance_of(failed, all) < CHANCE {
            let message =
                format!("{} of its {} requests failed, against {} of {}", failed[1], all[1], failed[0], all[0]);
            return Some(Harm { kind: "errors", message });
        }
        TIMES.iter().enumerate().find_map(|(at, name)| {
            let mut times = self.0.each_ref().map(|own| Vec::from_iter(own.iter().filter_map(|own| own.seconds[at])));
            times.iter_mut().for_each(|own| own.sort_by(f64::total_cmp));
            let all = Some(times.each_ref().map(Vec::len)).filter(|all| all.iter().all(|own| *own >= FEWEST_TIMED))?;
            let [live, canary] = times.each_ref().map(|own| own[(own.len() * 19).div_ceil(20) - 1]);
            let bound = live * max_slowdown + SLACK_SECONDS;
            let slow = times.each_ref().map(|own| own.len() - own.partition_point(|time| *time <= bound));
            let message = format!("its p95 {name} is {:.1} ms, against {:.1} ms", 1e3 * canary, 1e3 * live);
            (canary > bound && chance_of(slow, all) < CHANCE).then_some(Harm { kind: "latency", message })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How a trial of a tenth of 3,000 requests ends, for a canary with this rate of errors and this slowdown.
    fn outcome(seed: u64, errors: f64, slowdown: f64) -> Option<&'static str> {
        let (mut rng, mut trial) = (fastrand::Rng::with_seed(seed), Trial::default());
        (0..3000).find_map(|at| {
            let is_canary = rng.f64() < 0.1;
            let (errors, slowdown) = if is_canary { (errors, slowdown) } else { (0.01, 1.0) };
            let seconds = [None, Some(-0.1 * slowdown * (1.0 - rng.f64()).ln())];
            trial.note(is_canary, Observed { has_failed: rng.f64() < errors, seconds });
            (at % 50 == 0).then(|| trial.harm(1.25)).flatten().map(|harm| harm.kind)
        })
    }

    #[test]
    fn an_equal_canary_stays_and_a_worse_one_goes() {
        assert!((0..100).filter_map(|seed| outcome(seed, 0.01, 1.0)).count() <= 1);
        assert!((0..20).all(|seed| outcome(seed, 0.15, 1.0) == Some("errors")));
        assert!((0..20).all(|seed| outcome(seed, 0.01, 2.5) == Some("latency")));
    }

    #[test]
    fn the_chance_is_that_of_fishers_tea_taster() {
        assert!((chance_of([1, 3], [4, 4]) - 17.0 / 70.0).abs() < 1e-12 && chance_of([0, 0], [0, 0]) == 1.0);
    }
}
