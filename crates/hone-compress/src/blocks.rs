//! Quantizes a model one block at a time. Each block is fitted to what the quantized blocks before it really give.

use std::collections::HashMap;
use std::path::Path;

use hone_engine::{Layerwise, LoadOptions, Model, Window};
use hone_graph::{Graph, Stage, WeightInfo};
use hone_io::WorkFolder;
use hone_kernels::Grid;
use hone_models::Checkpoint;
use hone_models::gguf::{Metadata, Writer};

use crate::encode::{Rounding, encode};
use crate::gptq::{DAMPING, Hessian};
use crate::{Error, Method, Resources, Result};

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
    pub(crate) fn run(&self, calibration: &[Window]) -> Result<Vec<String>> {
        let (progress, blocks) = (self.resources.progress, self.blocks());
        let finished: Vec<_> = blocks.iter().map_while(|&stage| Some(self.saved(stage)?.notes)).collect();
        let (done, left) = blocks.split_at(finished.len());
        let mut notes = finished.concat();
        if !done.is_empty() {
            tracing::info!("resuming: {} of {} blocks are done", done.len(), blocks.len());
        }
        let mut text = Layerwise::new(if left.is_empty() { &[] } else { calibration });
        let embedding = self.target.stage(Stage::Embedding);
        self.advance(&mut text, embedding, |weight| self.encode_uncalibrated(weight))?;
        if !done.is_empty() && !text.windows().is_empty() {
            // Hidden states are as large as a block and quick to make again, so they are not saved.
            progress.begin("Replaying the finished blocks", done.len() as u64);
            for &stage in done {
                self.advance_through(&mut text, stage, self.saved(stage).ok_or_else(|| self.lost(stage))?)?;
                progress.advance(1);
            }
        }
        progress.begin("Quantizing blocks", left.len() as u64);
        for &stage in left {
            let piece = self.quantize(stage, &text)?;
            self.work.save(&stage.to_string(), &piece.to_bytes(&self.target.stage(stage)))?;
            notes.extend_from_slice(&piece.notes);
            if Some(&stage) != left.last() {
                self.advance_through(&mut text, stage, piece)?;
            }
            progress.advance(1);
        }
        progress.end();
        Ok(notes)
    }

    fn lost(&self, stage: Stage) -> Error {
        hone_io::Error::content(self.work.path(), format!("{stage} was removed or damaged during the run")).into()
    }

    fn advance_through(&self, text: &mut Layerwise, stage: Stage, mut piece: Piece) -> Result<()> {
        let take =
            |weight: &WeightInfo| Ok(piece.tensors.remove(&weight.name).expect("a piece has its block's tensors"));
        self.advance(text, self.target.stage(stage), take)
    }

    fn advance(
        &self,
        text: &mut Layerwise,
        graph: Graph,
        read: impl FnMut(&WeightInfo) -> hone_engine::Result<Vec<u8>>,
    ) -> Result<()> {
        if !text.windows().is_empty() {
            let mut stage = Model::from_graph(graph, self.resources.device, LoadOptions::default(), read)?;
            text.windows().try_for_each(|window| text.advance(&mut stage, window).map(drop))?;
        }
        Ok(())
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

    fn quantize(&self, stage: Stage, text: &Layerwise) -> Result<Piece> {
        let (block, mut piece) = (self.target.stage(stage), Piece::default());
        if self.method != Method::Rtn {
            for ((_, weights), hessian) in block.linear_inputs().into_iter().zip(self.hessians(stage, text)?) {
                let weights: Vec<_> = weights.into_iter().map(|id| block.weight(id)).collect();
                let factor = (self.method == Method::Gptq).then(|| hessian.factor());
                let damping = factor.as_ref().map(|factor| factor.as_ref().map(|factor| factor.damping));
                piece.notes.extend(damping.and_then(|damping| damping_note(&weights, damping)));
                let importance = hessian.importance();
                let how = factor.iter().flatten().next().map_or(Rounding::Searched(&importance), Rounding::Gptq);
                for weight in weights {
                    piece.tensors.insert(weight.name.clone(), self.encode(weight, how)?);
                }
            }
        }
        for weight in &block.weights {
            if !piece.tensors.contains_key(&weight.name) {
                piece.tensors.insert(weight.name.clone(), self.encode_uncalibrated(weight)?);
            }
        }
        Ok(piece)
    }

    /// Runs the original block on the text, with a tap on the input of each product.
    fn hessians(&self, stage: Stage, text: &Layerwise) -> Result<Vec<Hessian>> {
        let device = self.resources.device;
        let mut block = self.source.graph.stage(stage);
        block.outputs = block.linear_inputs().into_iter().map(|(input, _)| input).collect();
        block.drop_unused_nodes();
        let widths: Vec<_> = block.outputs.iter().map(|&tap| block.value(tap).width).collect();
        let read = |weight: &WeightInfo| Ok(self.source.tensors.read(&weight.name)?);
        let mut block = Model::from_graph(block, device, LoadOptions::default(), read)?;
        let mut sums = widths.iter().map(|width| device.zeros(width * width)).collect::<Result<Vec<_>, _>>()?;
        for window in text.windows() {
            for ((tap, sum), &width) in text.peek(&mut block, window)?.iter().zip(&mut sums).zip(&widths) {
                device.add_gram(tap, width, sum)?;
            }
        }
        let hessians = sums.into_iter().zip(widths).map(|(sum, width)| {
            let hessian = Hessian { width, lower: device.download(&sum)? };
            if hessian.is_finite() { Ok(hessian) } else { Err(hone_engine::Error::NotFinite.into()) }
        });
        hessians.collect()
    }

    /// Puts the pieces, and the tensors outside the blocks, into one file.
    pub(crate) fn write(&self, path: &Path, metadata: &Metadata, tensors: &[WeightInfo]) -> Result<()> {
        let in_block = |stage| self.target.stage(stage).weights.into_iter().map(move |weight| (weight.name, stage));
        let stages: HashMap<_, _> = self.blocks().into_iter().flat_map(in_block).collect();
        self.resources.progress.begin("Writing the file", tensors.len() as u64);
        let (mut writer, mut piece) = (Writer::create(path, metadata, tensors)?, Piece::default());
        for tensor in tensors {
            if let Some(&stage) = stages.get(&tensor.name).filter(|_| !piece.tensors.contains_key(&tensor.name)) {
                piece = self.saved(stage).ok_or_else(|| self.lost(stage))?;
            }
            writer.write_tensor(
                &piece.tensors.remove(&tensor.name).map_or_else(|| self.encode_uncalibrated(tensor), Ok)?,
            )?;
            self.resources.progress.advance(1);
        }
        Ok(writer.finish()?)
    }
}

/// `damping` is what the Hessian of these weights needed, or `None` if none was enough.
fn damping_note(weights: &[&WeightInfo], damping: Option<f32>) -> Option<String> {
    let names = weights.iter().map(|weight| &weight.name[..]).collect::<Vec<_>>().join(", ");
    match damping {
        Some(damping) if damping <= DAMPING => None,
        Some(damping) => Some(format!(
            "The Hessian of {names} would not factor, so its damping was raised from {DAMPING} to {} times its \
             median diagonal. More calibration text, or more varied text, may help.",
            hone_report::number(damping.into(), 1)
        )),
        None => Some(format!("The Hessian of {names} would not factor with any damping, so it got no error feedback.")),
    }
}
