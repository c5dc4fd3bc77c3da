use fastrand::Rng;
use hone_cpu::Cpu;
use hone_graph::{Buffer, Device, Draw, Sampling};

fn draw_many(logits: &[f32], sampling: Sampling, count: usize) -> Vec<Option<u32>> {
    let draws: Vec<_> = (0..count).map(|position| Draw { sampling, position }).collect();
    Cpu::new(2).unwrap().sample(&Buffer::new(logits.repeat(count)), &draws).unwrap()
}

/// Temperature, then top-k, then top-p, by a full sort.
fn probabilities(logits: &[f32], Sampling { temperature, top_k, top_p, .. }: Sampling) -> Vec<f64> {
    let mut ranked: Vec<_> = logits.iter().map(|&logit| f64::from(logit / temperature).exp()).enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked.truncate(if top_k == 0 { logits.len() } else { top_k });
    let (total, mut held) = (ranked.iter().map(|token| token.1).sum::<f64>(), 0.0);
    let mut kept = vec![0.0; logits.len()];
    for (token, weight) in ranked {
        if held < f64::from(top_p) * total {
            (kept[token], held) = (weight, held + weight);
        }
    }
    kept.iter().map(|weight| weight / held).collect()
}

#[test]
fn draws_follow_the_filtered_distribution() {
    const DRAWS: usize = 20_000;
    let mut rng = Rng::with_seed(1);
    let logits: Vec<_> = (0..150).map(|_| rng.f32() * 8.0 - 4.0).collect();
    for (temperature, top_k, top_p) in
        [(1.0, 0, 1.0), (0.4, 0, 1.0), (2.0, 7, 1.0), (1.0, 0, 0.6), (1.5, 20, 0.5), (1.0, 999, 1e-6)]
    {
        let sampling = Sampling { temperature, top_k, top_p, seed: rng.u64(..) };
        let drawn = draw_many(&logits, sampling, DRAWS);
        for (token, expected) in (0..).zip(probabilities(&logits, sampling)) {
            let (count, mean) = (drawn.iter().filter(|&&id| id == Some(token)).count() as f64, expected * DRAWS as f64);
            let allowed = if expected == 0.0 { 0.0 } else { 4.5 * mean.sqrt() + 2.0 };
            assert!((count - mean).abs() <= allowed, "{sampling:?}: token {token} came {count} times, not {mean}");
        }
    }
}

#[test]
fn greedy_takes_the_first_largest_and_damaged_logits_give_nothing() {
    for temperature in [0.0, 1e-44] {
        assert_eq!(draw_many(&[1.0, 5.0, 5.0], Sampling { temperature, ..Sampling::GREEDY }, 1), [Some(1)]);
    }
    assert_eq!(draw_many(&[1.0, 5.0, 4.9], Sampling { temperature: 1e-30, ..Sampling::GREEDY }, 1), [Some(1)]);
    assert_eq!(draw_many(&[1.0, f32::NAN, 5.0], Sampling::GREEDY, 1), [None]);
}

#[test]
fn the_seed_decides_the_draws() {
    let with_seed = |seed| draw_many(&[0.0; 50], Sampling { temperature: 1.0, seed, ..Sampling::GREEDY }, 20);
    assert_eq!(with_seed(1), with_seed(1));
    assert_ne!(with_seed(1), with_seed(2));
    assert_ne!(with_seed(1)[1..], with_seed(2)[..19]);
}
