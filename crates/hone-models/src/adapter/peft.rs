//! PEFT's folders: `adapter_config.json` and `adapter_model.safetensors`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hone_io::{IoContext, Progress};
use serde_json::{Map, json};

use super::Side;
use crate::config::{Config, unsupported_option};
use crate::folder::{CONFIG as MODEL_CONFIG, Folder};
use crate::safetensors::{self, StoredTensors};
use crate::save::write_json;
use crate::source::{Place, Source};
use crate::tensors::Tensor;
use crate::{Checkpoint, Error, Hub, Result, Task};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// Each makes it something other than `scale × B · A` on the weights as they are.
const VARIANTS: [&str; 10] = [
    "use_dora",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
];

/// A LoRA adapter on disk.
pub struct Adapter {
    /// The hub id, or the name of the folder.
    pub name: String,
    /// The model that it says it was made for.
    pub base: Option<String>,
    pub(super) files: Vec<PathBuf>,
    /// By the path of the module that each changes: its two matrices and its scale.
    pub(super) modules: BTreeMap<String, ([Tensor; 2], f32)>,
}

impl Adapter {
    /// A folder or a hub id.
    pub fn open(adapter: impl AsRef<Path>, hub: &Hub, progress: &dyn Progress) -> Result<Self> {
        let path = adapter.as_ref();
        Source::find(path, hub, progress, |source, place| match place {
            Place::Folder(folder) => Self::read(source, folder),
            _ => Err(hone_io::Error::content(path, format!("an adapter is a folder with {CONFIG}, not a file")).into()),
        })
    }

    /// Whether a folder has an adapter, and no model.
    pub(crate) fn is_in(folder: Folder<'_>) -> Result<bool> {
        Ok(folder.reader().optional(MODEL_CONFIG)?.is_none() && folder.reader().optional(CONFIG)?.is_some())
    }

    pub(crate) fn read(source: Source, folder: Folder<'_>) -> Result<Self> {
        let (mut reader, mut stored) = (folder.reader(), StoredTensors::new());
        let json = reader.required_json(CONFIG)?;
        let config = Config { json: &json, file: CONFIG };
        config.one_of("peft_type", &["LORA"])?;
        config.one_of("bias", &["none"])?;
        config.refuse(&VARIANTS)?;
        // The other ways to start an adapter change its base too.
        if json["init_lora_weights"].is_string() {
            config.one_of("init_lora_weights", &["gaussian", "orthogonal", "eva"])?;
        }
        reader.read_weights(WEIGHTS, &mut stored)?;
        let mut modules = BTreeMap::new();
        for name in stored.keys() {
            let module = Side::BOTH.iter().find_map(|side| name.strip_suffix(side.peft_ending()));
            let module = module.ok_or_else(|| Error::Unsupported(format!("the tensor {name:?}, in an adapter,")))?;
            let matrix = |side: Side| match stored.get(&format!("{module}{}", side.peft_ending())) {
                Some(stored) if stored.dims.len() == 2 => stored.to_floats(),
                _ => Err(Error::Invalid(format!("its adapter has no matrix {module}{}", side.peft_ending()))),
            };
            let (pair, module) = ([matrix(Side::Down)?, matrix(Side::Up)?], module.trim_start_matches(PREFIX));
            let rank = pair[0].rows() as f32;
            if setting(config, "r", "rank_pattern", module)? != rank {
                return Err(Error::Invalid(format!(
                    "the adapter of {module} has the rank {rank}, unlike what {CONFIG} says"
                )));
            }
            let divisor = if config.is_on("use_rslora")? { rank.sqrt() } else { rank };
            modules
                .insert(module.to_owned(), (pair, setting(config, "lora_alpha", "alpha_pattern", module)? / divisor));
        }
        let base = config.text("base_model_name_or_path")?.filter(|base| !base.is_empty()).map(str::to_owned);
        Ok(Self { name: source.name, base, files: reader.paths(), modules })
    }

