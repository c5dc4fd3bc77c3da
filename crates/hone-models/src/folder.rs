//! Reads a `transformers` checkpoint folder, on disk or on the hub, into GGUF's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hone_io::{read_json, read_text};
use serde_json::Value as Json;

use crate::architecture::Kind;
use crate::checkpoint::{Body, Parts, judge_headers};
use crate::config::Config;
use crate::family::Mapped;
use crate::hub::{Snapshot, is_inside};
use crate::safetensors::{self, Stored, StoredTensors};
use crate::tensors::Opened;
use crate::vision::PREPROCESSOR;
use crate::{Embedding, Error, Hearing, Labels, Result, Task, Tensors, Tokenizer, Vision, VisionKind, token_settings};

pub(crate) const MAX_TEXT_BYTES: u64 = 256_000_000;
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const CONFIG: &str = "config.json";

#[derive(Clone, Copy)]
pub(crate) enum Folder<'a> {
    Local(&'a Path),
    Hub(&'a Snapshot<'a>),
}

/// What it takes to write a model like the one that was read.
#[derive(Clone)]
pub(crate) struct Origin {
    pub config: Json,
    pub mapped: Mapped,
    /// All but the config and the weights, by their paths within the folder.
    pub side_files: Vec<(String, PathBuf)>,
    /// The image and audio parts of a multimodal checkpoint.
    pub other_parts: Vec<Stored>,
}

/// A folder, and the files read from it so far.
#[derive(Clone)]
pub(crate) struct Reader<'a> {
    folder: Folder<'a>,
    files: Vec<(String, PathBuf)>,
    /// Whether weights that are not in the cache are left on the hub, and only their headers read.
    peeks: bool,
}

impl<'a> Folder<'a> {
    pub(crate) fn reader(self) -> Reader<'a> {
        Reader { folder: self, files: Vec::new(), peeks: false }
    }

    pub(crate) fn read(self) -> Result<Parts> {
        self.read_as(None, true)
    }

    /// `config` stands in for its own. The weights come last, so that a model that would be refused is never downloaded.
    pub(crate) fn read_as(self, config: Option<&Path>, with_weights: bool) -> Result<Parts> {
        let mut reader = self.reader();
        reader.files.extend(config.map(|path| (CONFIG.to_owned(), path.to_owned())));
        let json = match config {
            Some(path) => read_json(path, MAX_TEXT_BYTES)?,
            None => {
                let own = reader.json(CONFIG)?;
                crate::diffusion::refuse_as_checkpoint(self, own.as_ref().unwrap_or(&Json::Null))?;
                own.ok_or_else(|| reader.lacks(CONFIG))?
            }
        };
        let mut mapped = Mapped::of(Config { json: &json, file: "config.json" })?;
        let (architecture, task) = (mapped.architecture(), mapped.task);
        let (labels, mut embedding) = match task {
            Task::ClassifyText | Task::ClassifyTokens => {
                (Labels::read(Config { json: &json, file: CONFIG }, architecture.kind)?, Embedding::plain(architecture))
            }
            _ => (Labels::default(), Embedding::of_folder(&mut reader, architecture, &mut mapped.metadata)?),
        };
        let settings = reader.optional_json("tokenizer_config.json")?;
        let tokenizer = Arc::new(reader.read_tokenizer(&json, &settings)?);
        // A decoder that scores replies reads them as a conversation.
        let has_turns = task == Task::Generate || (task == Task::ClassifyText && architecture.kind == Kind::Decoder);
        token_settings::read(
            &mut reader,
            [&json, &mapped.config],
            &settings,
            &tokenizer,
            has_turns,
            &mut mapped.metadata,
        )?;
        embedding.most_tokens =
            embedding.most_tokens.or(settings["model_max_length"].as_u64().map(|count| count as usize));
        let config = Config { json: &json, file: CONFIG };
        let hearing = (task == Task::Transcribe)
            .then(|| Hearing::read(&mut reader, Config { json: &mapped.config, ..config }, &tokenizer));
        let (hearing, kind) = (hearing.transpose()?, VisionKind::of(config).filter(|_| with_weights));
        let preprocessor = kind.map(|_| reader.optional_json(PREPROCESSOR)).transpose()?.filter(Json::is_object);
        if matches!(kind, Some(VisionKind::Clip | VisionKind::Siglip)) {
            embedding.pair_with_images(kind == Some(VisionKind::Siglip), &settings, &tokenizer)?;
            // Only `transformers` needs it, in a copy.
            reader.optional("spiece.model")?;
        }

        let parts = |mut reader: Reader<'_>| {
            let side_files = reader.files.iter().filter(|(name, _)| name != CONFIG).cloned().collect();
            let (tensors, other_parts) =
                if with_weights { reader.read_tensors(&mapped, &embedding)? } else { (mapped.constants(), Vec::new()) };
            let width = mapped.config["hidden_size"].as_u64().unwrap_or(0) as usize;
            let vision = kind.zip(preprocessor.as_ref()).map(|(kind, json)| {
                Vision::assemble(kind, [config, Config { json, file: PREPROCESSOR }], &other_parts, width)
            });
            let vision = vision.transpose()?.map(Arc::new);
            let origin = Some(Origin { config: json.clone(), mapped: mapped.clone(), side_files, other_parts });
            Ok(Parts {
                body: Body { architecture, metadata: mapped.metadata.clone(), origin },
                task,
                tensors,
                tokenizer: Arc::clone(&tokenizer),
                embedding: embedding.clone(),
                labels: labels.clone(),
                vision,
                hearing: hearing.clone(),
                files: reader.paths(),
            })
        };
        if let Self::Hub(snapshot) = self
            && with_weights
            && !snapshot.has_cached(".safetensors")
        {
            judge_headers(parts(Reader { peeks: true, ..reader.clone() }))?;
        }
        let parts = parts(reader)?;
        if mapped.is_multimodal && parts.vision.is_none() {
            tracing::warn!(
                "only the text model of this multimodal checkpoint is loaded; its image and audio parts are left out"
            );
        }
        Ok(parts)
    }
}

