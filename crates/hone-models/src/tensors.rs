//! The tensors of a checkpoint, read from disk one at a time.
//!
//! Files are read, not mapped: weights are repacked anyway, and a mapping would keep the second copy resident.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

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
    files: Vec<(PathBuf, Mutex<File>)>,
    pub(crate) by_name: BTreeMap<String, Tensor>,
}

pub(crate) fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    let problem = format!("the file is truncated or damaged: {problem}; download or copy it again");
    hone_io::Error::content(path, problem).into()
}

impl Tensors {
    pub(crate) fn add_file(&mut self, path: &Path) -> Result<usize> {
        self.files.push((path.to_owned(), Mutex::new(File::open(path).doing("open", path)?)));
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
        let tensor = self.get(name)?;
        let mut bytes = match &tensor.location {
            Location::Memory(bytes) => bytes.clone(),
            Location::File { file, offset } => {
                let (path, file) = &self.files[*file];
                let len = tensor.format.bytes(tensor.dims.iter().product());
                let (mut file, mut bytes) = (file.lock().unwrap_or_else(PoisonError::into_inner), vec![0; len]);
                file.seek(SeekFrom::Start(*offset)).and_then(|_| file.read_exact(&mut bytes)).doing("read", path)?;
                bytes
            }
        };
        if !tensor.format.all_finite(&bytes) {
            return Err(Error::NotFinite(name.to_owned()));
        }
        if let Some(head_rows) = tensor.split_head_rows {
            let row_bytes = bytes.len() / tensor.dims[0];
            for head in bytes.chunks_exact_mut(head_rows * row_bytes) {
                let halves = head.to_vec();
                for (index, row) in halves.chunks_exact(row_bytes).enumerate() {
                    let place = index % (head_rows / 2) * 2 + index / (head_rows / 2);
                    head[place * row_bytes..][..row_bytes].copy_from_slice(row);
                }
            }
        }
        Ok(bytes)
    }
}
