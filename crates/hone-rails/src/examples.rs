//! The vectors of a folder's examples, and how near a message is to them.

use hone_kernels::{Kernels, LinearInput, Matrix};

/// Chosen by cross-validation on CLINC150's training rows.
pub(crate) const USUAL_PULL: f64 = 2.0;

pub(crate) struct Examples {
    vectors: Matrix,
    /// Each example's place in `centers`, and its cosine with that.
    intents: Vec<(usize, f32)>,
    /// The direction of the mean of each intent's examples.
    centers: Vec<Vec<f32>>,
    pull: f64,
}

pub(crate) struct Nearness {
    /// With each example, once it is pulled.
    pub cosines: Vec<f32>,
    pub nearest: usize,
    /// On NeMo's scale: one less half the distance between two vectors.
    pub similarity: f64,
}

fn distance(cosine: f32) -> f64 {
    (2.0 - 2.0 * f64::from(cosine)).max(0.0).sqrt()
}

impl Examples {
    /// `vectors` have length one, and are in runs of `counts`, one run for each intent.
    pub(crate) fn new(vectors: &[Vec<f32>], counts: impl Iterator<Item = usize>, pull: f64, host: &Kernels) -> Self {
        let (width, mut intents, mut centers) = (vectors[0].len(), Vec::new(), Vec::new());
        for count in counts {
            let own = &vectors[intents.len()..][..count];
            let mut center = Vec::from_iter((0..width).map(|at| own.iter().map(|vector| vector[at]).sum::<f32>()));
            let length = host.dot(&center, &center).sqrt().max(f32::EPSILON);
            center.iter_mut().for_each(|value| *value /= length);
            intents.extend(own.iter().map(|vector| (centers.len(), host.dot(vector, &center))));
            centers.push(center);
        }
        Self { vectors: host.pack_floats(vectors.len(), &vectors.concat()), intents, centers, pull }
    }

    /// A message off topic often shares a word with one example, and seldom resembles its whole intent. So the
    /// further an example is from the message, the more it is pulled to its intent's center before they are compared.
    pub(crate) fn near(&self, vector: &[f32], host: &Kernels) -> Nearness {
        let mut cosines = vec![0.0; self.intents.len()];
        host.linear(LinearInput { tokens: 1, floats: vector, int8: &[] }, &[&self.vectors], &mut [&mut cosines]);
        let to_centers = Vec::from_iter(self.centers.iter().map(|center| f64::from(host.dot(vector, center))));
        for (cosine, &(intent, between)) in cosines.iter_mut().zip(&self.intents) {
            let weight = self.pull * distance(*cosine);
            let length = (1.0 + weight * weight + 2.0 * weight * f64::from(between)).max(f64::EPSILON).sqrt();
            *cosine = ((f64::from(*cosine) + weight * to_centers[intent]) / length) as f32;
        }
        let nearest = (0..cosines.len()).fold(0, |best, at| if cosines[at] > cosines[best] { at } else { best });
        Nearness { similarity: (1.0 - distance(cosines[nearest]) / 2.0).max(0.0), cosines, nearest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(vector: Vec<f32>) -> Vec<f32> {
        let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
        Vec::from_iter(vector.iter().map(|value| value / length))
    }

    fn gap(a: &[f32], b: &[f32]) -> f64 {
        a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
    }

    #[test]
    fn similarity_is_to_the_pulled_example_and_an_example_matches_itself() {
        let cpu = hone_cpu::Cpu::new(1).unwrap();
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut draw = || unit(Vec::from_iter((0..32).map(|_| rng.f32() - 0.4)));
            let (vectors, message) = (Vec::from_iter((0..8).map(|_| draw())), draw());
            for pull in [0.0, USUAL_PULL] {
                let pulled_gap = |example: usize| {
                    let intent = [0..1, 1..5, 5..8].into_iter().find(|own| own.contains(&example)).unwrap();
                    let center =
                        unit(Vec::from_iter((0..32).map(|at| intent.clone().map(|own| vectors[own][at]).sum())));
                    let weight = (pull * gap(&vectors[example], &message)) as f32;
                    gap(&unit(Vec::from_iter((0..32).map(|at| vectors[example][at] + weight * center[at]))), &message)
                };
                let least = (0..8).map(pulled_gap).fold(2.0, f64::min);
                let examples = Examples::new(&vectors, [1, 4, 3].into_iter(), pull, cpu.kernels());
                let found = examples.near(&message, cpu.kernels());
                assert!(pulled_gap(found.nearest) < least + 1e-5, "{seed}");
                assert!((found.similarity - (1.0 - least / 2.0)).abs() < 1e-5, "{seed}");
                assert!(vectors.iter().all(|own| examples.near(own, cpu.kernels()).similarity > 0.998), "{seed}");
            }
        }
    }
}