    /// The model that it names, with it on.
    pub fn on_its_base(&self, hub: &Hub, progress: &dyn Progress) -> Result<Checkpoint> {
        let lost = |problem: String| Error::AdapterBase { adapter: self.name.clone(), problem };
        let base = self.base.as_ref().ok_or_else(|| lost(format!("its {CONFIG} names none")))?;
        let base = Checkpoint::open_base(Path::new(base), hub, progress).map_err(|error| lost(error.to_string()))?;
        Ok(Checkpoint { name: self.name.clone(), revision: None, ..base.with_adapter(self)? })
    }
}

/// A module's own value, by the first pattern that ends its path, or else the common one. PEFT's default is 8 for both.
fn setting(config: Config<'_>, key: &str, patterns_key: &str, module: &str) -> Result<f32> {
    let patterns = config.part(patterns_key);
    for pattern in patterns.json.as_object().into_iter().flat_map(Map::keys) {
        let plain = pattern.replace("\\.", ".");
        if plain.contains(|letter: char| !letter.is_alphanumeric() && !"._^".contains(letter)) {
            return Err(unsupported_option(&format!("{patterns_key}, with the regular expression {pattern:?},")));
        }
        if module == plain.trim_start_matches('^') || module.ends_with(&format!(".{plain}")) {
            return patterns.required(pattern, Config::number);
        }
    }
    Ok(config.number(key)?.unwrap_or(8.0))
}

impl Checkpoint {
    /// Writes its one adapter.
    pub fn write_adapter(&self, folder: &Path) -> Result<()> {
        let (settings, naming) = (self.body.settings(&self.tensors)?, self.naming()?);
        let (mut tensors, mut modules) = (Vec::new(), Vec::new());
        for attached in &self.attached {
            let module = self.module_of(&attached.target)?;
            for side in Side::BOTH {
                let changes = side.own(naming.changes(&settings, &attached.target));
                let tensor = self.tensors.get(&attached.tensor_name(side))?.clone();
                tensors.push((
                    format!("{PREFIX}{module}{}", side.peft_ending()),
                    changes.iter().fold(tensor, |t, change| change.undo(t)),
                ));
            }
            let rank = self.tensors.get(&attached.tensor_name(Side::Down))?.rows();
            // Rounded, so that an alpha that was whole stays so.
            let alpha = (f64::from(attached.scale) * rank as f64 * 1e4).round() / 1e4;
            modules
                .push((module, [json!(rank), if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) }]));
        }
        let common = modules.first().ok_or_else(|| Error::Invalid("it has no adapter to write".into()))?.1.clone();
        let [ranks, alphas] = [0, 1].map(|which| {
            let own = modules.iter().filter(|(_, values)| values[which] != common[which]);
            Map::from_iter(own.map(|(module, values)| (module.clone(), values[which].clone())))
        });
        let task = match self.task {
            Task::Generate if self.graph.has_source() => "SEQ_2_SEQ_LM",
            Task::Generate => "CAUSAL_LM",
            _ => "FEATURE_EXTRACTION",
        };
        let config = json!({
            "peft_type": "LORA",
            "task_type": task,
            "base_model_name_or_path": self.location,
            "r": common[0],
            "lora_alpha": common[1],
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": self.architecture == "gpt2",
            "inference_mode": true,
            "target_modules": self.target_modules(modules.iter().map(|(module, _)| &module[..]).collect()),
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
        });
        std::fs::create_dir_all(folder).doing("create", folder)?;
        safetensors::write(&folder.join(WEIGHTS), tensors.into_iter().map(safetensors::Entry::of_floats).collect())?;
        write_json(&folder.join(CONFIG), &config)
    }

    /// The modules' last names, unless those would also pick others.
    fn target_modules<'a>(&self, modules: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
        let last_names: BTreeSet<_> = modules.iter().filter_map(|module| module.rsplit('.').next()).collect();
        let is_picked = |module: &String| module.rsplit('.').next().is_some_and(|last| last_names.contains(last));
        let picked = self.tensors.by_name.keys().filter_map(|name| self.module_of(name).ok()).filter(is_picked);
        let has_other_parts = self.body.origin.as_ref().is_some_and(|origin| origin.mapped.is_multimodal);
        if has_other_parts || picked.count() != modules.len() { modules } else { last_names }
    }
}
