//! Model families: a config mapping and a weight-name table over the shared blocks.

mod decoder;
mod llama;
mod rotary;

use hone_graph::Graph;
use serde_json::Value as Json;

use crate::gguf::Metadata;
use crate::{Error, Result, Tensors};

pub(crate) const ARCHITECTURE_KEY: &str = "general.architecture";

/// A tensor's name in a `transformers` checkpoint and in GGUF, less `.weight`. `{}` stands for a block's number.
struct Name {
    folder: &'static str,
    gguf: &'static str,
    /// Its rows are heads that the folder stores as two rotary halves.
    split_heads: bool,
}

pub(crate) struct Family {
    model_type: &'static str,
    pub architecture: &'static str,
    /// The `transformers` class that has a language-model head.
    class: &'static str,
    /// Writes a `config.json` as metadata, or refuses a setting that it cannot express.
    map_config: fn(&Config<'_>, &mut Metadata) -> Result<()>,
    names: &'static [Name],
}

const FAMILIES: [&Family; 1] = [&llama::FAMILY];

impl Family {
    pub(crate) fn of_metadata(metadata: &Metadata) -> Result<&'static Self> {
        let architecture = metadata.required(ARCHITECTURE_KEY, Metadata::text)?;
        let found = FAMILIES.into_iter().find(|family| family.architecture == architecture);
        found.ok_or_else(|| Error::Architecture(architecture.to_owned()))
    }

    /// The family and metadata of a `config.json`. Whatever is unsupported is refused here, before any weights.
    pub(crate) fn of_config(config: &Config<'_>) -> Result<(&'static Self, Metadata)> {
        let model_type = config.text("model_type")?.ok_or_else(|| config.missing("model_type"))?;
        let found = FAMILIES.into_iter().find(|family| family.model_type == model_type);
        let family = found.ok_or_else(|| Error::Architecture(model_type.to_owned()))?;
        let class = config.get("architectures").and_then(|classes| classes[0].as_str());
        if let Some(class) = class.filter(|class| !class.eq_ignore_ascii_case(family.class)) {
            return Err(Error::Unsupported(format!("the architecture {class:?}, unlike {},", family.class)));
        }
        if config.get("quantization_config").is_some() {
            return Err(Error::Unsupported("a checkpoint with a quantization_config".into()));
        }
        let mut metadata = Metadata::default();
        metadata.set(ARCHITECTURE_KEY, family.architecture);
        (family.map_config)(config, &mut metadata)?;
        decoder::Settings::read(&metadata, family.architecture)?;
        Ok((family, metadata))
    }

    /// Gives a folder's tensors their GGUF names and row order.
    pub(crate) fn adopt(&self, config: &Config<'_>, metadata: &Metadata, tensors: &mut Tensors) -> Result<()> {
        let head_dim = decoder::Settings::read(metadata, self.architecture)?.head_dim;
        for (name, mut tensor) in std::mem::take(&mut tensors.by_name) {
            // Old checkpoints saved this buffer, which follows from the config.
            if name.ends_with("rotary_emb.inv_freq") {
                continue;
            }
            let renamed = self.names.iter().find_map(|entry| Some((entry.rename(&name)?, entry.split_heads)));
            let (name, split_heads) = renamed.unwrap_or((name, false));
            tensor.split_head_rows = split_heads.then_some(head_dim);
            tensors.insert(name, tensor)?;
        }
        decoder::tie_head(tensors, config.flag("tie_word_embeddings")?.unwrap_or(false))?;
        rotary::add_divisors(config, head_dim, tensors)
    }

    pub(crate) fn graph(&self, metadata: &Metadata, tensors: &Tensors) -> Result<Graph> {
        let graph = decoder::build(&decoder::Settings::read(metadata, self.architecture)?, tensors)?;
        let used: std::collections::HashSet<_> = graph.weights.iter().map(|weight| &weight.name[..]).collect();
        // Ignoring a tensor, such as a bias, would give wrong text without a word.
        match tensors.by_name.keys().find(|name| !used.contains(&name[..]) && *name != rotary::DIVISORS) {
            Some(name) => Err(Error::Unsupported(format!("the tensor {name:?}, in a {} model,", self.architecture))),
            None => Ok(graph),
        }
    }

    pub(crate) fn context(&self, metadata: &Metadata) -> Result<usize> {
        Ok(decoder::Settings::read(metadata, self.architecture)?.context)
    }
}

impl Name {
    fn rename(&self, name: &str) -> Option<String> {
        let name = name.strip_suffix(".weight")?;
        let block = match self.folder.split_once("{}") {
            Some((before, after)) => name.strip_prefix(before)?.strip_suffix(after)?,
            None => (name == self.folder).then_some("")?,
        };
        Some(self.gguf.replace("{}", block) + ".weight")
    }
}

/// A `config.json`, or an object in one. A null counts as missing.
#[derive(Clone, Copy)]
pub(crate) struct Config<'a>(pub &'a Json);

impl<'a> Config<'a> {
    pub(crate) fn get(&self, key: &str) -> Option<&'a Json> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn missing(&self, key: &str) -> Error {
        Error::Invalid(format!("config.json has no {key}"))
    }

    fn typed<T>(&self, key: &str, kind: &str, read: impl Fn(&'a Json) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| Error::Invalid(format!("{key} in config.json must be {kind}, not {value}"));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Json::as_str)
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Json::as_bool)
    }

    fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a positive number", |value| {
            value.as_f64().map(|x| x as f32).filter(|x| *x > 0.0 && x.is_finite())
        })
    }

    fn count(&self, key: &str) -> Result<Option<u32>> {
        let whole = |x: &f64| *x >= 1.0 && f64::from(*x as u32) == *x;
        self.typed(key, "a positive whole number", |value| value.as_f64().filter(whole).map(|x| x as u32))
    }

    fn required<T>(&self, key: &str, getter: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| self.missing(key))
    }
}
