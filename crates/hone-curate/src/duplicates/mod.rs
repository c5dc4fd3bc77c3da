//! Finds the rows that repeat others, with about 13 bytes of memory for each: the rest stays on disk.

mod print;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use hone_io::IoContext;

pub use self::print::MinHash;
pub(crate) use self::print::Printer;
use crate::Result;
use crate::job::{Job, Spool};

/// Sorted at once, at 8 bytes each.
const MOST_KEYS: usize = 24_000_000;
/// A row is held against so many unlike rows of its bucket, so that a crowded bucket takes linear time.
const MOST_RIVALS: usize = 32;

/// Rows that are alike, directly or through others. A group goes by its first row.
pub(crate) struct Groups {
    parents: Vec<u32>,
    is_exact: Vec<bool>,
}

/// A file in the work folder that is read at random.
struct Scratch(File, PathBuf);

impl Scratch {
    fn create(job: &Job<'_>, name: &str) -> Result<Self> {
        let path = job.work.path().join(name);
        Ok(Self(
            File::options().read(true).write(true).create(true).truncate(true).open(&path).doing("write", &path)?,
            path,
        ))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all(bytes).doing("write", &self.1)?)
    }

    fn read(&mut self, at: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.seek(SeekFrom::Start(at as u64)).and_then(|_| self.0.read_exact(&mut bytes)).doing("read", &self.1)?;
        Ok(bytes)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.0.set_len(0).ok();
    }
}

impl Groups {
    pub(crate) fn find(job: &Job<'_>, spool: &Spool<'_>, printer: &Printer) -> Result<Self> {
        let (rows, size, columns) = (spool.rows, spool.print_bytes(), printer.columns());
        hone_io::machine::require_memory(
            "finding duplicates",
            (5 * rows + 8 * rows.min(MOST_KEYS)) as u64,
            "take the files in parts",
        )?;
        let mut groups = Self { parents: (0..rows as u32).collect(), is_exact: vec![false; rows] };
        if size == 0 {
            return Ok(groups);
        }
        job.resources.progress.begin("Finding duplicates", 2 * columns as u64);
        // Each piece's keys are stored column by column, so that one column of all rows is quick to read.
        let (mut prints, mut keys, mut pieces) =
            (Scratch::create(job, "prints")?, Scratch::create(job, "keys")?, Vec::new());
        for piece in spool.prints() {
            let piece = piece?;
            let column = |column| {
                Vec::from_iter(piece.chunks_exact(size).flat_map(|print| printer.key(print, column).to_le_bytes()))
            };
            keys.append(&job.map(0..columns, column).concat())?;
            prints.append(&piece)?;
            pieces.push(piece.len() / size);
        }
        job.resources.progress.advance(columns as u64);
        let parts = rows.div_ceil(MOST_KEYS) as u32;
        for column in 0..columns {
            for part in 0..parts {
                let (mut sorted, mut first) = (Vec::with_capacity(rows / parts as usize), 0);
                for &len in &pieces {
                    let own = keys.read(4 * (first * columns + column * len), 4 * len)?;
                    let own = own.as_chunks().0.iter().copied().map(u32::from_le_bytes).zip(first..);
                    let wanted = own.filter(|&(key, row)| {
                        key != 0 && key % parts == part && !(Printer::is_band(column) && groups.is_exact[row])
                    });
                    sorted.extend(wanted.map(|(key, row)| u64::from(key) << 32 | row as u64));
                    first += len;
                }
                sorted.sort_unstable();
                for bucket in sorted.chunk_by(|a, b| a >> 32 == b >> 32) {
                    groups.join_alike(bucket, column, printer, |row| prints.read(row * size, size))?;
                }
            }
            job.resources.progress.advance(1);
        }
        job.resources.progress.end();
        Ok(groups)
    }

    /// A shared key only makes rows suspects. Their prints decide.
    fn join_alike(
        &mut self,
        bucket: &[u64],
        column: usize,
        printer: &Printer,
        mut read: impl FnMut(usize) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let rows = || bucket.iter().map(|&entry| entry as u32 as usize);
        let first = self.first_of(bucket[0] as u32 as usize);
        if rows().all(|row| self.first_of(row) == first) {
            return Ok(());
        }
        let mut rivals = std::collections::VecDeque::<(usize, Vec<u8>)>::new();
        for row in rows() {
            let print = read(row)?;
            if let Some(&(rival, _)) = rivals.iter().find(|(_, rival)| printer.are_alike([rival, &print], column)) {
                self.join(rival, row);
                self.is_exact[row] |= column == 0;
            } else {
                rivals.truncate(MOST_RIVALS - 1);
                rivals.push_front((row, print));
            }
        }
        Ok(())
    }

    pub(crate) fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.first_of(a), self.first_of(b));
        self.parents[a.max(b)] = a.min(b) as u32;
    }

    pub(crate) fn first_of(&mut self, mut row: usize) -> usize {
        while self.parents[row] as usize != row {
            self.parents[row] = self.parents[self.parents[row] as usize];
            row = self.parents[row] as usize;
        }
        row
    }

    /// Whether an earlier row has the very same text.
    pub(crate) fn is_exact(&self, row: usize) -> bool {
        self.is_exact[row]
    }
}