impl<'a> Reader<'a> {
    /// Of the files read so far.
    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(|(_, path)| path.clone()).collect()
    }

    /// The same, each with its path within the folder.
    pub(crate) fn files(&self) -> &[(String, PathBuf)] {
        &self.files
    }

    pub(crate) fn optional(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let path = match &self.folder {
            Folder::Local(folder) => Some(folder.join(name)).filter(|path| path.exists()),
            Folder::Hub(snapshot) => snapshot.file(name)?,
        };
        self.files.extend(path.clone().map(|path| (name.to_owned(), path)));
        Ok(path)
    }

    pub(crate) fn lacks(&self, what: &str) -> Error {
        match &self.folder {
            Folder::Local(folder) => hone_io::Error::content(folder, format!("this folder has no {what}")).into(),
            Folder::Hub(snapshot) => snapshot.lacks(what).into(),
        }
    }

    /// Away from the hub, a file that is not in the cache may yet exist.
    pub(crate) fn warn_if_unknown(&self, name: &str) {
        if matches!(self.folder, Folder::Hub(snapshot) if snapshot.is_unknown(name)) {
            tracing::warn!(
                "{name} is not in the cache; if the model has one, its chat template or stop tokens may be missing"
            );
        }
    }

    pub(crate) fn optional_text(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.optional(name)?.map(|path| read_text(&path, MAX_TEXT_BYTES)).transpose()?)
    }

    fn json(&mut self, name: &str) -> Result<Option<Json>> {
        Ok(self.optional(name)?.map(|path| read_json(&path, MAX_TEXT_BYTES)).transpose()?)
    }

    pub(crate) fn optional_json(&mut self, name: &str) -> Result<Json> {
        Ok(self.json(name)?.unwrap_or_default())
    }

    pub(crate) fn required_json(&mut self, name: &str) -> Result<Json> {
        self.json(name)?.ok_or_else(|| self.lacks(name))
    }

    /// Older checkpoints have only the vocabulary, and their family says the rest.
    fn read_tokenizer(&mut self, config: &Json, settings: &Json) -> Result<Tokenizer> {
        if let Some(json) = self.optional_text("tokenizer.json")? {
            return Tokenizer::from_json(&json);
        }
        let model_type = config["model_type"].as_str().unwrap_or_default();
        let list = match model_type {
            "bert" | "distilbert" => self.optional_text("vocab.txt")?,
            "gpt2" | "roberta" => self.optional_text("merges.txt")?,
            _ => None,
        };
        let (list, added) =
            (list.ok_or_else(|| self.lacks("tokenizer.json"))?, self.optional_json("added_tokens.json")?);
        let settings = Config { json: settings, file: "tokenizer_config.json" };
        match model_type {
            "bert" | "distilbert" => Tokenizer::from_word_list(&list, settings, &added),
            _ => Tokenizer::from_merges(
                self.required_json("vocab.json")?,
                &list,
                model_type == "roberta",
                settings,
                &added,
            ),
        }
    }

    fn open_weights(&mut self, name: &str) -> Result<Option<Opened<'a>>> {
        match self.folder {
            Folder::Hub(snapshot) if self.peeks => snapshot.peek(name),
            _ => self.optional(name)?.map(|path| Opened::local(&path)).transpose(),
        }
    }

    pub(crate) fn read_weights(&mut self, name: &str, stored: &mut StoredTensors) -> Result<()> {
        let file = self.open_weights(name)?.ok_or_else(|| self.lacks(name))?;
        safetensors::read_into(file, stored).map(drop)
    }

    pub(crate) fn read_all_weights(&mut self) -> Result<StoredTensors> {
        self.read_any_weights(&[WEIGHTS])
    }

    /// The first of these files that is there, or else the shards of the very first.
    pub(crate) fn read_any_weights(&mut self, names: &[&str]) -> Result<StoredTensors> {
        let mut stored = StoredTensors::new();
        match names.iter().find_map(|name| self.open_weights(name).transpose()) {
            Some(file) => safetensors::read_into(file?, &mut stored).map(drop)?,
            None => self.shards(names[0])?.iter().try_for_each(|shard| self.read_weights(shard, &mut stored))?,
        }
        Ok(stored)
    }

    fn read_tensors(&mut self, mapped: &Mapped, embedding: &Embedding) -> Result<(Tensors, Vec<Stored>)> {
        let stored = self.read_all_weights()?;
        let other_parts = stored.values().filter(|stored| mapped.is_other_part(&stored.name)).cloned().collect();
        let mut tensors = mapped.adopt(stored)?;
        for dense in &embedding.dense {
            let mut stored = StoredTensors::new();
            self.read_weights(&format!("{}/{WEIGHTS}", dense.folder), &mut stored)?;
            for (name, tensor) in stored {
                tensors
                    .insert(format!("{}.{}", dense.name, name.trim_start_matches("linear.")), tensor.to_floats()?)?;
            }
        }
        tensors.files = self.paths();
        tensors.files.retain(|path| path.extension().is_some_and(|ending| ending == "safetensors"));
        Ok((tensors, other_parts))
    }

    fn shards(&mut self, whole: &str) -> Result<BTreeSet<String>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let path = self.optional(&format!("{whole}.index.json"))?;
        let path = path.ok_or_else(|| self.lacks(&format!("{whole} (pickled weights are never read)")))?;
        let shards: BTreeSet<_> = read_json::<Index>(&path, MAX_TEXT_BYTES)?.weight_map.into_values().collect();
        match shards.iter().find(|shard| !is_inside(shard)) {
            Some(shard) => {
                Err(hone_io::Error::content(&path, format!("{shard:?} is not a file in this folder")).into())
            }
            None => {
                let folder = &whole[..whole.rfind('/').map_or(0, |at| at + 1)];
                Ok(shards.iter().map(|shard| format!("{folder}{shard}")).collect())
            }
        }
    }
}
