//! Writes compressed-tensors checkpoints, which vLLM and `transformers` load.

use std::collections::HashMap;
use std::path::Path;

use hone_graph::{Format, Levels, Shape, WeightInfo};
use safetensors::Dtype;
use serde_json::{Value as Json, json};

use crate::architecture::Settings;
use crate::family::{Change, Naming};
use crate::safetensors::Entry;
use crate::tensors::Tensor;
use crate::{Checkpoint, Error, Result, Tensors, head_of, stays_float};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    /// With a step for each `group` columns of a row.
    W4A16 {
        group: usize,
    },
    /// This and the next have a step for each row, and one for each matrix's input.
    W8A8,
    Fp8,
}

impl Compression {
    pub fn name(self) -> &'static str {
        match self {
            Self::W4A16 { .. } => "W4A16",
            Self::W8A8 => "W8A8",
            Self::Fp8 => "FP8",
        }
    }

    pub fn levels(self) -> Levels {
        match self {
            Self::W4A16 { .. } => Levels::Whole(-8.0, 7.0),
            Self::W8A8 => Levels::Whole(-128.0, 127.0),
            Self::Fp8 => Levels::Fp8,
        }
    }

    /// How many values of a row share a step.
    pub fn group(self, columns: usize) -> usize {
        if let Self::W4A16 { group } = self { group } else { columns }
    }

    fn codes(self, levels: impl Iterator<Item = f32>) -> Vec<u8> {
        match self {
            Self::W4A16 { .. } => {
                let codes: Vec<_> = levels.map(|level| (level + 8.0) as u8).collect();
                codes.as_chunks().0.iter().map(|[low, high]| low | high << 4).collect()
            }
            Self::W8A8 => levels.map(|level| level as i8 as u8).collect(),
            Self::Fp8 => {
                let code = |bits: u16| (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8;
                levels.map(|level| code(half::f16::from_f32(level / 256.0).to_bits())).collect()
            }
        }
    }
}

/// How a model's matrices were rounded. Their values are their steps times levels.
pub struct Compressed {
    pub compression: Compression,
    /// The float format that holds every step exactly.
    pub step_format: Format,
    /// By the name of a matrix. One that has none stays as it is.
    pub steps: HashMap<String, Vec<f32>>,
    /// With `None`, each token finds its own as it runs.
    pub input_steps: HashMap<String, Option<f32>>,
}

impl Compressed {
    pub(crate) fn entries(
        &self,
        name: &str,
        naming: &Naming,
        settings: &Settings,
        tensors: &Tensors,
    ) -> Result<Vec<Entry>> {
        let (compression, dims, steps) = (self.compression, tensors.get(name)?.dims.clone(), self.steps[name].clone());
        let (&[rows, columns], mut spread) = (&dims[..], tensors.clone()) else { unreachable!("it is a matrix") };
        let group = compression.group(columns);
        // With a step for each value, the steps go through the same rearrangement as the values.
        let of_rows =
            move |rows: std::ops::Range<usize>| (rows.start * columns..rows.end * columns).map(move |at| at / group);
        let each = Tensor::of_floats(Format::F32, dims, move |rows| Ok(of_rows(rows).map(|at| steps[at]).collect()));
        spread.by_name.insert(name.to_owned(), each);
        let [values, steps] = [tensors, &spread].map(|tensors| naming.in_folder(settings, name, tensors));
        let ((folder_name, values), steps) = (values?.remove(0), steps?.remove(0).1);
        let (named, own_steps) =
            (|part: &str| format!("{}{part}", folder_name.trim_end_matches("weight")), steps.clone());
        let codes = Box::new(move || {
            let (values, steps) = (values.floats(0..rows)?, own_steps.floats(0..rows)?);
            Ok(compression
                .codes(values.iter().zip(steps).map(|(value, step)| compression.levels().nearest(value / step))))
        });
        let scales = Tensor::of_floats(self.step_format, vec![rows, columns / group], move |rows| {
            Ok(steps.floats(rows)?.into_iter().step_by(group).collect())
        });
        let input = self
            .input_steps
            .get(name)
            .copied()
            .flatten()
            .map(|step| Tensor::holding(self.step_format, vec![1], vec![step]));
        let mut entries = vec![Entry::of_floats((named("weight_scale"), scales))];
        entries.extend(input.map(|step| Entry::of_floats((named("input_scale"), step))));
        let (part, dtype, width) = match compression {
            Compression::W4A16 { .. } => ("weight_packed", Dtype::I32, columns / 8),
            Compression::W8A8 => ("weight", Dtype::I8, columns),
            Compression::Fp8 => ("weight", Dtype::F8_E4M3, columns),
        };
        entries.push(Entry { name: named(part), dtype, dims: vec![rows, width], bytes: codes });
        if dtype == Dtype::I32 {
            let bytes = Box::new(move || Ok([rows, columns].map(|len| (len as i64).to_le_bytes()).concat()));
            entries.push(Entry { name: named("weight_shape"), dtype: Dtype::I64, dims: vec![2], bytes });
        }
        Ok(entries)
    }

