//! Reads the header of a safetensors file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hone_graph::Format;
use hone_io::{IoContext, bytes_text};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::tensors::{Location, Tensor, Tensors, damaged};
use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Adds the file's tensors to `tensors`, under their own names.
pub(crate) fn read_into(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let mut file = File::open(path).doing("open", path)?;
    let file_len = file.metadata().doing("read", path)?.len();
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|_| damaged(path, "it is too short to have a header"))?;
    if &prefix == b"version " {
        return Err(
            hone_io::Error::content(path, "this is a Git LFS pointer, not the weights; run `git lfs pull`").into()
        );
    }
    let header_len = u64::from_le_bytes(prefix);
    if header_len > MAX_HEADER_BYTES.min(file_len.saturating_sub(8)) {
        let (claimed, actual) = (bytes_text(header_len), bytes_text(file_len));
        return Err(damaged(path, format!("it claims a header of {claimed}, in a file of {actual}")));
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header).doing("read", path)?;
    // Deserializing checks that the tensors fill the data without gaps or overlaps, and match their shapes.
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| damaged(path, format!("its header is wrong ({error})")))?;
    let (described, present) = (metadata.data_len() as u64, file_len - 8 - header_len);
    if described != present {
        return Err(damaged(path, format!("its header describes {described} bytes of data, but it has {present}")));
    }
    let file = tensors.add_file(path)?;
    for name in metadata.offset_keys() {
        let info = metadata.info(&name).expect("the name came from the header");
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => return Err(Error::Unsupported(format!("the tensor type {other:?}, of {name:?},"))),
        };
        let offset = 8 + header_len + info.data_offsets.0 as u64;
        tensors.insert(name, Tensor::new(format, info.shape.clone(), Location::File { file, offset }))?;
    }
    Ok(())
}
