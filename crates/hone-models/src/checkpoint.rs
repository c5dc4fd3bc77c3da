//! A model on disk, opened and checked but with no weight read yet.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hone_graph::{Graph, WeightInfo};
use hone_io::Progress;

use crate::family::Family;
use crate::folder::Folder;
use crate::gguf::{self, Metadata};
use crate::{ChatTemplate, Error, Hub, Message, Result, Tensors, Tokenizer};

pub(crate) const BOS_KEY: &str = "tokenizer.ggml.bos_token_id";
pub(crate) const ADD_BOS_KEY: &str = "tokenizer.ggml.add_bos_token";
pub(crate) const TEMPLATE_KEY: &str = "tokenizer.chat_template";
/// GGUF has room for three stop tokens, in these keys.
pub(crate) const STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// The exact list, in files that hone wrote.
pub(crate) const STOP_LIST_KEY: &str = "hone.stop_token_ids";
/// Other writers leave some stop tokens out of the keys, because llama.cpp knows them by these names.
const STOP_NAMES: [&str; 7] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"];

/// How a model turns text and conversations into tokens, and where it stops.
pub struct Codec {
    pub tokenizer: Tokenizer,
    pub stop_tokens: Vec<u32>,
    /// The token that every sequence starts with, if the model wants one.
    pub leading_token: Option<u32>,
    template: Option<ChatTemplate>,
}

impl Codec {
    fn new(tokenizer: Tokenizer, metadata: &Metadata, vocabulary: usize) -> Result<Self> {
        let ids = tokenizer.id_limit();
        if ids > vocabulary {
            return Err(Error::Invalid(format!("its tokenizer has {ids} tokens, but its embedding only {vocabulary}")));
        }
        let token = |key: &str| match metadata.whole(key)? {
            Some(id) if id as usize >= vocabulary => Err(Error::Invalid(format!("{key} is {id}, which is no token"))),
            id => Ok(id),
        };
        let mut stop_tokens: Vec<u32> = match metadata.numbers(STOP_LIST_KEY)? {
            Some(list) => list.into_iter().map(|id| id as u32).collect(),
            None => {
                let named = STOP_NAMES.iter().filter(|name| tokenizer.is_control(name));
                let keyed = STOP_KEYS.iter().map(|key| token(key)).collect::<Result<Vec<_>>>()?;
                named.map(|name| tokenizer.token_id(name)).chain(keyed).flatten().collect()
            }
        };
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        // Without the key, llama.cpp adds the token for these two kinds of vocabulary.
        let usually_adds = metadata.text("tokenizer.ggml.model")? == Some("llama")
            || metadata.text("tokenizer.ggml.pre")?.is_some_and(|name| name.starts_with("llama"));
        let (bos, eos) = (token(BOS_KEY)?, token(STOP_KEYS[0])?);
        let adds_bos = metadata.flag(ADD_BOS_KEY)?.unwrap_or(usually_adds);
        let text = |id: Option<u32>| id.and_then(|id| tokenizer.token_text(id)).unwrap_or_default();
        let template = metadata.text(TEMPLATE_KEY)?.map(|source| ChatTemplate::new(source, &text(bos), &text(eos)));
        Ok(Self { tokenizer, stop_tokens, leading_token: bos.filter(|_| adds_bos), template })
    }

    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a plain prompt, with the leading token once.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode(text)?;
        if let Some(leading) = self.leading_token.filter(|leading| tokens.first() != Some(leading)) {
            tokens.insert(0, leading);
        }
        Ok(tokens)
    }

    /// The tokens of a conversation that awaits a reply. The template supplies any leading token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.tokenizer.encode(&self.template.as_ref().ok_or(Error::NoChatTemplate)?.render(messages)?)
    }
}

pub struct Checkpoint {
    /// The hub id, or the name of the folder or file.
    pub name: String,
    /// The hub commit, for a model from the hub.
    pub revision: Option<String>,
    pub architecture: &'static str,
    pub graph: Graph,
    /// The most positions that the model was trained for.
    pub context: usize,
    pub tensors: Tensors,
    pub codec: Arc<Codec>,
    /// Every file that the model was read from.
    pub files: Vec<PathBuf>,
    metadata: Metadata,
}

/// What a folder or a GGUF file gives.
pub(crate) struct Parts {
    pub metadata: Metadata,
    pub tensors: Tensors,
    pub tokenizer: Tokenizer,
    pub files: Vec<PathBuf>,
}

impl Checkpoint {
    /// Opens a GGUF file, a folder or, if no such path exists, a hub id, which is downloaded as needed.
    pub fn open(model: impl AsRef<Path>, hub: &Hub, progress: &dyn Progress) -> Result<Self> {
        let path = model.as_ref();
        match path.to_str().filter(|id| !path.exists() && Hub::is_id(id)) {
            Some(id) => {
                let snapshot = hub.snapshot(id, progress)?;
                Self::assemble(id.to_owned(), Some(snapshot.commit.clone()), Folder::Hub(&snapshot).read()?)
            }
            None => Self::open_path(path),
        }
    }

    pub fn open_path(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Err(Error::NotFound(path.display().to_string()));
        }
        let whole_path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let name = whole_path.file_name().map_or("model".into(), |name| name.to_string_lossy());
        if path.is_dir() {
            return Self::assemble(name.into_owned(), None, Folder::Local(path).read()?);
        }
        let (metadata, tensors) = gguf::read(path, |metadata| Family::of_metadata(metadata).map(drop))?;
        let parts = Parts { tokenizer: Tokenizer::from_gguf(&metadata)?, metadata, tensors, files: vec![path.into()] };
        Self::assemble(name.strip_suffix(".gguf").unwrap_or(&name).to_owned(), None, parts)
    }

    fn assemble(name: String, revision: Option<String>, parts: Parts) -> Result<Self> {
        let Parts { metadata, tensors, tokenizer, files } = parts;
        let family = Family::of_metadata(&metadata)?;
        let graph = family.graph(&metadata, &tensors)?;
        let codec = Arc::new(Codec::new(tokenizer, &metadata, graph.value(graph.outputs[0]).width)?);
        let (architecture, context) = (family.architecture, family.context(&metadata)?);
        Ok(Self { name, revision, architecture, graph, context, tensors, codec, files, metadata })
    }

    /// The name without its hub owner.
    pub fn short_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    pub fn vocabulary(&self) -> usize {
        self.graph.value(self.graph.outputs[0]).width
    }

    /// Every tensor: first the constants that no op reads, then the graph's weights in their order.
    pub fn tensor_list(&self) -> Result<Vec<WeightInfo>> {
        let is_weight = |name: &&String| self.graph.weights.iter().any(|weight| weight.name == **name);
        let constants = self.tensors.by_name.keys().filter(|name| !is_weight(name)).map(|name| self.tensors.info(name));
        constants.chain(self.graph.weights.iter().cloned().map(Ok)).collect()
    }

    /// Everything that a GGUF copy of this model needs beside its tensors.
    pub fn gguf_metadata(&self) -> Result<Metadata> {
        let mut metadata = self.metadata.clone();
        if metadata.texts("tokenizer.ggml.tokens")?.is_none() {
            self.codec.tokenizer.write_gguf(self.vocabulary(), &mut metadata)?;
        }
        if metadata.text("general.name")?.is_none() {
            metadata.set("general.name", self.short_name());
        }
        // These describe how the source file was made.
        ["quantize.", "split."].into_iter().for_each(|prefix| metadata.remove_prefixed(prefix));
        Ok(metadata)
    }
}
