use fastrand::Rng;
use hone_train::losses::{contrast, likelihood};

use crate::*;

/// Some start alike, some are the same, and one is the start of another.
fn related(model: &Checkpoint, rng: &mut Rng) -> Vec<Sequence> {
    let mut lists: Vec<Vec<u32>> = vec![(0..40).map(|_| rng.u32(3..280)).collect()];
    for _ in 0..7 {
        let relative = &lists[rng.usize(..lists.len())];
        let mut tokens = relative[..rng.usize(..=relative.len())].to_vec();
        tokens.extend((0..rng.usize(..3) * 20).map(|_| rng.u32(3..280)));
        tokens.resize(tokens.len().max(PROMPT_LEN + 1), 5);
        lists.push(tokens);
    }
    lists.iter().map(|tokens| replying(model, tokens)).collect()
}

fn learnt(
    model: &Checkpoint,
    sequences: &[Sequence],
    threads: usize,
    change: impl Fn(&mut Blueprint),
) -> (f64, Vec<f32>) {
    let mut blueprint = Blueprint::new(model, Outputs::Logprobs, false, None, &*cpu(1)).unwrap();
    change(&mut blueprint);
    let (mut learner, tokens) =
        (blueprint.load(model, &cpu(threads)).unwrap(), sequences.iter().map(|own| own.scored.len()).sum());
    let loss = learner.learn(&Vec::from_iter(sequences), 1, &mut |_, own| likelihood(&own[0], tokens)).unwrap();
    (loss, gradients_of(&learner).concat())
}

#[test]
fn packing_threads_and_checkpointing_change_no_gradient() {
    let mut rng = Rng::with_seed(1);
    for name in ["smol", "mistral", "gemma4", "gemma4_moe", "qwen3_5", "lfm2", "gpt2", "phi3", "flan"] {
        let scratch = tempfile::tempdir().unwrap();
        let with_adapter = ["smol", "gemma4", "flan"].contains(&name).then(|| adapted(name, scratch.path()));
        for model in with_adapter.into_iter().chain([open(name, scratch.path())]) {
            let sequences = related(&model, &mut rng);
            let (loss, packed) = learnt(&model, &sequences, 2, |_| ());
            assert!(packed == learnt(&model, &sequences, 3, |_| ()).1, "{name} on other threads");
            for bytes in [0, 1_000_000] {
                assert!(
                    packed == learnt(&model, &sequences, 2, |own| own.keeping.bytes = bytes).1,
                    "{name} in {bytes} bytes"
                );
            }
            for (units, tokens) in [(1, 1000), (3, 1000), (8, 70)] {
                let (apart, found) = learnt(&model, &sequences, 2, |own| {
                    own.packing = Packing { units, tokens, shares_prefixes: own.packing.shares_prefixes && units > 1 }
                });
                assert!(
                    apart == loss && distance(&found, &packed) < 2e-5 * length(&packed),
                    "{name}, {units} at once: {apart} and {loss}"
                );
            }
            let rounded =
                distance(&learnt(&model, &sequences, 2, |own| own.keeping.as_bf16 = true).1, &packed) / length(&packed);
            assert!((1e-5..0.05).contains(&rounded), "{name} as BF16: {rounded}");
        }
    }
}

#[test]
fn logits_that_come_in_several_runs_give_the_same_gradient() {
    let scratch = tempfile::tempdir().unwrap();
    let model = open("gemma4", scratch.path());
    let sequences: Vec<_> = (0..3).map(|shift| replying(&model, &token_lists()[2][shift..])).collect();
    assert!(
        sequences.iter().map(|own| own.scored.len()).sum::<usize>()
            > hone_graph::Head::rows_at_once(model.vocabulary(), hone_graph::HOST_STEP_TOKENS)
    );
    let [together, apart] = [3, 1].map(|units| learnt(&model, &sequences, 2, |own| own.packing.units = units).1);
    assert!(distance(&together, &apart) < 2e-5 * length(&apart));
}

#[test]
fn a_contrastive_batch_that_fills_several_packs_keeps_all_its_negatives() {
    let (scratch, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(2));
    let model = open("bert", scratch.path());
    let sequences: Vec<_> = related(&model, &mut rng)
        .into_iter()
        .map(|own| Sequence { tokens: own.tokens, ..Sequence::default() })
        .collect();
    let [together, apart] = [8, 3].map(|units| {
        let mut learner = learner(&model, Outputs::Pooled);
        learner.blueprint.packing.units = units;
        let loss = learner
            .learn(&Vec::from_iter(&sequences), 8, &mut |_, own| contrast(own, 3, &[0, 1, 2, 0, 1, 2, 3, 4], 0.1))
            .unwrap();
        (loss, gradients_of(&learner).concat())
    });
    assert!(together.0 == apart.0 && distance(&together.1, &apart.1) < 1e-4 * length(&apart.1));
}
