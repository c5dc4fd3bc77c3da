//! The metadata keys that start with an architecture's name.

use hone_graph::Activation;

use crate::gguf::Metadata;
use crate::{Error, Result};

pub(crate) const MAX_BLOCKS: usize = 1024;
/// No width or count comes near this, and a product of two cannot overflow.
const MAX_SIZE: u32 = 1 << 24;

#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
}

/// By `transformers`' names.
pub(crate) fn activation_named(name: &str) -> Result<Activation> {
    Ok(match name {
        "silu" | "swish" => Activation::Silu,
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        "tanh" => Activation::Tanh { limit: 1.0 },
        other => return Err(Error::Unsupported(format!("the activation {other:?}"))),
    })
}

impl<'a> Keys<'a> {
    pub(crate) fn full(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.metadata.contains(&self.full(name))
    }

    pub(crate) fn invalid(&self, name: &str, problem: &str) -> Error {
        Error::Invalid(format!("{} {problem}", self.full(name)))
    }

    pub(crate) fn whole(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.metadata.whole(&self.full(name))?.map(|count| count as usize))
    }

    /// A size that is missing or zero is `None`.
    pub(crate) fn size(&self, name: &str) -> Result<Option<usize>> {
        match self.whole(name)? {
            Some(size) if size > MAX_SIZE as usize => {
                Err(self.invalid(name, &format!("is {size}, over the limit of {MAX_SIZE}")))
            }
            size => Ok(size.filter(|&size| size > 0)),
        }
    }

    pub(crate) fn count(&self, name: &str) -> Result<usize> {
        self.size(name)?.ok_or_else(|| self.invalid(name, "is missing or zero"))
    }

    pub(crate) fn blocks(&self, name: &str) -> Result<usize> {
        match self.count(name)? {
            blocks if blocks > MAX_BLOCKS => {
                Err(Error::Invalid(format!("it has {blocks} blocks, over the limit of {MAX_BLOCKS}")))
            }
            blocks => Ok(blocks),
        }
    }

    pub(crate) fn number(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.metadata.number(&self.full(name))?.map(|x| x as f32))
    }

    /// llama.cpp takes zero to mean that it is not set.
    pub(crate) fn positive(&self, name: &str) -> Result<Option<f32>> {
        match self.number(name)? {
            Some(x) if x < 0.0 || !x.is_finite() => Err(self.invalid(name, "must be positive")),
            x => Ok(x.filter(|&x| x > 0.0)),
        }
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.metadata.flag(&self.full(name))
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<&'a str>> {
        self.metadata.text(&self.full(name))
    }

    /// A list with an entry for each block; `None` if the key is missing or one number.
    pub(crate) fn list(&self, name: &str, blocks: usize) -> Result<Option<Vec<usize>>> {
        let Some(list) = self.metadata.numbers(&self.full(name)).ok().flatten() else {
            return self.whole(name).map(|_| None);
        };
        match list.get(..blocks).filter(|list| list.iter().all(|x| (0.0..=f64::from(MAX_SIZE)).contains(x))) {
            Some(list) => Ok(Some(list.iter().map(|&x| x as usize).collect())),
            None => Err(self.invalid(name, &format!("must have a size for each of {blocks} blocks"))),
        }
    }

    /// A size for each block, from a list or from one for all.
    pub(crate) fn by_block(&self, name: &str, blocks: usize, default: usize) -> Result<Vec<usize>> {
        self.list(name, blocks)?.map_or_else(|| Ok(vec![self.size(name)?.unwrap_or(default); blocks]), Ok)
    }

    /// A flag for each block: from a list, or else set in all but each `period`th.
    pub(crate) fn pattern(&self, name: &str, blocks: usize, period: usize) -> Result<Vec<bool>> {
        Ok(match self.list(name, blocks)? {
            Some(list) => list.into_iter().map(|flag| flag > 0).collect(),
            None => {
                let period = self.whole(name)?.unwrap_or(period);
                (1..=blocks).map(|count| !count.is_multiple_of(period)).collect()
            }
        })
    }
}
