//! Places rows on a plane so that neighbours stay together, by t-SNE.

use super::Vectors;

const PERPLEXITY: f32 = 20.0;
const STEPS: usize = 300;
/// At first attraction is exaggerated, so that clusters form before they settle.
const EARLY_STEPS: usize = 80;

/// Weights that fall with distance and sum to one, as spread out as `PERPLEXITY` equal ones would be.
fn affinities(neighbours: &[(usize, f32)]) -> Vec<f32> {
    let weights = |sharpness: f32| {
        let raw = Vec::from_iter(neighbours.iter().map(|own| (sharpness * (own.1 - neighbours[0].1)).exp()));
        let total: f32 = raw.iter().sum();
        Vec::from_iter(raw.into_iter().map(|weight| weight / total))
    };
    let (wanted, mut range) = (PERPLEXITY.min(neighbours.len() as f32 / 2.0).ln(), [0.1f32, 1e4]);
    for _ in 0..20 {
        let middle = (range[0] * range[1]).sqrt();
        let entropy: f32 = weights(middle).iter().map(|weight| -weight * weight.max(1e-30).ln()).sum();
        range[usize::from(entropy < wanted)] = middle;
    }
    weights(range[0])
}

pub(crate) fn layout(vectors: &Vectors<'_>, neighbours: &[Vec<(usize, f32)>], seed: u64) -> Vec<[f32; 2]> {
    let (count, mut rng) = (neighbours.len(), fastrand::Rng::with_seed(seed));
    let weights: Vec<_> = neighbours.iter().map(|own| affinities(own)).collect();
    let mut places: Vec<[f32; 2]> = (0..count).map(|_| [(); 2].map(|()| 1e-3 * (rng.f32() - 0.5))).collect();
    let mut speeds = vec![[0.0f32; 2]; count];
    let between = |a: [f32; 2], b: [f32; 2]| {
        let gap = [a[0] - b[0], a[1] - b[1]];
        (gap, 1.0 / (1.0 + gap[0] * gap[0] + gap[1] * gap[1]))
    };
    for step in 0..STEPS {
        let (exaggeration, momentum) = if step < EARLY_STEPS { (8.0, 0.5) } else { (1.0, 0.8) };
        let pushes = vectors.each(|row| {
            places.iter().map(|&other| between(places[row], other)).fold(
                [0.0, 0.0, -1.0],
                |[x, y, total], (gap, nearness)| {
                    [x + gap[0] * nearness * nearness, y + gap[1] * nearness * nearness, total + nearness]
                },
            )
        });
        let total = pushes.iter().map(|push| push[2]).sum::<f32>().max(1e-9);
        let mut forces: Vec<_> =
            pushes.iter().map(|push| [0, 1].map(|axis| push[axis] * count as f32 / total)).collect();
        for (row, (neighbours, weights)) in neighbours.iter().zip(&weights).enumerate() {
            for (&(other, _), weight) in neighbours.iter().zip(weights) {
                let (gap, nearness) = between(places[row], places[other]);
                for (axis, pull) in gap.map(|gap| 0.5 * exaggeration * weight * nearness * gap).into_iter().enumerate()
                {
                    forces[row][axis] -= pull;
                    forces[other][axis] += pull;
                }
            }
        }
        for ((place, speed), force) in
            places.iter_mut().flatten().zip(speeds.iter_mut().flatten()).zip(forces.iter().flatten())
        {
            *speed = momentum * *speed + force / exaggeration;
            *place += *speed;
        }
    }
    places
}
