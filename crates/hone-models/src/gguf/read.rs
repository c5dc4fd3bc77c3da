//! Reads a GGUF header. No count in it is believed before the bytes it implies are known to be there.

use hone_io::{IoContext, bytes_text};

use super::{ALIGNMENT_KEY, ARRAY_CODE, DEFAULT_ALIGNMENT, MAGIC, Metadata, Number, TEXT_CODE, Value, format_of};
use crate::tensors::{Opened, Tensor, Tensors};
use crate::{Error, Result};

const MAX_HEADER_BYTES: u64 = 256_000_000;
const MAX_ENTRIES: u64 = 100_000;

struct Header<'a> {
    file: Opened<'a>,
    position: u64,
}

/// Adds one file's tensors to `tensors`. `check` sees the metadata first, so that it can name the deeper reason for
/// a refusal.
pub(super) fn read_file(
    file: Opened<'_>,
    tensors: &mut Tensors,
    check: impl FnOnce(&Metadata) -> Result<()>,
) -> Result<Metadata> {
    let mut header = Header { file, position: 0 };
    if header.file.len < 4 || header.array()? != *MAGIC {
        let problem = "this is not a GGUF file; for a safetensors checkpoint, give its folder";
        return Err(hone_io::Error::content(&header.file.path, problem).into());
    }
    let version = header.u32()?;
    if !(2..=3).contains(&version) {
        let big_endian = (2..=3).contains(&version.swap_bytes());
        return Err(Error::Unsupported(if big_endian {
            "big-endian GGUF".into()
        } else {
            format!("GGUF version {version}")
        }));
    }
    let (tensor_count, key_count) = (header.u64()?, header.u64()?);
    if tensor_count.max(key_count) > MAX_ENTRIES {
        return Err(header.damaged(format!("it claims {tensor_count} tensors and {key_count} keys")));
    }
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = header.text()?;
        if metadata.0.insert(key.clone(), header.value(&key)?).is_some() {
            return Err(header.damaged(format!("it has the key {key:?} twice")));
        }
    }
    check(&metadata)?;
    let alignment = metadata.whole(ALIGNMENT_KEY)?.map_or(DEFAULT_ALIGNMENT as u64, u64::from);
    if !alignment.is_power_of_two() {
        return Err(header.damaged(format!("its alignment, {alignment}, is not a power of two")));
    }
    let entries = (0..tensor_count).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;
    header.place(entries, alignment, tensors)?;
    Ok(metadata)
}

struct Entry {
    name: String,
    format: hone_kernels::Format,
    dims: Vec<usize>,
    offset: u64,
    bytes: u64,
}

impl Header<'_> {
    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        self.file.damaged(problem)
    }

    /// Checks that `count` items of at least `size` bytes can follow.
    fn expect(&self, count: u64, size: u64) -> Result<()> {
        match count.checked_mul(size).and_then(|bytes| bytes.checked_add(self.position)) {
            Some(end) if end <= self.file.len.min(MAX_HEADER_BYTES) => Ok(()),
            Some(end) if end <= self.file.len => {
                Err(self.damaged(format!("its header is over the limit of {}", bytes_text(MAX_HEADER_BYTES))))
            }
            _ => Err(self.damaged("its header runs past the end of the file")),
        }
    }

    fn bytes(&mut self, count: u64, size: u64) -> Result<Vec<u8>> {
        self.expect(count, size)?;
        let mut bytes = vec![0; (count * size) as usize];
        self.file.reader.read_exact(&mut bytes).doing("read", &self.file.path)?;
        self.position += count * size;
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.bytes(1, N as u64)?.try_into().expect("N bytes were read"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.u64()?;
        String::from_utf8(self.bytes(len, 1)?).map_err(|_| self.damaged("a string in its header is not UTF-8"))
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        let mut code = self.u32()?;
        let mut count = None;
        if code == ARRAY_CODE {
            (code, count) = (self.u32()?, Some(self.u64()?));
        }
        match (Number::from_code(code), count) {
            (Some(kind), None) => Ok(Value::Number(kind, self.bytes(1, kind.size() as u64)?)),
            (Some(kind), Some(count)) => Ok(Value::Numbers(kind, self.bytes(count, kind.size() as u64)?)),
            (None, None) if code == TEXT_CODE => self.text().map(Value::Text),
            (None, Some(count)) if code == TEXT_CODE => {
                self.expect(count, 8)?;
                (0..count).map(|_| self.text()).collect::<Result<_>>().map(Value::Texts)
            }
            _ if code == ARRAY_CODE => Err(Error::Unsupported(format!("the nested array in {key:?}"))),
            _ => Err(self.damaged(format!("{key:?} has the unknown value type {code}"))),
        }
    }

    fn tensor(&mut self) -> Result<Entry> {
        let (name, rank) = (self.text()?, self.u32()?);
        if !(1..=4).contains(&rank) {
            return Err(self.damaged(format!("the tensor {name:?} claims {rank} dimensions")));
        }
        let inner_first = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let (code, offset) = (self.u32()?, self.u64()?);
        let format =
            format_of(code).map_err(|kind| Error::Unsupported(format!("the tensor type {kind}, of {name:?},")))?;
        let values = inner_first.iter().try_fold(1u64, |product, &dim| product.checked_mul(dim));
        let values = values.filter(|&values| (1..1 << 48).contains(&values));
        match values.filter(|_| inner_first[0].is_multiple_of(format.block_len() as u64)) {
            Some(values) => {
                let dims = inner_first.iter().rev().map(|&dim| dim as usize).collect();
                Ok(Entry { name, format, dims, offset, bytes: format.bytes(values as usize) as u64 })
            }
            None => Err(self.damaged(format!("the {format} tensor {name:?} cannot have the shape {inner_first:?}"))),
        }
    }

    fn place(self, mut entries: Vec<Entry>, alignment: u64, tensors: &mut Tensors) -> Result<()> {
        let data_start = self.position.next_multiple_of(alignment);
        tensors.files.push(self.file.path.clone());
        entries.sort_by_key(|entry| entry.offset);
        let mut previous_end = 0;
        for Entry { name, format, dims, offset, bytes } in entries {
            if offset < previous_end || !offset.is_multiple_of(alignment) {
                return Err(self.damaged(format!("the tensor {name:?} overlaps another, or is not aligned")));
            }
            previous_end = offset.saturating_add(bytes);
            if data_start.saturating_add(previous_end) > self.file.len {
                return Err(self.damaged(format!("the tensor {name:?} runs past the end of the file")));
            }
            tensors
                .insert(name, Tensor::stored(format, dims, self.file.extent(data_start + offset, bytes as usize)))?;
        }
        Ok(())
    }
}
