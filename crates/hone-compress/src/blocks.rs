//! Quantizes a model one block at a time, saving each block and the calibration state after it.

use std::collections::HashMap;
use std::path::Path;

use hone_engine::Window;
use hone_graph::{Graph, Op, Shape, Stage, ValueId, WeightId, WeightInfo};
use hone_io::WorkFolder;
use hone_kernels::Grid;
use hone_models::Checkpoint;
use hone_models::gguf::{Metadata, Writer};

use crate::calibration::{Calibration, Tap};
use crate::encode::{Rounding, encode, encode_rows};
use crate::gptq::Hessian;
use crate::{Error, Method, Resources, Result};

/// The piece with the number of finished blocks, then the hidden states after them.
const POSITION: &str = "position";

/// One block's tensors in their new formats, and what the report should say of them.
#[derive(Default)]
struct Piece {
    tensors: HashMap<String, Vec<u8>>,
    notes: Vec<String>,
}

impl Piece {
    /// The tensors in the block's order, then the notes as JSON.
    fn to_bytes(&self, block: &Graph) -> Vec<u8> {
        let mut bytes = block.weights.iter().map(|weight| &self.tensors[&weight.name][..]).collect::<Vec<_>>().concat();
        bytes.extend(serde_json::to_vec(&self.notes).expect("strings"));
        bytes
    }

    fn from_bytes(mut bytes: &[u8], block: &Graph) -> Option<Self> {
        let tensors = block.weights.iter().map(|w| Some((w.name.clone(), bytes.split_off(..w.bytes())?.to_vec())));
        Some(Self { tensors: tensors.collect::<Option<_>>()?, notes: serde_json::from_slice(bytes).ok()? })
    }
}

pub(crate) struct Quantizer<'a> {
    pub source: &'a Checkpoint,
    /// The source's graph with the new formats.
    pub target: &'a Graph,
    pub method: Method,
    pub work: &'a WorkFolder,
    pub resources: Resources<'a>,
}

