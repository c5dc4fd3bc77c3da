//! The tensors of a checkpoint, read from disk one at a time.
//!
//! Files are read, not mapped: weights are repacked anyway, and a mapping would keep the second copy resident.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hone_graph::{Format, Shape, WeightInfo};
use hone_io::IoContext;

use crate::{Error, Result};

pub(crate) enum Location {
    File { file: usize, offset: u64 },
    Memory(Vec<u8>),
}

pub(crate) struct Tensor {
    pub format: Format,
    /// Outermost first.
    pub dims: Vec<usize>,
    pub location: Location,
    /// Set where each head's rows are stored as two rotary halves, which reading interleaves.
    pub split_head_rows: Option<usize>,
}

impl Tensor {
    pub(crate) fn new(format: Format, dims: Vec<usize>, location: Location) -> Self {
        Self { format, dims, location, split_head_rows: None }
    }
}

#[derive(Default)]
pub struct Tensors {
    files: Vec<(PathBuf, File)>,
    pub(crate) by_name: BTreeMap<String, Tensor>,
}

pub(crate) fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    let problem = format!("the file is truncated or damaged: {problem}; download or copy it again");
    hone_io::Error::content(path, problem).into()
}

impl Tensors {
    pub(crate) fn add_file(&mut self, path: &Path) -> Result<usize> {
        self.files.push((path.to_owned(), File::open(path).doing("open", path)?));
        Ok(self.files.len() - 1)
    }

    pub(crate) fn insert(&mut self, name: String, tensor: Tensor) -> Result<()> {
        match self.by_name.insert(name.clone(), tensor) {
            Some(_) => Err(Error::Invalid(format!("it has the tensor {name:?} twice"))),
            None => Ok(()),
        }
    }

    /// The files that hold the weights.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    fn get(&self, name: &str) -> Result<&Tensor> {
        self.by_name.get(name).ok_or_else(|| Error::Invalid(format!("the tensor {name} is missing")))
    }

    pub fn info(&self, name: &str) -> Result<WeightInfo> {
        let tensor = self.get(name)?;
        let shape = match tensor.dims[..] {
            [len] => Shape::Vector(len),
            [rows, columns] => Shape::Matrix { rows, columns },
            _ => return Err(Error::Invalid(format!("the tensor {name} has the shape {:?}", tensor.dims))),
        };
        Ok(WeightInfo { name: name.to_owned(), format: tensor.format, shape })
    }

    /// A tensor that must have the `shape` that the model's settings give it.
    pub(crate) fn shaped(&self, name: &str, shape: Shape) -> Result<WeightInfo> {
        let info = self.info(name)?;
        if info.shape != shape {
            let (found, expected) = (info.shape.dims(), shape.dims());
            return Err(Error::Invalid(format!("{name} has the shape {found:?}, but the config implies {expected:?}")));
        }
        Ok(info)
    }

    /// The stored bytes of a tensor, row after row, once they are known to be finite.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.read_rows(name, 0..self.get(name)?.dims.iter().rev().skip(1).product())
    }

    /// The same for some of its rows.
    pub fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<u8>> {
        let tensor = self.get(name)?;
        let (row_bytes, together) =
            (tensor.format.bytes(*tensor.dims.last().unwrap_or(&1)), tensor.split_head_rows.unwrap_or(1));
        let (start, end) =
            (rows.start / together * together * row_bytes, rows.end.next_multiple_of(together) * row_bytes);
        let mut bytes = match &tensor.location {
            Location::Memory(bytes) => bytes[start..end].to_vec(),
            Location::File { file, offset } => {
                let ((path, file), mut bytes) = (&self.files[*file], vec![0; end - start]);
                read_at(file, offset + start as u64, &mut bytes).doing("read", path)?;
                bytes
            }
        };
        if !tensor.format.all_finite(&bytes) {
            return Err(Error::NotFinite(name.to_owned()));
        }
        if let Some(head_rows) = tensor.split_head_rows {
            for head in bytes.chunks_exact_mut(head_rows * row_bytes) {
                let halves = head.to_vec();
                for (index, row) in halves.chunks_exact(row_bytes).enumerate() {
                    let place = index % (head_rows / 2) * 2 + index / (head_rows / 2);
                    head[place * row_bytes..][..row_bytes].copy_from_slice(row);
                }
            }
        }
        bytes.truncate(rows.end * row_bytes - start);
        bytes.drain(..rows.start * row_bytes - start);
        Ok(bytes)
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[done..], offset + done as u64)? {
            0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
            len => done += len,
        }
    }
    Ok(())
}
