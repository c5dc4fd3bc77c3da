//! Whether the current rows score higher than they would if the two sets were dealt from one pile.

use crate::scores::descending;

/// How many standard errors `Excess::least_share` allows for.
const MARGIN: f64 = 2.0;

/// By how much the current rows' share exceeds the reference's above a score. Each is the most over all such cuts.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Excess {
    /// In standard errors, so that a few rows at the far end count for as much as many in the middle.
    pub surprise: f64,
    /// Less its sampling error. At least so much of the current traffic is not like the reference's.
    pub least_share: f64,
}

impl Excess {
    pub(super) fn of(scores: impl Iterator<Item = f64>, is_current: &[bool]) -> Self {
        let (all, current) = (is_current.len() as f64, is_current.iter().filter(|own| **own).count() as f64);
        let (sizes, mut above, mut most) = ([all - current, current], [0.0; 2], Self::default());
        for equals in descending(scores).chunk_by(|a, b| a.1 == b.1) {
            equals.iter().for_each(|own| above[usize::from(is_current[own.0])] += 1.0);
            let (shares, pooled) = ([0, 1].map(|side| above[side] / sizes[side]), (above[0] + above[1]) / all);
            let error = |shares: [f64; 2]| {
                shares.iter().zip(sizes).map(|(share, size)| share * (1.0 - share) / size).sum::<f64>().sqrt()
            };
            let gap = shares[1] - shares[0];
            if gap > 0.0 {
                most = most.or(Self { surprise: gap / error([pooled; 2]), least_share: gap - MARGIN * error(shares) });
            }
        }
        most
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self { surprise: self.surprise.max(other.surprise), least_share: self.least_share.max(other.least_share) }
    }
}

/// The excess, and the chance of one as surprising when rows are dealt to the sides at random. Dealing stops once that
/// is sure to be above `level`, as Besag and Clifford's test does, so a large chance is a rough one.
pub(super) fn test(is_current: &[bool], level: f64, seed: u64, excess: impl Fn(&[bool]) -> Excess) -> (Excess, f64) {
    const ENOUGH_MATCHES: usize = 2;
    let (found, most) = (excess(is_current), (ENOUGH_MATCHES as f64 / level).ceil() as usize);
    let (mut rng, mut dealt, mut matches) = (fastrand::Rng::with_seed(seed), is_current.to_vec(), 0);
    for deals in 1..most {
        rng.shuffle(&mut dealt);
        matches += usize::from(excess(&dealt).surprise >= found.surprise);
        if matches == ENOUGH_MATCHES {
            return (found, (matches + 1) as f64 / (deals + 1) as f64);
        }
    }
    (found, (matches + 1) as f64 / most as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn false_alarms_come_at_the_stated_rate_and_ties_raise_none() {
        let (mut rng, is_current) = (fastrand::Rng::with_seed(1), Vec::from_iter((0..60).map(|at| at >= 40)));
        let mut alarms = |draw: fn(&mut fastrand::Rng, bool) -> f64| {
            let run = |seed| {
                let scores = Vec::from_iter(is_current.iter().map(|&own| draw(&mut rng, own)));
                test(&is_current, 0.05, seed, |dealt| Excess::of(scores.iter().copied(), dealt)).1
            };
            (0..2000).map(run).filter(|chance| *chance <= 0.05).count()
        };
        let steady = alarms(|rng, _| rng.f64());
        assert!((55..=130).contains(&steady), "{steady}");
        assert!(alarms(|rng, _| rng.u8(..3).into()) <= 130);
        assert_eq!(alarms(|_, _| 1.0), 0);
        assert!(alarms(|rng, is_current| rng.f64() + 0.5 * f64::from(is_current)) > 1900);
    }
}
