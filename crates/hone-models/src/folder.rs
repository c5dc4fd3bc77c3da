//! Reads a `transformers` checkpoint folder, on disk or on the hub, into GGUF's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use hone_io::{read_json, read_text};
use serde_json::Value as Json;

use crate::checkpoint::Parts;
use crate::codec::{ADD_BOS_KEY, BOS_KEY, STOP_KEYS, STOP_LIST_KEY, TEMPLATE_KEY};
use crate::family::{Config, Family};
use crate::gguf::Metadata;
use crate::hub::Snapshot;
use crate::{Error, Result, Tensors, Tokenizer, safetensors};

const MAX_TEXT_BYTES: u64 = 256_000_000;

pub(crate) enum Folder<'a> {
    Local(&'a Path),
    Hub(&'a Snapshot<'a>),
}

/// A folder, and the files read from it so far.
struct Reader<'a> {
    folder: Folder<'a>,
    files: Vec<PathBuf>,
}

impl Folder<'_> {
    /// The weights come last, so that a model that would be refused is never downloaded.
    pub(crate) fn read(self) -> Result<Parts> {
        let mut reader = Reader { folder: self, files: Vec::new() };
        let config: Json = read_json(&reader.required("config.json")?, MAX_TEXT_BYTES)?;
        let (family, mut metadata) = Family::of_config(&Config(&config))?;
        let tokenizer = Tokenizer::from_json(&read_text(&reader.required("tokenizer.json")?, MAX_TEXT_BYTES)?)?;
        reader.read_token_settings(&config, &tokenizer, &mut metadata)?;
        let mut tensors = reader.read_tensors()?;
        family.adopt(&Config(&config), &metadata, &mut tensors)?;
        Ok(Parts { metadata, tensors, tokenizer, files: reader.files })
    }
}

impl Reader<'_> {
    fn optional(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let path = match &self.folder {
            Folder::Local(folder) => Some(folder.join(name)).filter(|path| path.exists()),
            Folder::Hub(snapshot) => snapshot.file(name)?,
        };
        self.files.extend(path.clone());
        Ok(path)
    }

    fn required(&mut self, name: &str) -> Result<PathBuf> {
        self.optional(name)?.ok_or_else(|| self.lacks(name))
    }

    fn lacks(&self, what: &str) -> Error {
        match &self.folder {
            Folder::Local(folder) => hone_io::Error::content(folder, format!("this folder has no {what}")).into(),
            Folder::Hub(snapshot) => snapshot.lacks(what).into(),
        }
    }

    /// Away from the hub, a file that is not in the cache may yet exist.
    fn warn_if_unknown(&self, name: &str) {
        if matches!(self.folder, Folder::Hub(snapshot) if snapshot.is_unknown(name)) {
            tracing::warn!(
                "{name} is not in the cache; if the model has one, its chat template or stop tokens may be missing"
            );
        }
    }

    fn optional_json(&mut self, name: &str) -> Result<Json> {
        Ok(self.optional(name)?.map(|path| read_json(&path, MAX_TEXT_BYTES)).transpose()?.unwrap_or_default())
    }

    fn read_token_settings(&mut self, config: &Json, tokenizer: &Tokenizer, metadata: &mut Metadata) -> Result<()> {
        let settings = self.optional_json("tokenizer_config.json")?;
        let special_tokens = self.optional_json("special_tokens_map.json")?;
        let generation = self.optional_json("generation_config.json")?;
        ["tokenizer_config.json", "generation_config.json"].iter().for_each(|name| self.warn_if_unknown(name));
        let named = |key: &str| {
            let mut entries = [&settings[key], &special_tokens[key]].into_iter();
            tokenizer.token_id(entries.find_map(|entry| entry.as_str().or(entry["content"].as_str()))?)
        };
        let numbered = |entry: &Json| -> Vec<u32> {
            let list = entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice);
            let ids = list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
            ids.filter(|&id| tokenizer.token_text(id).is_some()).collect()
        };

        let leading = tokenizer.leading_token()?;
        if let Some(bos) = leading.or(named("bos_token")).or(numbered(&config["bos_token_id"]).pop()) {
            metadata.set(BOS_KEY, bos);
        }
        metadata.set(ADD_BOS_KEY, settings["add_bos_token"].as_bool().unwrap_or(leading.is_some()));

        let mut stops: Vec<_> = named("eos_token").into_iter().collect();
        for id in [numbered(&generation["eos_token_id"]), numbered(&config["eos_token_id"])].concat() {
            if !stops.contains(&id) {
                stops.push(id);
            }
        }
        STOP_KEYS.iter().zip(&stops).for_each(|(key, &id)| metadata.set(key, id));
        metadata.set(STOP_LIST_KEY, stops.into_iter().map(|id| id as i32).collect::<Vec<_>>());

        let own_file =
            self.optional("chat_template.jinja")?.map(|path| read_text(&path, MAX_TEXT_BYTES)).transpose()?;
        let listed =
            settings["chat_template"].as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
        let inline = listed.map_or(&settings["chat_template"], |entry| &entry["template"]).as_str();
        match own_file.as_deref().or(inline) {
            Some(template) => metadata.set(TEMPLATE_KEY, template),
            None => self.warn_if_unknown("chat_template.jinja"),
        }
        Ok(())
    }

    fn read_tensors(&mut self) -> Result<Tensors> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let mut tensors = Tensors::default();
        if let Some(path) = self.optional("model.safetensors")? {
            safetensors::read_into(&path, &mut tensors)?;
            return Ok(tensors);
        }
        let index_path = self.optional("model.safetensors.index.json")?;
        let index_path = index_path.ok_or_else(|| self.lacks("model.safetensors (pickled weights are never read)"))?;
        let index: Index = read_json(&index_path, MAX_TEXT_BYTES)?;
        for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
            if !matches!(Path::new(shard).components().collect::<Vec<_>>()[..], [Component::Normal(_)]) {
                return Err(
                    hone_io::Error::content(&index_path, format!("{shard:?} is not a file in this folder")).into()
                );
            }
            safetensors::read_into(&self.required(shard)?, &mut tensors)?;
        }
        Ok(tensors)
    }
}
