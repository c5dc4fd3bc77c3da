//! Writes a GGUF file tensor by tensor, so that no more than one is in memory.

use std::path::Path;

use hone_graph::{Format, WeightInfo};
use hone_io::AtomicFile;

use super::{ALIGNMENT_KEY, ARRAY_CODE, DEFAULT_ALIGNMENT, MAGIC, Metadata, TEXT_CODE, Value, type_code};
use crate::Result;

pub struct Writer {
    file: AtomicFile,
    /// The sizes of the tensors still to come.
    pending: std::vec::IntoIter<usize>,
}

impl Writer {
    /// Writes the header. The data of `tensors` must follow in the same order.
    pub fn create(path: &Path, metadata: &Metadata, tensors: &[WeightInfo]) -> Result<Self> {
        let mut file = AtomicFile::create(path)?;
        file.write(&header(metadata, tensors))?;
        Ok(Self { file, pending: tensors.iter().map(WeightInfo::bytes).collect::<Vec<_>>().into_iter() })
    }

    pub fn write_tensor(&mut self, bytes: &[u8]) -> Result<()> {
        assert_eq!(Some(bytes.len()), self.pending.next(), "a tensor differs from its header");
        self.file.write(bytes)?;
        Ok(self.file.write(&[0; DEFAULT_ALIGNMENT][..padded(bytes.len()) - bytes.len()])?)
    }

    pub fn finish(self) -> Result<()> {
        assert_eq!(self.pending.len(), 0, "a tensor was left out");
        Ok(self.file.commit()?)
    }
}

/// The size of the file that [`Writer`] makes of these.
pub fn file_bytes(metadata: &Metadata, tensors: &[WeightInfo]) -> u64 {
    (header(metadata, tensors).len() + tensors.iter().map(|tensor| padded(tensor.bytes())).sum::<usize>()) as u64
}

/// The format that holds the most values.
pub fn main_format(tensors: &[WeightInfo]) -> Format {
    let share =
        |format: &Format| tensors.iter().filter(|t| t.format == *format).map(|t| t.shape.values()).sum::<usize>();
    Format::ALL.into_iter().max_by_key(share).unwrap_or(Format::F32)
}

/// Records that most tensors have `format`, in llama.cpp's numbering of file types.
pub fn set_file_type(metadata: &mut Metadata, format: Format) {
    let file_type: u32 = match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q4_1 => 3,
        Format::Q8_0 => 7,
        Format::Q5_0 => 8,
        Format::Q5_1 => 9,
        Format::Q4K => 14,
        Format::Q5K => 16,
        Format::Q6K => 18,
        Format::Iq4Nl => 25,
        Format::Bf16 => 32,
        Format::Q2K => 10,
        Format::Q3K => 11,
        Format::Iq2Xxs => 19,
        Format::Iq2Xs => 20,
        Format::Iq3Xxs => 23,
        Format::Iq1S => 24,
        Format::Iq3S => 26,
        Format::Iq2S => 28,
        Format::Iq4Xs => 30,
        Format::Iq1M => 31,
        Format::Mxfp4 => 38,
    };
    metadata.set("general.file_type", file_type);
    metadata.set("general.quantization_version", 2u32);
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(DEFAULT_ALIGNMENT)
}

fn header(metadata: &Metadata, tensors: &[WeightInfo]) -> Vec<u8> {
    let mut entries: Vec<_> = metadata.0.iter().filter(|(key, _)| *key != ALIGNMENT_KEY).collect();
    // Readers that stop early look for the architecture first and not beyond the vocabulary.
    entries.sort_by_key(|(key, _)| (*key != "general.architecture", key.starts_with("tokenizer.")));
    let mut out = Bytes(MAGIC.to_vec());
    out.u32(3).u64(tensors.len()).u64(entries.len());
    for (key, value) in entries {
        out.text(key);
        match value {
            Value::Number(kind, bytes) => out.u32(*kind as u32).raw(bytes),
            Value::Numbers(kind, bytes) => {
                out.u32(ARRAY_CODE).u32(*kind as u32).u64(bytes.len() / kind.size()).raw(bytes)
            }
            Value::Text(text) => out.u32(TEXT_CODE).text(text),
            Value::Texts(texts) => {
                texts.iter().fold(out.u32(ARRAY_CODE).u32(TEXT_CODE).u64(texts.len()), |out, text| out.text(text))
            }
        };
    }
    let mut offset = 0;
    for tensor in tensors {
        let dims = tensor.shape.dims();
        dims.iter().rev().fold(out.text(&tensor.name).u32(dims.len() as u32), |out, &dim| out.u64(dim));
        out.u32(type_code(tensor.format)).u64(offset);
        offset += padded(tensor.bytes());
    }
    out.0.resize(padded(out.0.len()), 0);
    out.0
}

struct Bytes(Vec<u8>);

impl Bytes {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    fn u64(&mut self, value: usize) -> &mut Self {
        self.raw(&(value as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.u64(text.len()).raw(text.as_bytes())
    }
}
