//! Deals groups of rows out to the parts, and evens out the classes of one.

use crate::words::mix;

/// In order of `group`, and then of `class`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Member {
    pub group: u32,
    pub class: u32,
    pub row: u32,
}

/// For each class, its rows in each part.
pub(super) type Counts = Vec<[u64; 3]>;

/// Gives `place` each row's part. Each group goes where its classes are furthest behind their shares, large groups first.
pub(super) fn deal(
    members: &mut [Member],
    classes: usize,
    shares: [f64; 3],
    seed: u64,
    mut place: impl FnMut(u32, usize),
) -> Counts {
    members.sort_unstable();
    let mut groups: Vec<_> = members.chunk_by(|a, b| a.group == b.group).collect();
    // Sizes within a factor of two count as equal, so that the seed still has a say.
    groups.sort_unstable_by_key(|own| {
        (std::cmp::Reverse(own.len().ilog2()), mix(mix(seed + 1) ^ mix(u64::from(own[0].group) + 1)))
    });
    let (mut counts, mut totals, mut dealt) = (vec![[0; 3]; classes], [0.0; 3], 0.0);
    for group in groups {
        dealt += group.len() as f64;
        let behind = |part: usize| {
            let of_class = |own: &[Member]| {
                let have = counts[own[0].class as usize];
                own.len() as f64
                    * (shares[part] * (have.iter().sum::<u64>() + own.len() as u64) as f64 - have[part] as f64)
            };
            let by_class = group.chunk_by(|a, b| a.class == b.class).map(of_class).sum::<f64>() / group.len() as f64;
            // Many small classes would otherwise all be rounded the same way.
            by_class + 0.1 * (shares[part] * dealt - totals[part])
        };
        let part =
            (0..3).filter(|&part| shares[part] > 0.0).max_by(|&a, &b| behind(a).total_cmp(&behind(b))).unwrap_or(0);
        totals[part] += group.len() as f64;
        for member in group {
            counts[member.class as usize][part] += 1;
            place(member.row, part);
        }
    }
    counts
}

/// Says how often each of a class's rows is to be written in turn, so that `have` of them become `want`.
pub(super) struct Copies {
    each: u64,
    /// Of the rows still to come, how many there are and how many get one more.
    left: u64,
    spare: u64,
}

impl Copies {
    pub(super) fn new(have: u64, want: u64) -> Self {
        Self { each: want / have.max(1), left: have, spare: want % have.max(1) }
    }

    pub(super) fn next(&mut self, rng: &mut fastrand::Rng) -> u64 {
        let more = u64::from(rng.u64(..self.left) < self.spare);
        (self.left, self.spare) = (self.left - 1, self.spare - more);
        self.each + more
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_stay_whole_and_shares_hold() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (classes, groups) = ([1, 3, 20, 700][seed as usize % 4], rng.u32(500..4000));
            let rows = Vec::from_iter((0..2000).map(|row| Member {
                group: rng.u32(..groups),
                class: rng.u32(..classes),
                row,
            }));
            let (shares, mut parts) = ([0.7, 0.2 * (seed % 2) as f64, 0.3 - 0.2 * (seed % 2) as f64], vec![9; 2000]);
            let counts =
                deal(&mut rows.clone(), classes as usize, shares, seed, |row, part| parts[row as usize] = part);
            let mut of_group = vec![None; groups as usize];
            assert!(
                rows.iter().zip(&parts).all(|(own, part)| *of_group[own.group as usize].get_or_insert(part) == part)
            );
            for (part, share) in shares.into_iter().enumerate() {
                let total = parts.iter().filter(|&&own| own == part).count() as f64;
                assert!((total - 2000.0 * share).abs() <= 20.0 * share.ceil(), "{seed}: {total}");
                assert!(
                    counts.iter().all(|own| (own[part] as f64 - share * own.iter().sum::<u64>() as f64).abs() < 4.0),
                    "{seed}"
                );
            }
        }
    }
}
