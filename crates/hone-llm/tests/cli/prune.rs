use hone_testkit::TinyModel;
use serde_json::{Value, json};

use crate::{Scratch, after, kl};

const JOB: &str = "prune model --calibration text.txt --calibration-tokens 2048 --overwrite -o out";

#[test]
fn what_the_model_does_not_use_is_what_goes() {
    let mut model = TinyModel::named("smol");
    for layer in 0..3 {
        // The middle layer adds nothing, and nor do the first group of heads and each third neuron.
        let heads = model.tensor(&format!("model.layers.{layer}.self_attn.o_proj.weight"));
        heads.iter_mut().enumerate().filter(|(at, _)| layer == 1 || at % 64 < 32).for_each(|(_, x)| *x = 0.0);
        let neurons = model.tensor(&format!("model.layers.{layer}.mlp.down_proj.weight"));
        neurons.iter_mut().enumerate().filter(|(at, _)| layer == 1 || at % 3 == 1).for_each(|(_, x)| *x = 0.0);
    }
    let scratch = Scratch::with(&model);
    let report = scratch.json(&format!("{JOB} --layers 2 --heads 2 --ffn 64"));
    assert!(kl(&report) < 1e-4, "{}", kl(&report));
    assert_eq!(report["provenance"]["settings"]["kept_layers"], json!([0, 2]));
    let config: Value = serde_json::from_slice(&scratch.read("out/config.json")).unwrap();
    let keys = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"];
    assert_eq!(keys.map(|key| config[key].as_u64().unwrap()), [2, 2, 1, 16, 64]);
    assert_eq!(after(&report, "bytes"), scratch.read("out/model.safetensors").len() as f64);
}

#[test]
fn each_family_gives_a_smaller_checkpoint_that_runs() {
    let all = "--layers 1 --ffn 64 --heads 2";
    let (some, layers) = ("--layers 1 --ffn 64", "--layers 1");
    for (name, what) in [
        ("qwen2", all),
        ("gemma3", all),
        ("smollm3", all),
        ("phi3", some),
        ("gpt2", some),
        ("lfm2", some),
        ("qwen3_5", some),
        ("qwen3_moe", layers),
    ] {
        let scratch = Scratch::with(&TinyModel::named(name));
        let [before, after] = crate::tune::change(&scratch.json(&format!("{JOB} {what}")), "weights");
        assert!(after < before, "{name}");
    }
}

#[test]
fn sparsegpt_beats_magnitude_and_owns_up_to_gaining_no_speed() {
    let scratch = Scratch::new();
    for sparsity in ["2:4", "50%"] {
        let fitted = scratch.json(&format!("{JOB} --sparsity {sparsity}"));
        let plain = scratch.json(&format!(
            "prune model --calibration text.txt --sparsity {sparsity} --method magnitude --overwrite -o out"
        ));
        assert!(kl(&fitted) < 0.8 * kl(&plain) && fitted["notes"].to_string().contains("gains no speed"));
    }
}

#[test]
fn what_cannot_be_pruned_is_refused_first() {
    let scratch = Scratch::new();
    for (options, cause) in [
        ("--layers 3", "below the 3"),
        ("--ffn 96", "below the 96"),
        ("--heads 3", "one of 2"),
        ("--sparsity 1", "2:4"),
        ("--layers 1 --method magnitude", "--sparsity"),
        ("--ffn 30 --sparsity 2:4", "multiple of 4"),
    ] {
        scratch.assert_refused(&format!("{JOB} {options}"), 2, cause);
    }
    scratch.assert_refused("prune model --layers 1 -o model", 1, "never overwritten");
    Scratch::with(&TinyModel::named("gpt2")).assert_refused(&format!("{JOB} --heads 2"), 1, "removing heads");
    Scratch::with(&TinyModel::named("mixtral")).assert_refused(&format!("{JOB} --ffn 32"), 1, "experts");
}
