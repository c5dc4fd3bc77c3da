use fastrand::Rng;
use hone_testkit::fixture;
use hone_train::losses::*;

use crate::*;

#[test]
fn grpo_and_ppo_match_pytorch_on_fixed_rollouts() {
    let (scratch, case) = (tempfile::tempdir().unwrap(), &fixture("training")["policy"]);
    let (model, rewards) =
        (adapted("smol", scratch.path()), Vec::from_iter(floats(&case["rewards"]).into_iter().map(f64::from)));
    let sequences: Vec<_> = (0..6).map(|at| replying(&model, &hone_testkit::ids(&case["replies"][at]))).collect();
    let rollout = |at: usize| {
        let [logprobs, reference, estimates] = ["old", "reference", "estimates"].map(|name| floats(&case[name][at]));
        Rollout { logprobs, reference, estimates, ..Rollout::default() }
    };
    let tokens = sequences.iter().map(|own| own.scored.len()).sum();
    let check = |name: &str, loss: &mut dyn FnMut(usize, &[Reading]) -> Loss| {
        let mut learner = learner(&model, Outputs::Logprobs);
        learner.blueprint.temperature = 0.7;
        let found = [
            learner.learn(&Vec::from_iter(&sequences), 1, loss).unwrap() as f32,
            length(&gradients_of(&learner).concat()),
        ];
        assert!(
            found.iter().zip(floats(&case[name])).all(|(a, b)| (a - b).abs() < 1e-4 * b.abs().max(1.0)),
            "{name}: {found:?}"
        );
    };
    let advantages: Vec<_> = rewards.chunks(3).flat_map(group_advantages).collect();
    check("grpo", &mut |at, own| {
        grpo(
            &own[0],
            &Rollout { advantages: vec![advantages[at]; own[0].logprobs.len()], ..rollout(at) },
            0.2,
            0.05,
            tokens,
        )
    });

    let mut rollouts: Vec<_> = (0..6).map(rollout).collect();
    estimate_advantages(&mut rollouts, &rewards, 0.05);
    check("ppo", &mut |at, own| {
        let loss = ppo(&Reading { values: floats(&case["values"][at]), ..own[0].clone() }, &rollouts[at], 0.2, tokens);
        assert!(distance(&loss.1[0].values, &floats(&case["value_gradients"][at])) < 1e-6);
        loss
    });
}

#[test]
fn equal_rewards_give_no_advantage() {
    assert_eq!(group_advantages(&[0.1; 7]), [0.0; 7]);
}

#[test]
fn each_loss_gives_its_own_slope() {
    let mut rng = Rng::with_seed(3);
    let mut numbers = |len: usize| Vec::from_iter((0..len).map(|_| 2.0 * rng.f32() - 1.0));
    type Function<'a> = &'a dyn Fn(&[Reading]) -> Loss;
    let cases: [(usize, Function<'_>); 6] = [
        (1, &|own| likelihood(&own[0], 9)),
        (2, &|own| dpo(own, [0.3, -0.2], 0.7, 3)),
        (2, &|own| ranking(own, 3)),
        (1, &|own| one_label(&own[0], 2, 3)),
        (1, &|own| several_labels(&own[0], &[0, 3], 3)),
        (7, &|own| contrast(own, 3, &[0, 1, 0, 0, 1, 0, 2], 0.5)),
    ];
    for (case, (count, loss)) in cases.into_iter().enumerate() {
        let readings: Vec<_> =
            (0..count).map(|_| Reading { logprobs: numbers(4), values: numbers(4), pooled: Vec::new() }).collect();
        for (which, slopes) in loss(&readings).1.into_iter().enumerate() {
            for at in 0..8 {
                let nudged = |step: f32| {
                    let mut readings = readings.clone();
                    let Reading { logprobs, values, .. } = &mut readings[which];
                    [logprobs, values][at / 4][at % 4] += step;
                    loss(&readings).0
                };
                let slope = [&slopes.logprobs, &slopes.values][at / 4].get(at % 4).copied().unwrap_or(0.0);
                assert!(((nudged(0.002) - nudged(-0.002)) / 0.004 - f64::from(slope)).abs() < 3e-4, "case {case}");
            }
        }
    }
}

#[test]
fn texts_of_one_class_are_not_each_others_negatives() {
    let readings = [[1.0, 0.0], [1.0, 0.1], [1.0, 0.2], [1.0, 0.3]]
        .map(|own| Reading { values: own.into(), ..Reading::default() });
    assert!(
        contrast(&readings, 2, &[0, 0, 0, 0], 0.05).0 == 0.0 && contrast(&readings, 2, &[0, 1, 0, 1], 0.05).0 > 0.1
    );
}

#[test]
fn built_in_checks_reward_what_they_say() {
    for (check, reply, has_stopped, answer, reward) in [
        ("exact", "The Paris.", true, "paris", 1.0),
        ("exact", "Paris, France", true, "paris", 0.0),
        ("contains", "Paris, France", true, "paris", 1.0),
        ("number", "3 + 4 makes 7.", true, "3 and 4\n#### 7", 1.0),
        ("number", "It is 4.", true, "3 and 4\n#### 7", 0.0),
        ("chrf", "a cat", true, "a cat", 1.0),
        ("2*json", " {\"a\": 1}", true, "", 2.0),
        ("json", "12", true, "", 0.0),
        ("-0.5*regex:a*b:c", "xb:c", true, "", -0.5),
        ("stops", "a", false, "", 0.0),
        ("words:4", "a b c", true, "", 0.75),
        ("max-words:3", "a b c", true, "", 1.0),
        ("max-words:3", "", true, "", 0.0),
    ] {
        assert_eq!(check.parse::<Check>().unwrap().reward(reply, has_stopped, answer), reward, "{check} of {reply}");
    }
    assert!(
        ["", "exact:1", "words", "words:0", "regex:(", "0*json", "nan*json"]
            .iter()
            .all(|check| check.parse::<Check>().is_err())
    );
}
