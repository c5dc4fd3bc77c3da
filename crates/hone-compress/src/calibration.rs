//! The calibration text on its way through the original model and, for GPTQ, through the quantized one beside it.

use std::sync::Arc;

use hone_engine::{Layerwise, LoadOptions, Model, Result, Window};
use hone_graph::{Buffer, Device, Graph, Op, Shape, Stage, ValueId, WeightInfo};
use hone_models::Checkpoint;

use crate::Method;
use crate::gptq::Hessian;

/// Gives a weight's bytes, unless they are the source's.
pub(crate) type Read<'a> = &'a dyn Fn(&WeightInfo) -> Result<Option<Vec<u8>>>;

/// A value whose Hessian is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Tap {
    pub value: ValueId,
    /// If it has a part for each chosen expert: the route, and the number of experts. Each gets its own Hessian.
    pub experts: Option<(ValueId, usize)>,
}

impl Tap {
    /// Experts that read the block's own value share its Hessian. Each has one of its own for the value that it makes.
    pub(crate) fn of(block: &Graph, value: ValueId) -> Self {
        let experts = block.nodes.iter().filter(|node| node.inputs.first() == Some(&value)).find_map(|node| {
            let Op::ExpertLinear { weight } = node.op else { return None };
            let Shape::Stack { count, .. } = block.weight(weight).shape else { return None };
            let is_last = block.nodes.iter().any(|next| next.op == Op::Combine && next.inputs[0] == node.outputs[0]);
            is_last.then_some((node.inputs[1], count))
        });
        Self { value, experts }
    }
}

pub(crate) struct Calibration<'a> {
    source: &'a Checkpoint,
    device: &'a Arc<dyn Device>,
    pub original: Layerwise<'a>,
    quantized: Layerwise<'a>,
}

impl<'a> Calibration<'a> {
    pub(crate) fn new(source: &'a Checkpoint, device: &'a Arc<dyn Device>, windows: &[Window], method: Method) -> Self {
        let quantized = Layerwise::new(&source.graph, if method == Method::Gptq { windows } else { &[] });
        Self { source, device, original: Layerwise::new(&source.graph, windows), quantized }
    }

    /// The bytes of hidden state that `method` keeps for so many tokens.
    pub(crate) fn state_bytes(graph: &Graph, method: Method, tokens: usize) -> u64 {
        let streams = match method {
            Method::Gptq => 2,
            Method::Ptq => 1,
            Method::Rtn => 0,
        };
        let carried =
            |stage| graph.carried_after(stage).into_iter().map(|id| graph.value(id).row_bytes()).sum::<usize>();
        let widest = graph.stages().into_iter().filter(|&stage| stage != Stage::Head).map(carried).max();
        streams * tokens as u64 * widest.unwrap_or(0) as u64
    }

    /// The most memory that a block takes with its Hessians.
    pub(crate) fn block_bytes(graph: &Graph, method: Method) -> u64 {
        let stages = graph.stages().into_iter().map(|stage| graph.stage(stage));
        // An expert's last matrix has a Hessian of its own, and two more are being worked on.
        let hessians_of = |weight: &WeightInfo| match weight.shape {
            Shape::Stack { count, columns, .. } if weight.name.contains("down") => (count + 2) * columns * columns,
            Shape::Matrix { columns, .. } | Shape::Stack { columns, .. } => 3 * columns * columns,
            _ => 0,
        };
        let hessians = graph.weights.iter().map(hessians_of).max().filter(|_| method != Method::Rtn).unwrap_or(0);
        3 * stages.map(|stage| stage.resident_bytes()).max().unwrap_or(0) + 4 * hessians as u64
    }

    pub(crate) fn load(&self, stage: Graph, read: Read<'_>) -> Result<Model> {
        Model::load_changed(stage, &self.source.tensors, self.device, LoadOptions::default(), read)
    }

