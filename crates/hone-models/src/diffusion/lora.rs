//! LoRA files, in the namings of `diffusers`, PEFT and kohya's trainer.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use hone_graph::{Format, LowRank, Op};
use hone_io::{IoContext, Progress};
use serde_json::{Value as Json, json};

use super::part::as_rows;
use super::{BASE, Network, Pipeline};
use crate::adapter::{keep_targets, new_pair};
use crate::safetensors::{self, Entry, Stored, StoredTensors};
use crate::save::write_json;
use crate::tensors::{Opened, Tensor};
use crate::{Error, Hub, Result};

pub(super) const WEIGHTS: &str = "pytorch_lora_weights.safetensors";
/// Raised when a field changes its meaning or goes; new fields do not raise it.
pub(super) const FORMAT_VERSION: u32 = 1;
const USUAL_TARGETS: [&str; 4] = ["to_q", "to_k", "to_v", "to_out.0"];
/// With underscores for dots: the endings of the down matrix, of the up matrix, and of the alpha.
const ENDINGS: [&[&str]; 3] = [
    &["_lora_A_weight", "_lora_down_weight", "_lora_linear_layer_down_weight"],
    &["_lora_B_weight", "_lora_up_weight", "_lora_linear_layer_up_weight"],
    &["_alpha"],
];
/// Each with whether it is the text encoder's.
const STARTS: [(&str, bool); 5] = [
    ("lora_unet_", false),
    ("lora_te_", true),
    ("unet_", false),
    ("text_encoder_", true),
    ("base_model_model_", false),
];

/// The one spelling of a module's path, since kohya's has lost its dots. With whether it is the text encoder's.
fn plain(path: &str) -> (bool, String) {
    let path = path.replace('.', "_");
    let (is_text, rest) = STARTS
        .iter()
        .find_map(|(start, is_text)| Some((*is_text, path.strip_prefix(start)?)))
        .unwrap_or((false, &path));
    let own = rest.trim_start_matches("text_model_").replace("_processor_", "_").replace("_to_out_0", "_to_out");
    (is_text, own)
}

/// What the newer files say of a module's alpha, among their notes.
fn noted_scale(notes: &Json, (is_text, module): &(bool, String), rank: f32) -> Option<f32> {
    let setting = |key: &str| &notes[format!("{}.{key}", if *is_text { "text_encoder" } else { "unet" })];
    let patterns = setting("alpha_pattern").as_object().into_iter().flatten();
    let own = patterns.filter(|(pattern, _)| module.ends_with(&plain(pattern).1)).map(|(_, alpha)| alpha).next();
    let alpha = own.unwrap_or(setting("lora_alpha")).as_f64()? as f32;
    Some(alpha / if *setting("use_rslora") == true { rank.sqrt() } else { rank })
}

impl Pipeline {
    /// Adds `scale` times a LoRA to its weights: a file, a folder, or a hub id with or without `:FILE`.
    pub fn with_lora(mut self, lora: &Path, scale: f32, hub: &Hub, progress: &dyn Progress) -> Result<Self> {
        let (path, name) = match lora
            .to_str()
            .filter(|own| !lora.exists() && (own.contains(':') || !own.ends_with(".safetensors")))
            .and_then(Hub::parse_id)
        {
            Some((id, file)) => {
                (hub.files(id, &[file.unwrap_or(WEIGHTS).to_owned()], progress)?.swap_remove(0), lora.as_os_str())
            }
            None => {
                (if lora.is_dir() { lora.join(WEIGHTS) } else { lora.to_owned() }, lora.file_name().unwrap_or_default())
            }
        };
        self.add_lora(&path, name.to_string_lossy().into_owned(), scale).map(|()| self)
    }