impl Quantizer<'_> {
    fn blocks(&self) -> Vec<Stage> {
        self.target.stages().into_iter().filter(|stage| matches!(stage, Stage::Block(_))).collect()
    }

    fn saved(&self, stage: Stage) -> Option<Piece> {
        Piece::from_bytes(&self.work.load(&stage.to_string())?, &self.target.stage(stage))
    }

    /// Saves a piece for every block that has none, and gives all the blocks' notes.
    pub(crate) fn run(&self, windows: &[Window]) -> Result<Vec<String>> {
        let (progress, blocks) = (self.resources.progress, self.blocks());
        let mut text = Calibration::new(self.source, self.resources.device, windows, self.method);
        let mut notes = self.resume(&blocks, &mut text)?;
        progress.begin("Quantizing blocks", (blocks.len() - notes.len()) as u64);
        if notes.is_empty() {
            text.advance_original(self.source.graph.stage(Stage::Embedding), &[])?;
            text.advance_quantized(self.target.stage(Stage::Embedding), &|weight| {
                self.encode_uncalibrated(weight).map(Some)
            })?;
        }
        for &stage in &blocks[notes.len()..] {
            let (block, piece) = (self.target.stage(stage), self.quantize(stage, &mut text)?);
            self.work.save(&stage.to_string(), &piece.to_bytes(&block))?;
            let is_last = Some(&stage) == blocks.last();
            if !is_last {
                text.advance_quantized(block, &|weight| Ok(piece.tensors.get(&weight.name).cloned()))?;
            }
            notes.push(piece.notes);
            let count = std::iter::once(Ok((notes.len() as u32).to_le_bytes().to_vec()));
            self.work.save_parts(POSITION, count.chain(text.states().take_while(|_| !is_last)))?;
            progress.advance(1);
        }
        progress.end();
        Ok(notes.concat())
    }

    /// The notes of each block that an earlier run finished: none, unless all of that run's work is intact.
    fn resume(&self, blocks: &[Stage], text: &mut Calibration<'_>) -> Result<Vec<Vec<String>>> {
        let position = self.work.load(POSITION).unwrap_or_default();
        let Some((&count, states)) = position.split_first_chunk() else { return Ok(Vec::new()) };
        let finished = blocks.iter().take(u32::from_le_bytes(count) as usize);
        let Some(notes) = finished.map(|&stage| Some(self.saved(stage)?.notes)).collect::<Option<Vec<_>>>() else {
            tracing::warn!("starting again: a finished block in {} is damaged", self.work.path().display());
            return Ok(Vec::new());
        };
        tracing::info!("resuming: {} of {} blocks are done", notes.len(), blocks.len());
        notes.len().checked_sub(1).map(|last| text.restore(blocks[last], states)).transpose()?;
        Ok(notes)
    }

    fn encode(&self, target: &WeightInfo, how: Rounding<'_>) -> hone_engine::Result<Vec<u8>> {
        Ok(encode(self.resources.host, &self.source.tensors, target, how)?)
    }

    /// For tensors without a Hessian. At 8 bits a search gains too little to be worth its time.
    fn encode_uncalibrated(&self, target: &WeightInfo) -> hone_engine::Result<Vec<u8>> {
        let uniform = vec![1.0; target.shape.columns()];
        let plain = self.method == Method::Rtn || Grid::of(target.format) == Some(Grid::Q8_0);
        self.encode(target, if plain { Rounding::Nearest } else { Rounding::Searched(&uniform) })
    }

    /// Under GPTQ the block's last product goes last, and is also fitted to undo the error of everything before it.
    fn quantize(&self, stage: Stage, text: &mut Calibration<'_>) -> Result<Piece> {
        let (source, block, mut piece) = (self.source.graph.stage(stage), self.target.stage(stage), Piece::default());
        let mut groups = if self.method == Method::Rtn { Vec::new() } else { block.linear_inputs() };
        groups.retain(|(_, weights)| weights.iter().any(|&id| !block.weight(id).format.is_float()));
        let last =
            groups.pop_if(|(input, weights)| self.method == Method::Gptq && feeds_output(&block, *input, weights));
        let taps: Vec<_> = groups.iter().map(|(input, _)| tap(&block, *input)).collect();
        for ((_, weights), hessians) in groups.iter().zip(text.advance_original(source.clone(), &taps)?) {
            self.fit(&mut piece, &block, weights, &hessians, None)?;
        }
        if let Some((input, weights)) = last {
            let mut partial = source;
            for (weight, target) in partial.weights.iter_mut().zip(&block.weights) {
                weight.format = if piece.tensors.contains_key(&weight.name) { target.format } else { weight.format };
            }
            let read = |weight: &WeightInfo| Ok(piece.tensors.get(&weight.name).cloned());
            let (hessian, error_products) = text.regress_error(partial, &read, input)?;
            self.fit(&mut piece, &block, &weights, &[hessian], Some(&error_products))?;
        }
        for weight in &block.weights {
            if !piece.tensors.contains_key(&weight.name) {
                piece.tensors.insert(weight.name.clone(), self.encode_uncalibrated(weight)?);
            }
        }
        Ok(piece)
    }

    /// Rounds weights that share an input, with one Hessian for all their rows or one for each expert's.
    fn fit(
        &self,
        piece: &mut Piece,
        block: &Graph,
        weights: &[WeightId],
        hessians: &[Hessian],
        error_products: Option<&[f32]>,
    ) -> Result<()> {
        let weights: Vec<_> = weights.iter().map(|&id| block.weight(id)).collect();
        for (part, hessian) in hessians.iter().enumerate() {
            let (importance, mut factor) = (hessian.importance(), None);
            if self.method == Method::Gptq {
                factor = hessian.factor();
                let names: Vec<_> = weights.iter().map(|weight| &weight.name[..]).collect();
                piece.notes.extend(hessian.damping_note(factor.as_ref(), &names.join(", ")));
            }
            let how = factor
                .as_ref()
                .map_or(Rounding::Searched(&importance), |factor| Rounding::Gptq { factor, error_products });
            for weight in &weights {
                let rows = weight.shape.rows() / hessians.len();
                let bytes = encode_rows(
                    self.resources.host,
                    &self.source.tensors,
                    weight,
                    part * rows..(part + 1) * rows,
                    how,
                )?;
                piece.tensors.entry(weight.name.clone()).or_default().extend(bytes);
            }
        }
        piece.notes.dedup();
        Ok(())
    }

    /// Puts the pieces, and the tensors outside the blocks, into one file.
    pub(crate) fn write(&self, path: &Path, metadata: &Metadata, tensors: &[WeightInfo]) -> Result<()> {
        let in_block = |stage| self.target.stage(stage).weights.into_iter().map(move |weight| (weight.name, stage));
        let stages: HashMap<_, _> = self.blocks().into_iter().flat_map(in_block).collect();
        let lost =
            |stage| Error::from(hone_io::Error::content(self.work.path(), format!("{stage} was removed or damaged")));
        self.resources.progress.begin("Writing the file", tensors.len() as u64);
        let (mut writer, mut piece) = (Writer::create(path, metadata, tensors)?, Piece::default());
        for tensor in tensors {
            if let Some(&stage) = stages.get(&tensor.name).filter(|_| !piece.tensors.contains_key(&tensor.name)) {
                piece = self.saved(stage).ok_or_else(|| lost(stage))?;
            }
            let bytes = piece.tensors.remove(&tensor.name).map_or_else(|| self.encode_uncalibrated(tensor), Ok)?;
            writer.write_tensor(&bytes)?;
            self.resources.progress.advance(1);
        }
        Ok(writer.finish()?)
    }
}

/// Experts that read the block's own value share its Hessian. Each has one of its own for the value that it makes.
fn tap(block: &Graph, value: ValueId) -> Tap {
    let experts = block.nodes.iter().filter(|node| node.inputs.first() == Some(&value)).find_map(|node| {
        let Op::ExpertLinear { weight } = node.op else { return None };
        let Shape::Stack { count, .. } = block.weight(weight).shape else { return None };
        let is_last = block.nodes.iter().any(|next| next.op == Op::Combine && next.inputs[0] == node.outputs[0]);
        is_last.then_some((node.inputs[1], count))
    });
    Tap { value, experts }
}

/// Whether the product of `input` and these weights is added straight into the block's output.
fn feeds_output(block: &Graph, input: ValueId, weights: &[WeightId]) -> bool {
    let [.., product, add] = &block.nodes[..] else { return false };
    (weights.len() == 1 && product.op.matrices() == weights && product.inputs == [input])
        && (add.op == Op::Add && add.inputs.contains(&product.outputs[0]) && add.outputs == block.outputs)
}
