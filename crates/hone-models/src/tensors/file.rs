//! Weight files: their headers, which may still be on the hub, and the bytes of each tensor.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hone_graph::SharedBytes;
use hone_io::IoContext;

use crate::{Error, Result};

/// A weight file whose header is about to be read.
pub(crate) struct Opened<'a> {
    pub path: PathBuf,
    pub len: u64,
    pub reader: Box<dyn Read + 'a>,
    /// `None` while it is not downloaded.
    file: Option<Arc<(PathBuf, File)>>,
}

impl<'a> Opened<'a> {
    pub(crate) fn local(path: &Path) -> Result<Self> {
        let open = || File::open(path).doing("open", path);
        let (file, reader) = (open()?, Box::new(BufReader::new(open()?)));
        let len = file.metadata().doing("read", path)?.len();
        Ok(Self { path: path.to_owned(), len, reader, file: Some(Arc::new((path.to_owned(), file))) })
    }

    pub(crate) fn remote(name: String, len: u64, reader: impl Read + 'a) -> Self {
        Self { path: name.into(), len, reader: Box::new(reader), file: None }
    }

    pub(crate) fn extent(&self, offset: u64, len: usize) -> Extent {
        Extent { file: self.file.clone(), offset, len }
    }

    pub(crate) fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        let problem = format!("the file is truncated or damaged: {problem}; download or copy it again");
        hone_io::Error::content(&self.path, problem).into()
    }
}

/// Some bytes of a file.
#[derive(Clone)]
pub(crate) struct Extent {
    file: Option<Arc<(PathBuf, File)>>,
    offset: u64,
    len: usize,
}

impl Extent {
    pub(crate) fn is_downloaded(&self) -> bool {
        self.file.is_some()
    }

    fn file(&self) -> &(PathBuf, File) {
        self.file.as_ref().expect("weights are read after they are downloaded")
    }

    pub(crate) fn read_all(&self) -> Result<Vec<u8>> {
        self.read(0, self.len)
    }

    pub(crate) fn read(&self, start: usize, len: usize) -> Result<Vec<u8>> {
        let ((path, file), mut bytes) = (self.file(), vec![0; len]);
        read_at(file, self.offset + start as u64, &mut bytes).doing("read", path)?;
        Ok(bytes)
    }

    #[allow(unsafe_code)]
    pub(crate) fn map(&self) -> Result<SharedBytes> {
        let (path, file) = self.file();
        // SAFETY: hone replaces files by renaming, never in place, and any bytes are valid weights.
        let map = unsafe { memmap2::MmapOptions::new().offset(self.offset).len(self.len).map(file) };
        let map = map.doing("map", path)?;
        // Reading ahead would bring in the rows of tokens that never come.
        #[cfg(unix)]
        map.advise(memmap2::Advice::Random).ok();
        Ok(Arc::new(map))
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