    /// The `quantization_config`.
    pub(crate) fn config(&self, model: &Checkpoint) -> Result<Json> {
        let (format, bits, kind) = match self.compression {
            Compression::W4A16 { .. } => ("pack-quantized", 4, "int"),
            Compression::W8A8 => ("int-quantized", 8, "int"),
            Compression::Fp8 => ("float-quantized", 8, "float"),
        };
        let rule = |strategy: &str, group: Option<usize>| json!({"num_bits": bits, "type": kind, "symmetric": true, "strategy": strategy, "group_size": group, "dynamic": strategy == "token"});
        let (naming, [mut fixed, mut by_token, mut ignored]) = (model.naming()?, [(); 3].map(|()| Vec::new()));
        let matrices = model.graph.adaptable().into_iter().map(|id| model.graph.weight(id));
        for WeightInfo { name, .. } in matrices.filter(|own| Some(*own) != head_of(&model.graph)) {
            let list = match self.input_steps.get(name) {
                _ if !self.steps.contains_key(name) => &mut ignored,
                Some(None) => &mut by_token,
                _ => &mut fixed,
            };
            list.push(naming.folder_name(name, &model.tensors)?.trim_end_matches(".weight").to_owned());
        }
        ignored.push("lm_head".into());
        let groups = match self.compression {
            Compression::W4A16 { group } => vec![(vec!["Linear".into()], rule("group", Some(group)), Json::Null)],
            // By name, since a rule for a whole class would come before one for the parts of a fused layer.
            _ => [(fixed, "tensor"), (by_token, "token")]
                .map(|(names, own)| (names, rule("channel", None), rule(own, None)))
                .into(),
        };
        let group = |(at, (targets, weights, inputs))| {
            (format!("group_{at}"), json!({"targets": targets, "weights": weights, "input_activations": inputs}))
        };
        let groups = Json::from_iter(groups.into_iter().filter(|(names, ..)| !names.is_empty()).enumerate().map(group));
        Ok(json!({
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignored,
        }))
    }
}

impl Checkpoint {
    /// The matrices that a compressed-tensors copy would round, unless there can be no such copy.
    pub fn compressible(&self) -> Result<Vec<&WeightInfo>> {
        let (naming, settings) = (self.naming()?, self.body.settings(&self.tensors)?);
        let matrices = self.graph.adaptable().into_iter().map(|id| self.graph.weight(id));
        let matrices: Vec<_> = matrices.filter(|own| !stays_float(own) && Some(*own) != head_of(&self.graph)).collect();
        let is_turned = |own: &&WeightInfo| {
            naming.changes(&settings, &own.name).iter().any(|change| matches!(change, Change::Transposed))
        };
        let kind = match &self.body.origin {
            None => "a GGUF file",
            Some(origin) if origin.mapped.is_multimodal => "a multimodal model",
            _ if self.graph.weights.iter().any(|own| matches!(own.shape, Shape::Stack { .. })) => {
                "a mixture of experts"
            }
            _ if matrices.iter().any(is_turned) => "a model of Conv1D layers",
            _ => return Ok(matrices),
        };
        Err(Error::Unsupported(format!("compressed-tensors from {kind}, as {} is,", self.name)))
    }

    /// The longest run of a matrix's columns that stay together in a folder.
    pub fn column_run(&self, weight: &WeightInfo) -> Result<usize> {
        let changes = self.naming()?.changes(&self.body.settings(&self.tensors)?, &weight.name);
        let runs = changes
            .iter()
            .filter_map(|change| if let Change::Columns { run, .. } = change { Some(*run) } else { None });
        Ok(runs.min().unwrap_or(weight.shape.columns()))
    }

    pub fn write_compressed(&self, folder: &Path, compressed: &Compressed) -> Result<()> {
        self.write_folder_as(folder, Some(compressed))
    }
}
