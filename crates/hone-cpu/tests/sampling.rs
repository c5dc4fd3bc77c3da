use fastrand::Rng;
use hone_cpu::Cpu;
use hone_graph::{Buffer, Device, Draw, Nudge, Query, Sampling, Steering};

fn draw_many(logits: &[f32], sampling: Sampling, count: usize) -> Vec<Option<u32>> {
    let draws: Vec<_> =
        (0..count).map(|position| Draw { row: 0, sampling, position, steering: Steering::default() }).collect();
    Cpu::new(2).unwrap().sample(&Buffer::new(logits.to_vec()), logits.len(), &draws).unwrap()
}

/// Temperature, then top-k, then top-p, then min-p, by a full sort.
fn probabilities(logits: &[f32], Sampling { temperature, top_k, top_p, min_p, .. }: Sampling) -> Vec<f64> {
    let mut ranked: Vec<_> = logits.iter().map(|&logit| f64::from(logit / temperature).exp()).enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked.truncate(if top_k == 0 { logits.len() } else { top_k });
    let (total, mut held) = (ranked.iter().map(|token| token.1).sum::<f64>(), 0.0);
    let (mut kept, floor) = (vec![0.0; logits.len()], f64::from(min_p) * ranked[0].1);
    for (token, weight) in ranked {
        if held < f64::from(top_p) * total && weight >= floor {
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
    for (temperature, top_k, top_p, min_p) in [
        (1.0, 0, 1.0, 0.0),
        (0.4, 0, 1.0, 0.0),
        (2.0, 7, 1.0, 0.0),
        (1.0, 0, 0.6, 0.0),
        (1.5, 20, 0.5, 0.0),
        (1.0, 999, 1e-6, 0.0),
        (1.3, 0, 1.0, 0.2),
        (1.0, 30, 0.9, 0.5),
    ] {
        let sampling = Sampling { temperature, top_k, top_p, min_p, seed: rng.u64(..) };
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

#[test]
fn steering_moves_and_masks_tokens_and_logprobs_rank_them() {
    let (cpu, logits) = (Cpu::new(1).unwrap(), Buffer::new([0.1f32, 0.2, 0.3, 0.4].map(|p| p.ln() + 2.0).to_vec()));
    let choose = |steering| {
        cpu.sample(&logits, 4, &[Draw { row: 0, sampling: Sampling::GREEDY, position: 0, steering }]).unwrap()[0]
    };
    let nudged =
        |token, bias, factor, penalty| Steering { nudges: vec![Nudge { token, bias, factor, penalty }], allowed: None };
    let steerings =
        [nudged(0, 1.4, 1.0, 0.0), nudged(0, 1.3, 1.0, 0.0), nudged(3, 0.0, 1.4, 0.0), nudged(3, 0.0, 1.0, 0.3)];
    assert_eq!(steerings.map(choose), [0, 3, 2, 2].map(Some));
    assert_eq!(choose(Steering { allowed: Some(vec![0b0011]), ..nudged(3, 100.0, 1.0, 0.0) }), Some(1));

    let found = cpu.logprobs(&logits, 4, &[Query { token: 1, top: 2, ..Query::default() }]).unwrap().remove(0).unwrap();
    assert_eq!((found.rank, found.top[0].0, found.top[1].0, found.top.len()), (3, 3, 2, 2));
    assert!((found.logprob - 0.2f32.ln()).abs() < 1e-6 && (found.top[0].1 - 0.4f32.ln()).abs() < 1e-6);
}
