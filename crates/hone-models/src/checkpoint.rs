//! A model on disk, opened and checked but with no weight read yet.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hone_graph::{Graph, WeightInfo};
use hone_io::Progress;

use crate::family::Family;
use crate::folder::Folder;
use crate::gguf::{self, Metadata};
use crate::{Codec, Error, Hub, Result, Tensors, Tokenizer};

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
                let model =
                    Self::assemble(id.to_owned(), Some(snapshot.commit.clone()), Folder::Hub(&snapshot).read()?)?;
                snapshot.make_current();
                Ok(model)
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
        let (architecture, context) = (family.architecture, family.context(&metadata)?);
        let codec = Arc::new(Codec::new(tokenizer, &metadata, graph.value(graph.outputs[0]).width)?);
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
