//! Finding, reading and writing models.
//!
//! Whatever it was read from, a [`Checkpoint`] has GGUF's metadata keys, tensor names and row order, so there is one
//! way from there to a graph and one way back to a file.

mod adapter;
mod architecture;
mod chat;
mod checkpoint;
mod codec;
mod config;
pub mod diffusion;
mod embedding;
mod family;
mod folder;
mod generation;
pub mod gguf;
mod hearing;
mod hub;
mod labels;
mod modelfile;
mod new_weights;
mod outline;
mod preparation;
mod prequantized;
mod reshape;
mod reweigh;
mod safetensors;
mod save;
mod source;
mod tensors;
mod token_settings;
mod tokenizer;
mod vision;
mod vocabulary;

pub use adapter::Adapter;
pub use architecture::stays_float;
pub use chat::{
    CallSyntax, ChatTemplate, Conversation, Ending, Message, Piece, ReplyLayout, ReplyParser, Thinking, Tool, ToolCall,
    is_plain_text,
};
pub use checkpoint::{Checkpoint, Task};
pub use codec::{Codec, check_prompt_bytes};
pub use embedding::Embedding;
pub use family::VisionKind;
pub use generation::Generation;
pub use hearing::Hearing;
pub use hub::{Hub, HubError};
pub use labels::{Labels, Scoring};
pub use outline::Outline;
pub use preparation::{Filter, Fit, Preparation};
pub use prequantized::{Compressed, Compression};
pub use reshape::HeadCounts;
pub use reweigh::{head_of, with_formats, with_one_format};
pub use safetensors::read_floats;
pub use tensors::Tensors;
pub use tokenizer::{Marked, TextStream, Tokenizer};
pub use vision::{Connector, ImageCheckpoint, Vision};
pub use vocabulary::NewTerms;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] hone_io::Error),
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error("{0} does not exist; a model is a GGUF file, a checkpoint folder or a hub id such as owner/name")]
    NotFound(String),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("the architecture {found:?} is not supported; hone runs {known}")]
    Architecture { found: String, known: String },
    #[error("{model} {}, so it cannot {wanted}; use `hone {}`", task.describe(), task.command())]
    WrongTask { model: String, task: Task, wanted: &'static str },
    #[error("this model reads only images; use `hone classify` or `hone embed`, with --image")]
    OnlyImages,
    #[error("this is a diffusion model, which makes images; use `hone imagine`, or `hone tune diffusion`")]
    MakesImages,
    #[error("this is {0} of a diffusion model, and no model by itself; {1}")]
    PieceOfPipeline(String, &'static str),
    #[error("{0} cannot read images; hone runs the vision of ViT, CLIP, SigLIP and SmolVLM, from their checkpoints")]
    NoVision(String),
    #[error("the adapter {adapter} does not fit {model}: {problem}")]
    AdapterFit { adapter: String, model: String, problem: String },
    #[error(
        "cannot open the base of the adapter {adapter}: {problem}\nGive the base as the model, and this with --adapter."
    )]
    AdapterBase { adapter: String, problem: String },
    #[error("no linear layer is called {target:?}; choose from {known}")]
    NoSuchLayer { target: String, known: String },
    #[error("the model is not valid: {0}")]
    Invalid(String),
    #[error("the tensor {0} has NaN or infinite values, so the checkpoint is damaged; download or export it again")]
    NotFinite(String),
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the prompt has more than {counted} tokens, but the context holds {context}; shorten the prompt")]
    PromptTooLong { counted: usize, context: usize },
    #[error("the prompt has {bytes} bytes, but a context of {context} takes at most {most}; shorten the prompt")]
    PromptTooLarge { bytes: usize, most: usize, context: usize },
    #[error("it has {counted}, but the model reads at most {most} tokens; shorten it, or pass --truncate")]
    TextTooLong { counted: String, most: usize },
    #[error("this model has no chat template, so it can only complete plain text")]
    NoChatTemplate,
    #[error("the model's chat template failed: {0}")]
    ChatTemplate(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
