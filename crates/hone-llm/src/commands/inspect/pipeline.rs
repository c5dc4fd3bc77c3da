//! A diffusion model's parts, and what it draws unless told otherwise.

use hone_io::bytes_text;
use hone_media::drawing::usual_sampling;
use hone_models::diffusion::Pipeline;
use hone_report::table;
use serde_json::{Value, json};

use crate::Result;
use crate::terminal::{print, print_json};

pub(super) fn show(pipeline: &Pipeline, as_json: bool) -> Result {
    let parts =
        pipeline.parts()?.into_iter().map(|(name, own)| (name, own.graph.values_held(), own.graph.weight_bytes()));
    let (parts, [height, width]) = (Vec::from_iter(parts), pipeline.sides());
    let (parameters, bytes) = parts.iter().fold((0, 0), |all, own| (all.0 + own.1, all.1 + own.2));
    let ((sampler, steps, guidance), prediction) = (usual_sampling(pipeline), pipeline.noising.prediction.name());
    let (context, loras) =
        (pipeline.text.as_ref().map(|own| own.context), Vec::from_iter(pipeline.loras.iter().map(|own| &own.0[..])));
    if as_json {
        let part = |&(name, parameters, bytes): &(&str, usize, u64)| json!({"name": name, "parameters": parameters, "bytes": bytes});
        return Ok(print_json(&json!({
            "model": pipeline.name, "task": "draw", "parameters": parameters, "bytes": bytes,
            "parts": Value::from_iter(parts.iter().map(part)), "loras": loras,
            "base": (!loras.is_empty()).then_some(&pipeline.location),
            "context": context, "labels": pipeline.classes.as_ref().map_or(&[][..], |own| &own.names),
            "width": width, "height": height, "prediction": prediction,
            "sampling": {"sampler": sampler.name(), "steps": steps, "guidance": guidance},
        }))?);
    }
    let classes = pipeline.classes.as_ref().map(|own| format!("a class: {}", own.listed()));
    let prompt = context.map(|tokens| format!("a text of up to {tokens} tokens")).or(classes);
    let mut facts = vec![
        ("task", "draw".into()),
        ("parameters", parameters.to_string()),
        ("weights", bytes_text(bytes)),
        ("prompt", prompt.unwrap_or("none".into())),
        ("size", format!("{width}x{height}, or multiples of {}", pipeline.side_step())),
        ("predicts", prediction.into()),
        ("sampling", format!("{steps} {} step(s), at guidance {guidance}", sampler.name())),
    ];
    facts.extend(loras.iter().map(|&name| ("LoRA", format!("{name}, on {}", pipeline.location))));
    let facts = Vec::from_iter(facts.into_iter().map(|(key, value)| [key.to_owned(), value]));
    let parts = Vec::from_iter(parts.iter().map(|own| [own.0.to_owned(), own.1.to_string(), bytes_text(own.2)]));
    Ok(print(table(["part", "parameters", "bytes"], 1, &parts) + "\n" + &table(["model", &pipeline.name], 2, &facts))?)
}
