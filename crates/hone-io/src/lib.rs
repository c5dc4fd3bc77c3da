//! Reading users' files, atomic writes, resumable work, HTTP's basics, and what the machine has room for.

mod atomic;
mod digest;
pub mod http;
mod journal;
pub mod launcher;
pub mod literal;
pub mod machine;
mod progress;
pub mod rows;
mod text;
mod work;

use std::path::{Path, PathBuf};

pub use atomic::{AtomicFile, is_same_file, with_suffix, write_atomically};
pub use digest::{Sha256, sha256_file};
pub use journal::Journal;
pub use progress::{Progress, Quiet};
pub use rows::{TextRow, read_text_rows};
pub use text::{cut_at_words, decode_text, read_json, read_python_json, read_text};
pub use work::WorkFolder;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {source}{}", path.display(), remedy(source))]
    Io { action: &'static str, path: PathBuf, source: std::io::Error },
    #[error("{}: {problem}", path.display())]
    Content { path: PathBuf, problem: String },
    #[error("{}: {problem}", path.display())]
    BadRow { path: PathBuf, problem: String },
    #[error(
        "not enough disk space in {}: {} is needed and {} is free; free some, or write somewhere else",
        folder.display(), bytes_text(*needed), bytes_text(*free)
    )]
    DiskSpace { folder: PathBuf, needed: u64, free: u64 },
    #[error("not enough memory: {what} needs about {} and {} is available; {remedy}", bytes_text(*needed), bytes_text(*free))]
    Memory { what: &'static str, needed: u64, free: u64, remedy: &'static str },
    #[error(
        "not enough GPU memory: {what} needs about {} and {} is available; {remedy}, or use --device cpu",
        bytes_text(*needed), bytes_text(*free)
    )]
    GpuMemory { what: &'static str, needed: u64, free: u64, remedy: &'static str },
    #[error("another hone process is working in {}; wait for it, or choose another output", .0.display())]
    Busy(PathBuf),
}

fn remedy(error: &std::io::Error) -> &'static str {
    use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    match error.kind() {
        StorageFull | QuotaExceeded => "; free some disk space and run it again",
        FileTooLarge => "; raise the limit on file size, or use a file system that has none",
        _ => "",
    }
}

impl Error {
    /// A line to add, for a command that can skip bad rows.
    pub fn hint(&self) -> &'static str {
        if let Self::BadRow { .. } = self { "\nMend it, or pass --skip-bad-rows to leave such rows out." } else { "" }
    }

    pub fn content(path: &Path, problem: impl Into<String>) -> Self {
        Self::Content { path: path.to_owned(), problem: problem.into() }
    }
}

/// Names the action and the file in an I/O error.
pub trait IoContext<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> IoContext<T> for std::io::Result<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, path: path.to_owned(), source })
    }
}

/// A size in decimal units, such as `91.7 MB`.
pub fn bytes_text(bytes: u64) -> String {
    match bytes {
        0..1_000 => format!("{bytes} B"),
        1_000..999_950 => format!("{:.1} kB", bytes as f64 / 1e3),
        999_950..999_950_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

/// Reads a size as people type it, such as `90MB`, `2g` or `1.5 GiB`.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text.trim()).map_err(|_| "write a size such as 800MB or 1.5GiB".to_owned())
}

/// Reads a time as people type it, such as `300ms`, `1.5 s` or `2m`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("ms", 1e-3), ("", 1.0), ("s", 1.0), ("sec", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    let scale = units.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
    let seconds = number.trim().parse::<f64>().ok().zip(scale).map(|(number, (_, scale))| number * scale);
    let seconds = seconds.filter(|seconds| (1e-6..=1e7).contains(seconds));
    seconds
        .map(std::time::Duration::from_secs_f64)
        .ok_or_else(|| "write a time above zero, such as 300ms, 20s or 5m".to_owned())
}