    pub(super) fn add_lora(&mut self, path: &Path, name: String, scale: f32) -> Result<()> {
        let unfit = |problem: String| Error::AdapterFit { adapter: name.clone(), model: self.name.clone(), problem };
        let (mut stored, mut modules) = (StoredTensors::new(), BTreeMap::<_, [Option<&Stored>; 3]>::new());
        let notes = safetensors::read_into(Opened::local(path)?, &mut stored)?;
        let notes =
            notes.get("lora_adapter_metadata").and_then(|own| serde_json::from_str(own).ok()).unwrap_or_default();
        for tensor in stored.values() {
            let own = tensor.name.replace('.', "_");
            let found = ENDINGS
                .iter()
                .enumerate()
                .find_map(|(at, all)| Some((at, all.iter().find_map(|end| own.strip_suffix(end))?)));
            let (at, module) =
                found.ok_or_else(|| Error::Unsupported(format!("the tensor {:?}, in a LoRA,", tensor.name)))?;
            modules.entry(plain(module)).or_default()[at] = Some(tensor);
        }
        let named = |path: &str, name: &String| Some((plain(path.strip_suffix(".weight")?), name.clone()));
        let mut known = HashMap::<_, _>::from_iter(self.stored.by_name.keys().filter_map(|name| named(name, name)));
        if let Some(text) = &self.text {
            let path = |name: &String| text.mapped.naming.folder_name(name, &text.tensors).ok();
            known.extend(
                text.tensors.by_name.keys().filter_map(|name| named(&format!("text_encoder.{}", path(name)?), name)),
            );
        }
        for (module, parts) in &modules {
            let (Some(target), [Some(down), Some(up), alpha]) = (known.get(module), parts) else {
                return Err(unfit(format!("it has {}, which is no whole pair for a layer of that model", module.1)));
            };
            let tensors = self.text.as_mut().filter(|_| module.0).map_or(&mut self.stored, |text| &mut text.tensors);
            let (down, up, weight) = (as_rows(down)?, as_rows(up)?, tensors.get(target)?.clone());
            if weight.dims != [up.rows(), down.columns()] || down.rows() != up.columns() {
                let found = [up.rows(), down.columns()];
                return Err(unfit(format!(
                    "its {} has the shape {found:?}, and the model's {:?}",
                    module.1, weight.dims
                )));
            }
            let rank = down.rows() as f32;
            let own =
                alpha.map(read_alpha).transpose()?.map(|alpha| alpha / rank).or(noted_scale(&notes, module, rank));
            let pair = [down.floats(0..down.rows())?, up.floats(0..up.rows())?];
            if !pair.iter().flatten().chain(&own).all(|value| value.is_finite()) {
                return Err(Error::NotFinite(format!("{} of {name}", module.1)));
            }
            tensors.by_name.insert(target.clone(), weight.with_change(pair, scale * own.unwrap_or(1.0)));
        }
        if modules.is_empty() {
            return Err(unfit("it has no tensors".into()));
        }
        self.files.push(path.to_owned());
        self.loras.push((name, scale));
        Ok(())
    }

    /// Writes the matrices that [`Network::add_adapter`] named, with the scale in them, and what they are for.
    pub fn write_lora(
        &self,
        network: &Network,
        values: Vec<(String, Vec<f32>)>,
        scale: f32,
        folder: &Path,
    ) -> Result<()> {
        let entry = |(name, mut values): (String, Vec<f32>)| {
            let (is_up, mut dims) = (name.ends_with("lora_B.weight"), network.tensors.get(&name)?.dims.clone());
            values.iter_mut().filter(|_| is_up).for_each(|value| *value *= scale);
            let entry = Entry::of_floats((format!("unet.{name}"), Tensor::holding(Format::F32, dims.clone(), values)));
            let is_convolution = network.sides.contains_key(&name.replace(".lora_A", "").replace(".lora_B", ""));
            dims.resize(if is_convolution { 4 } else { 2 }, 1);
            Ok(Entry { dims, ..entry })
        };
        std::fs::create_dir_all(folder).doing("create", folder)?;
        safetensors::write(&folder.join(WEIGHTS), values.into_iter().map(entry).collect::<Result<_>>()?)?;
        write_json(&folder.join(BASE), &json!({"format_version": FORMAT_VERSION, "base": self.location}))
    }
}

/// It is a number of any type.
fn read_alpha(stored: &Stored) -> Result<f32> {
    use ::safetensors::Dtype::{F64, I32, I64};
    Ok(match (stored.dtype, &stored.extent.read_all()?[..]) {
        (I32, &[a, b, c, d]) => i32::from_le_bytes([a, b, c, d]) as f32,
        (I64, bytes) if let Ok(bytes) = bytes.try_into() => i64::from_le_bytes(bytes) as f32,
        (F64, bytes) if let Ok(bytes) = bytes.try_into() => f64::from_le_bytes(bytes) as f32,
        (_, bytes) => stored.to_floats()?.format.decode(bytes)[0],
    })
}

impl Network {
    /// Adds an adapter that changes nothing yet, and gives the names of its matrices. `targets` are the endings of
    /// the paths of linear layers; with none, they are attention's.
    pub fn add_adapter(&mut self, rank: usize, scale: f32, targets: &[String], seed: u64) -> Result<Vec<String>> {
        let module = |id| Some((self.graph.weight(id).name.strip_suffix(".weight")?.to_owned(), id));
        let (mut modules, usual) =
            (Vec::from_iter(self.graph.adaptable().into_iter().filter_map(module)), USUAL_TARGETS.map(String::from));
        let attends = self.graph.nodes.iter().any(|node| matches!(node.op, Op::Attention(_)));
        keep_targets(&mut modules, if targets.is_empty() && attends { &usual } else { targets })?;
        let (mut changes, mut names) = (HashMap::new(), Vec::new());
        for (module, id) in modules {
            let own = ['A', 'B'].map(|side| format!("{module}.lora_{side}.weight"));
            self.tensors.by_name.extend(own.clone().into_iter().zip(new_pair(self.graph.weight(id), rank, seed)));
            let [down, up] = own.each_ref().map(|name| self.tensors.info(name).map(|info| self.graph.add_weight(info)));
            changes.insert(id, vec![LowRank { adapter: 0, down: down?, up: up?, scale }]);
            names.extend(own);
        }
        self.graph.adapt(changes);
        Ok(names)
    }
}
