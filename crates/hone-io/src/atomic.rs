//! Files that appear whole or not at all.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::{Error, IoContext};

/// Written under another name beside its destination, which it replaces on [`commit`](Self::commit).
/// Dropped before that, it leaves nothing behind.
pub struct AtomicFile {
    writer: Option<BufWriter<File>>,
    partial: PathBuf,
    destination: PathBuf,
}

impl AtomicFile {
    pub fn create(destination: &Path) -> Result<Self, Error> {
        let partial = with_suffix(destination, &format!(".{}.partial", std::process::id()));
        let writer = Some(BufWriter::new(File::create(&partial).doing("write", destination)?));
        Ok(Self { writer, partial, destination: destination.to_owned() })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.writer.as_mut().expect("only commit takes the writer").write_all(bytes).doing("write", &self.destination)
    }

    pub fn commit(mut self) -> Result<(), Error> {
        let writer = self.writer.take().expect("only commit takes the writer");
        let synced = writer.into_inner().map_err(|error| error.into_error()).and_then(|file| file.sync_all());
        synced.and_then(|()| std::fs::rename(&self.partial, &self.destination)).doing("write", &self.destination)
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        self.writer = None;
        std::fs::remove_file(&self.partial).ok();
    }
}

pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let mut file = AtomicFile::create(path)?;
    file.write(bytes)?;
    file.commit()
}

/// `model.gguf` and `.work` give `model.gguf.work`.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Whether both paths exist and lead to one file, through whatever symbolic links.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}
