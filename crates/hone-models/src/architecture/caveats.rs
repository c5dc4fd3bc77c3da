//! Settings that a GGUF file records for hone, and that llama.cpp does not follow.

use super::{GEMMA3, GPT2, Keys, LFM2, Mixer, Settings};
use crate::Tensors;
use crate::gguf::Metadata;

/// Each is a sentence for whoever is about to run the file there.
pub(crate) fn llama_cpp_caveats(settings: &Settings, metadata: &Metadata, tensors: &Tensors) -> Vec<String> {
    let (name, mut ignored) = (settings.architecture.name, Vec::new());
    let keys = Keys { metadata, architecture: name };
    let has_window =
        settings.layers.iter().any(|layer| matches!(&layer.mixer, Mixer::Attention(heads) if heads.is_local));
    let window =
        keys.whole("attention.sliding_window").ok().flatten().filter(|&window| has_window && window < settings.context);
    if let Some(window) = window.filter(|_| !settings.architecture.has_local_rotary && name != LFM2.name) {
        ignored.push(format!("the sliding window, which matters beyond {window} tokens"));
    }
    let yarn = ["beta_fast", "beta_slow", "truncate"].iter().any(|key| keys.has(&format!("rope.scaling.yarn_{key}")));
    for (applies, what) in [
        (yarn, "this model's own YaRN ramp"),
        (keys.has("rope.layers"), "this model's own choice of layers without positions"),
        (keys.has("attention.scale") && [GEMMA3.name, GPT2.name].contains(&name), "this model's own attention scale"),
        (keys.has("hidden_activation"), "this model's own activation"),
        (
            settings.experts.is_some_and(|experts| !experts.renormalizes),
            "that the experts' shares are not renormalized",
        ),
    ] {
        ignored.extend(applies.then(|| what.to_owned()));
    }
    let mut caveats: Vec<_> =
        ignored.iter().map(|what| format!("llama.cpp ignores {what}, so its results will differ.")).collect();
    let is_dense = |block| !tensors.contains(&format!("blk.{block}.ffn_gate_inp.weight"));
    if settings.experts.is_some() && (0..settings.layers.len()).any(is_dense) {
        caveats.push("llama.cpp cannot load this file, since only some of its layers have experts.".into());
    }
    caveats
}
