//! Tokenizers fitted to a corpus, and terms added to a model's.

mod corpus;
mod extend;
mod fit;
mod train;

pub use extend::{Extension, extend};
pub use fit::Algorithm;
pub use train::{Training, compare, train};
