//! A model's tensors, its memory and what fusion does to its graph.

use std::collections::BTreeMap;

use hone_graph::{Format, Fusion, KvType, Plan, WeightInfo};
use hone_io::bytes_text;
use hone_models::{Checkpoint, Task};
use hone_report::table;
use serde_json::{Value, json};

use crate::Result;
use crate::terminal::{print, print_json};

struct Inspection {
    model: Checkpoint,
    tensors: Vec<WeightInfo>,
    /// Before and after fusion.
    plans: [Plan; 2],
}

pub(super) fn show(model: Checkpoint, as_json: bool) -> Result {
    let plans = [Fusion::Off, Fusion::On].map(|fusion| Plan::new(model.graph.clone(), fusion, Format::takes_int8));
    let inspection = Inspection { tensors: model.tensor_list()?, plans, model };
    Ok(if as_json { print_json(&inspection.to_json()) } else { print(inspection.to_text()) }?)
}

fn op_counts(plan: &Plan) -> BTreeMap<&'static str, usize> {
    let mut counts = BTreeMap::new();
    plan.graph.nodes.iter().for_each(|node| *counts.entry(node.op.name()).or_default() += 1);
    counts
}

fn size(bytes: usize) -> String {
    bytes_text(bytes as u64)
}

impl Inspection {
    fn parameters(&self) -> usize {
        self.model.graph.weights.iter().map(|weight| weight.shape.values()).sum()
    }

    fn bytes(&self) -> usize {
        self.tensors.iter().map(WeightInfo::bytes).sum()
    }

    /// Each type with its number of tensors and their bytes.
    fn types(&self) -> impl Iterator<Item = (Format, usize, usize)> {
        let of_format = |format| self.tensors.iter().filter(move |tensor| tensor.format == format);
        let totals = Format::ALL.map(|f| (f, of_format(f).count(), of_format(f).map(WeightInfo::bytes).sum()));
        totals.into_iter().filter(|(_, count, _)| *count > 0)
    }

    fn to_json(&self) -> Value {
        let Self { model, tensors, plans } = self;
        let tensor = |t: &WeightInfo| json!({"name": t.name, "type": t.format.name(), "shape": t.shape.dims(), "bytes": t.bytes()});
        let types =
            self.types().map(|(format, count, bytes)| (format.name(), json!({"tensors": count, "bytes": bytes})));
        let [before, after] = plans.each_ref().map(|plan| {
            json!({
                "ops": plan.graph.nodes.len(),
                "ops_by_kind": op_counts(plan),
                "intermediate_bytes_per_token": plan.intermediate_bytes(),
                "buffer_bytes_per_token": plan.scratch_bytes(1, 1),
            })
        });
        json!({
            "model": model.name,
            "architecture": model.architecture,
            "task": model.task.name(),
            "parameters": self.parameters(),
            "bytes": self.bytes(),
            "layers": model.graph.blocks(),
            "context": model.context,
            "vocabulary": model.vocabulary(),
            "has_chat_template": model.codec.can_chat(),
            "stop_tokens": model.codec.stop_tokens,
            "kv_type": KvType::default().name(),
            "kv_bytes_per_token": model.graph.kv_bytes_per_token(KvType::default()),
            "state_bytes": model.graph.state_bytes(),
            "sampling": model.generation,
            "labels": model.labels.names,
            "fusion": {"before": before, "after": after},
            "types": types.collect::<Value>(),
            "tensors": tensors.iter().map(tensor).collect::<Value>(),
        })
    }

    /// The long list comes first, so that the summary is what stays on the screen.
    fn to_text(&self) -> String {
        let Self { model, tensors, plans } = self;
        let shape = |t: &WeightInfo| t.shape.dims().iter().map(usize::to_string).collect::<Vec<_>>().join(" × ");
        let tensors: Vec<_> =
            tensors.iter().map(|t| [t.name.clone(), t.format.to_string(), shape(t), size(t.bytes())]).collect();
        let types: Vec<_> =
            self.types().map(|(format, count, bytes)| [format.to_string(), count.to_string(), size(bytes)]).collect();

        let row = |label: &str, cell: &dyn Fn(&Plan) -> String| [label.to_owned(), cell(&plans[0]), cell(&plans[1])];
        let kinds: BTreeMap<_, _> = plans.iter().flat_map(op_counts).collect();
        let count = |kind, plan: &Plan| op_counts(plan).get(kind).unwrap_or(&0).to_string();
        let mut fusion = vec![row("ops", &|plan| plan.graph.nodes.len().to_string())];
        fusion.extend(kinds.keys().map(|kind| row(&format!("  {kind}"), &|plan| count(kind, plan))));
        fusion.push(row("intermediate bytes per token", &|plan| size(plan.intermediate_bytes())));
        fusion.push(row("  in buffers of", &|plan| size(plan.scratch_bytes(1, 1))));

        let kv_bytes = model.graph.kv_bytes_per_token(KvType::default());
        let stops: Vec<_> =
            model.codec.stop_tokens.iter().filter_map(|&id| model.codec.tokenizer.token_text(id)).collect();
        let (bits, full) = (8.0 * self.bytes() as f64 / self.parameters() as f64, size(kv_bytes * model.context));
        let mut facts = vec![
            ("architecture", format!("{}, {} layers", model.architecture, model.graph.blocks())),
            ("task", model.task.name().to_owned()),
            ("parameters", self.parameters().to_string()),
            ("weights", format!("{}, {bits:.2} bits each", size(self.bytes()))),
            ("vocabulary", model.vocabulary().to_string()),
            ("context", model.context.to_string()),
        ];
        facts.extend(match model.task {
            Task::Generate => vec![
                (
                    "KV cache",
                    format!("{kv_bytes} bytes per token as {}; {full} at full context", KvType::default().name()),
                ),
                ("chat template", if model.codec.can_chat() { "yes" } else { "none" }.to_owned()),
                ("stop tokens", stops.join(" ")),
            ],
            Task::Transcribe => {
                vec![("languages", model.hearing.as_ref().map_or(0, |own| own.languages.len()).max(1).to_string())]
            }
            Task::Embed => vec![("pooling", model.embedding.pooling.name().to_owned())],
            Task::ClassifyText | Task::ClassifyTokens => {
                vec![("labels", format!("{:.200}", model.labels.names.join(" ")))]
            }
        });
        facts.extend(
            (model.graph.state_bytes() > 0)
                .then(|| ("recurrent state", format!("{} for each sequence", size(model.graph.state_bytes())))),
        );
        facts.extend(model.vision.as_ref().map(|vision| {
            let bytes = vision.graphs().map(|graph| graph.weight_bytes() as usize).sum();
            ("vision", format!("{} more, for squares of {} pixels", size(bytes), vision.side))
        }));
        let facts: Vec<_> = facts.into_iter().map(|(key, value)| [key.to_owned(), value]).collect();
        [
            table(["tensor", "type", "shape", "bytes"], 2, &tensors),
            table(["type", "tensors", "bytes"], 1, &types),
            table(["", "before fusion", "after fusion"], 1, &fusion),
            table(["model", &model.name], 2, &facts),
        ]
        .join("\n")
    }
}
