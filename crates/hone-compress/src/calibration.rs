//! The calibration text on its way through the original model and, for GPTQ, through the quantized one beside it.

use std::sync::Arc;

use hone_engine::{Layerwise, LoadOptions, Model, Result, Window};
use hone_graph::{Buffer, Device, Graph, ValueId, WeightInfo};

use crate::Method;
use crate::gptq::Hessian;

/// Gives a weight's stored bytes.
pub(crate) type Read<'a> = &'a dyn Fn(&WeightInfo) -> Result<Vec<u8>>;

pub(crate) struct Calibration<'a> {
    device: &'a Arc<dyn Device>,
    original: Layerwise,
    quantized: Layerwise,
}

impl<'a> Calibration<'a> {
    pub(crate) fn new(device: &'a Arc<dyn Device>, windows: &[Window], method: Method) -> Self {
        let quantized = Layerwise::new(if method == Method::Gptq { windows } else { &[] });
        Self { device, original: Layerwise::new(windows), quantized }
    }

    /// The bytes of hidden state that `method` keeps for so many tokens.
    pub(crate) fn state_bytes(graph: &Graph, method: Method, tokens: usize) -> u64 {
        let streams = match method {
            Method::Gptq => 2,
            Method::Ptq => 1,
            Method::Rtn => 0,
        };
        let first = graph.stage(graph.stages()[0]);
        streams * tokens as u64 * first.value(first.outputs[0]).row_bytes() as u64
    }

    fn load(&self, stage: Graph, read: Read<'_>) -> Result<Model> {
        Model::from_graph(stage, self.device, LoadOptions::default(), read)
    }

    fn hessian(&self, sum: Buffer, width: usize) -> Result<Hessian> {
        let hessian = Hessian { width, tokens: self.original.tokens(), lower: self.device.download(&sum)? };
        if hessian.is_finite() { Ok(hessian) } else { Err(hone_engine::Error::NotFinite) }
    }

    /// Passes the text through a stage of the original, and gives the Hessian of each of its values in `taps`.
    pub(crate) fn advance_original(
        &mut self,
        mut stage: Graph,
        read: Read<'_>,
        taps: &[ValueId],
    ) -> Result<Vec<Hessian>> {
        if self.original.windows().is_empty() {
            return Ok(Vec::new());
        }
        let widths: Vec<_> = taps.iter().map(|&tap| stage.value(tap).width).collect();
        stage.outputs.extend(taps);
        let mut stage = self.load(stage, read)?;
        let mut sums = widths.iter().map(|width| self.device.zeros(width * width)).collect::<Result<Vec<_>, _>>()?;
        for window in self.original.windows() {
            for ((tap, sum), &width) in self.original.advance(&mut stage, window)?.iter().zip(&mut sums).zip(&widths) {
                self.device.add_gram(tap, width, sum)?;
            }
        }
        sums.into_iter().zip(widths).map(|(sum, width)| self.hessian(sum, width)).collect()
    }

    pub(crate) fn advance_quantized(&mut self, stage: Graph, read: Read<'_>) -> Result<()> {
        if !self.quantized.windows().is_empty() {
            let mut stage = self.load(stage, read)?;
            self.quantized.windows().try_for_each(|window| self.quantized.advance(&mut stage, window).map(drop))?;
        }
        Ok(())
    }

    /// Runs a partly quantized `block`, which the original has already passed, and gives the Hessian of `tap` and
    /// the products of the block's output error with it.
    pub(crate) fn regress_error(&self, mut block: Graph, read: Read<'_>, tap: ValueId) -> Result<(Hessian, Vec<f32>)> {
        let (width, rows) = (block.value(tap).width, block.value(block.outputs[0]).width);
        block.outputs.push(tap);
        let mut block = self.load(block, read)?;
        let (mut gram, mut products) = (self.device.zeros(width * width)?, self.device.zeros(rows * width)?);
        for window in self.quantized.windows() {
            let (outputs, wanted) = (self.quantized.peek(&mut block, window)?, self.original.state(window));
            self.device.add_regression(&outputs[1], width, &outputs[0], wanted, &mut gram, &mut products)?;
        }
        Ok((self.hessian(gram, width)?, self.device.download(&products)?))
    }

    /// Every hidden state as bytes, window by window.
    pub(crate) fn states(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let states = [&self.original, &self.quantized].map(|text| text.windows().map(|window| text.state(window)));
        states
            .into_iter()
            .flatten()
            .map(|state| Ok(self.device.download(state)?.iter().flat_map(|value| value.to_le_bytes()).collect()))
    }

    /// Takes up what [`Self::states`] gave for the same text and method.
    pub(crate) fn restore(&mut self, mut bytes: &[u8]) -> Result<()> {
        let tokens = self.original.tokens() + self.quantized.tokens();
        let token_bytes = bytes.len() / tokens.max(1);
        for text in [&mut self.original, &mut self.quantized] {
            text.restore(|tokens| {
                let state = bytes.split_off(..tokens * token_bytes).unwrap_or_default();
                Ok(self.device.upload(hone_graph::Format::F32.decode(state))?)
            })?;
        }
        Ok(())
    }
}