    fn hessian(&self, sum: Buffer, width: usize, tokens: usize) -> Result<Hessian> {
        let hessian = Hessian::of_lower(width, tokens, self.device.download(&sum)?);
        if hessian.is_finite() { Ok(hessian) } else { Err(hone_engine::Error::NotFinite) }
    }

    /// Passes the text through a stage of the original, and gives the Hessians of each of `taps`.
    pub(crate) fn advance_original(&mut self, mut stage: Graph, taps: &[Tap]) -> Result<Vec<Vec<Hessian>>> {
        if self.original.windows().is_empty() {
            return Ok(Vec::new());
        }
        let mut sums = Vec::new();
        for &Tap { value, experts } in taps {
            let width = stage.value(value).width / experts.map_or(1, |(route, _)| stage.value(route).width / 2);
            let zeros = (0..experts.map_or(1, |(_, count)| count)).map(|_| Ok((self.device.zeros(width * width)?, 0)));
            sums.push((width, zeros.collect::<Result<Vec<_>>>()?));
            stage.outputs.extend(std::iter::once(value).chain(experts.map(|(route, _)| route)));
        }
        let (mut stage, tokens) = (self.load(stage, &|_| Ok(None))?, self.original.tokens());
        for window in self.original.windows() {
            let (len, mut outputs) = (self.original.len_of(window), self.original.advance(&mut stage, window)?.iter());
            for (tap, (width, sums)) in taps.iter().zip(&mut sums) {
                let x = outputs.next().expect("a tap is an output");
                match tap.experts.and_then(|_| outputs.next()) {
                    Some(routes) => self.add_by_expert(x, routes, [len, *width], sums)?,
                    None => sums[0].1 = self.device.add_gram(x, *width, &mut sums[0].0).map(|()| tokens)?,
                }
            }
        }
        let hessians = |(width, sums): (usize, Vec<_>)| {
            sums.into_iter().map(|(sum, tokens)| self.hessian(sum, width, tokens)).collect()
        };
        sums.into_iter().map(hessians).collect()
    }

    /// Adds each part of `x` to the sum of the expert that it is for, and counts it.
    fn add_by_expert(
        &self,
        x: &Buffer,
        routes: &Buffer,
        [tokens, width]: [usize; 2],
        sums: &mut [(Buffer, usize)],
    ) -> Result<()> {
        let (x, routes, mut rows) =
            (self.device.download(x)?, self.device.download(routes)?, vec![Vec::new(); sums.len()]);
        let experts = routes.chunks_exact(routes.len() / tokens).flat_map(|route| &route[..route.len() / 2]);
        experts.zip(x.chunks_exact(width)).for_each(|(&expert, part)| rows[expert as usize].extend_from_slice(part));
        for (rows, (sum, count)) in rows.into_iter().zip(sums).filter(|(rows, _)| !rows.is_empty()) {
            *count += rows.len() / width;
            self.device.add_gram(&self.device.upload(rows)?, width, sum)?;
        }
        Ok(())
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
        Ok((self.hessian(gram, width, self.original.tokens())?, self.device.download(&products)?))
    }

    /// Every hidden state as bytes, window by window.
    pub(crate) fn states(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let states =
            [&self.original, &self.quantized].map(|text| text.windows().flat_map(|window| text.states(window)));
        states
            .into_iter()
            .flatten()
            .map(|state| Ok(self.device.download(state)?.iter().flat_map(|value| value.to_le_bytes()).collect()))
    }

    /// Takes up what [`Self::states`] gave after `stage`, for the same text and method.
    pub(crate) fn restore(&mut self, stage: Stage, mut bytes: &[u8]) -> Result<()> {
        for text in [&mut self.original, &mut self.quantized] {
            text.restore(stage, |len| {
                let state = bytes.split_off(..len * size_of::<f32>()).unwrap_or_default();
                Ok(self.device.upload(hone_graph::Format::F32.decode(state))?)
            })?;
        }
        Ok(())
    }
}
