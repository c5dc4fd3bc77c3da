//! The types that llama.cpp's Q4_K_M gives a model, whose size is the budget when none is given.

use hone_graph::{Format, Graph, Shape};
use hone_models::{head_of, with_formats};

pub(crate) fn as_q4_k_m(graph: &Graph) -> Graph {
    let has_eight_experts = graph.weights.iter().any(|weight| matches!(weight.shape, Shape::Stack { count: 8, .. }));
    let is_favoured = |name: &str, role: &str| {
        let mut alike =
            graph.weights.iter().filter(|weight| weight.name.contains(role) && weight.name.ends_with(".weight"));
        let (count, at) = (alike.clone().count(), alike.position(|weight| weight.name == name).unwrap_or(0));
        at < count / 8 || at >= 7 * count / 8 || (at - count / 8) % 3 == 2
    };
    with_formats(graph, |weight| match weight.name.rsplit('.').nth(1).unwrap_or_default() {
        _ if Some(weight) == head_of(graph) => Format::Q6K,
        "attn_k" | "attn_v" if has_eight_experts => Format::Q8_0,
        "attn_output" if has_eight_experts => Format::Q5K,
        "attn_qkv" => Format::Q5K,
        role @ ("attn_v" | "ffn_down" | "ffn_down_exps") if is_favoured(&weight.name, role) => Format::Q6K,
        _ => Format::Q4K,
    })
}
