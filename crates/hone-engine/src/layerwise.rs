//! Passes a text through a model one stage at a time, so that only one stage's weights need be in memory.

use hone_graph::{Batch, Buffer, PAGE_TOKENS};

use crate::{Model, Result};

/// Tokens that are read from an empty context.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Window {
    pub tokens: Vec<u32>,
    /// The first token whose prediction counts. It is at least 1.
    pub scored_from: usize,
}

impl Window {
    /// The tokens to predict.
    pub fn targets(&self) -> &[u32] {
        &self.tokens[self.scored_from..]
    }
}

/// Windows, each with its hidden state after the stages so far.
pub struct Layerwise {
    batches: Vec<Batch>,
    hidden: Vec<Option<Buffer>>,
}

impl Layerwise {
    pub fn new(windows: &[Window]) -> Self {
        let batch = |window: &Window| {
            let mut batch = Batch::default();
            batch.push(&window.tokens, 0, (0..window.tokens.len().div_ceil(PAGE_TOKENS) as u32).collect(), 0);
            batch.outputs.extend(window.scored_from - 1..window.tokens.len() - 1);
            batch
        };
        Self { batches: windows.iter().map(batch).collect(), hidden: windows.iter().map(|_| None).collect() }
    }

    pub fn windows(&self) -> std::ops::Range<usize> {
        0..self.batches.len()
    }

    pub fn tokens(&self) -> usize {
        self.batches.iter().map(|batch| batch.tokens.len()).sum()
    }

    /// The outputs of `stage` for one window, whose state stays as it was.
    pub fn peek<'a>(&self, stage: &'a mut Model, window: usize) -> Result<&'a mut [Buffer]> {
        stage.run(&self.batches[window], &self.hidden[window].iter().collect::<Vec<_>>())
    }

    /// Makes the first output of `stage` the window's state, and gives its other outputs.
    pub fn advance<'a>(&mut self, stage: &'a mut Model, window: usize) -> Result<&'a [Buffer]> {
        let empty = stage.device().zeros(0)?;
        let outputs = self.peek(stage, window)?;
        self.hidden[window] = Some(std::mem::replace(&mut outputs[0], empty));
        Ok(&outputs[1..])
    }

    pub fn state(&self, window: usize) -> &Buffer {
        self.hidden[window].as_ref().expect("the window has passed a stage")
    }

    /// Sets the state of each window in turn, from its number of tokens.
    pub fn restore(&mut self, mut state: impl FnMut(usize) -> Result<Buffer>) -> Result<()> {
        self.hidden = self.batches.iter().map(|batch| state(batch.tokens.len()).map(Some)).collect::<Result<_>>()?;
        Ok(())
    }
}
