//! Finds what has changed, without writing to the store.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use hone_io::{IoContext, Progress};
use serde::{Deserialize, Serialize};

use super::{Changes, Indexing, Remark};
use crate::documents::{Document, Parser};
use crate::sources::{Found, Listing, is_absent};
use crate::store::Cell;
use crate::{About, Embedder, Error, Passage, Result, Store, digest_of, json_of};

const BATCH_CHUNKS: usize = 128;

/// A file, as the store records it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Source {
    path: String,
    name: String,
    /// Of its bytes and of how they were read.
    digest: String,
    is_labelled: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct NewChunk {
    pub source: i64,
    /// Of its passage and its labels.
    pub digest: String,
    /// The digest of what the embedding model reads.
    pub embedded: String,
    pub labels: Vec<String>,
    pub passage: Passage,
}

pub(super) struct Plan {
    pub about: About,
    pub changes: Changes,
    /// What to record of each number, or `None` to forget it.
    pub sources: BTreeMap<i64, Option<Source>>,
    pub lost_chunks: Vec<i64>,
    /// New chunks, one on a line, since they may not fit in memory.
    pub spool: Spool,
}

pub(super) struct Spool(BufWriter<File>);

fn in_spool<T>(outcome: std::io::Result<T>) -> Result<T> {
    Ok(outcome.doing("keep new passages in", &std::env::temp_dir())?)
}

impl Spool {
    fn cut_back(&mut self, len: u64) -> Result<()> {
        in_spool(self.0.seek(SeekFrom::Start(len)).and_then(|_| self.0.get_ref().set_len(len)))
    }

    pub(super) fn each_batch(&mut self, mut take: impl FnMut(Vec<NewChunk>) -> Result<()>) -> Result<()> {
        in_spool(self.0.rewind())?;
        let mut chunks = BufReader::new(self.0.get_ref()).lines().map(|line| Ok(serde_json::from_str(&line?)?));
        loop {
            match in_spool(chunks.by_ref().take(BATCH_CHUNKS).collect::<std::io::Result<Vec<_>>>())? {
                batch if batch.is_empty() => return Ok(()),
                batch => take(batch)?,
            }
        }
    }
}

struct Planner<'a> {
    plan: Plan,
    store: &'a Store,
    indexing: &'a Indexing,
    embedder: &'a dyn Embedder,
    parser: &'a mut dyn Parser,
}

impl Plan {
    pub(super) fn make(
        store: &Store,
        about: About,
        indexing: &Indexing,
        listing: Listing,
        embedder: &dyn Embedder,
        parser: &mut dyn Parser,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let known: Vec<(i64, Source)> = match about.generation {
            Some(_) => store.reading(|own| {
                own.rows("SELECT number, about FROM hone_sources", &[], |row| {
                    Ok((own.number(&row[0])?, own.parse(&row[1])?))
                })
            })?,
            None => Vec::new(),
        };
        let (earlier, others) = pair(&listing.files, known);
        let is_labelled = !indexing.labels.is_empty() || indexing.columns.labels.is_some();
        if let Some((_, own)) =
            earlier.iter().flatten().find(|own| own.1.is_labelled && !is_labelled && !indexing.is_public)
        {
            return Err(Error::Usage(format!(
                "{} was indexed with access labels; give --label or --label-field again, or --public to open it to all",
                own.name
            )));
        }
        let failed = listing.unreadable.iter().cloned().map(|(source, message)| Remark { source, message }).collect();
        let changes = Changes { failed, left_out: listing.others.clone(), ..Changes::default() };
        let spool = Spool(BufWriter::new(in_spool(tempfile::tempfile())?));
        let plan = Self { about, changes, sources: BTreeMap::new(), lost_chunks: Vec::new(), spool };
        let mut planner = Planner { plan, store, indexing, embedder, parser };
        progress.begin("Reading", listing.files.len() as u64);
        for (found, earlier) in listing.files.iter().zip(earlier) {
            planner.read(found, earlier, is_labelled)?;
            progress.advance(1);
        }
        progress.end();
        for (number, source) in others {
            match indexing.prunes || listing.has_lost(Path::new(&source.path)) {
                true => planner.forget(number)?,
                false => planner.plan.changes.kept += 1,
            }
        }
        planner.plan.require_something().map(|()| planner.plan)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    fn require_something(&self) -> Result<()> {
        let Changes { added, updated, unchanged, removed, failed, chunks_added, .. } = &self.changes;
        let has_nothing = self.about.generation.is_none() && *chunks_added == 0;
        match &failed[..] {
            [first, ..] if has_nothing || added + updated + unchanged + removed == 0 => {
                let more = if failed.len() > 1 { format!(" (and {} more)", failed.len() - 1) } else { String::new() };
                Err(Error::Invalid(format!("no file could be read; {}: {}{more}", first.source, first.message)))
            }
            _ if has_nothing => Err(Error::Invalid(
                "there is no text to index; hone reads Markdown, HTML, PDF, DOCX, text, CSV, TSV, JSON and Parquet"
                    .into(),
            )),
            _ => Ok(()),
        }
    }
}

type Known = (i64, Source);

/// Each file's earlier record, and the records left over. A file that has moved with its folder is found by its name.
fn pair(files: &[Found], known: Vec<Known>) -> (Vec<Option<Known>>, Vec<Known>) {
    let mut by_path = BTreeMap::from_iter(known.into_iter().map(|own| (own.1.path.clone(), own)));
    let mut earlier = Vec::from_iter(files.iter().map(|found| by_path.remove(&*found.path.to_string_lossy())));
    let gone = by_path.values().filter(|own| is_absent(Path::new(&own.1.path)));
    let moved: HashMap<_, _> = gone.map(|(_, own)| (own.name.clone(), own.path.clone())).collect();
    for (found, own) in files.iter().zip(&mut earlier).filter(|(_, own)| own.is_none()) {
        *own = moved.get(&found.name).and_then(|path| by_path.remove(path));
    }
    (earlier, by_path.into_values().collect())
}

impl Planner<'_> {
    /// Their numbers, by their digests.
    fn chunks_of(&self, source: i64) -> Result<HashMap<String, i64>> {
        let rows = self.store.reading(|own| {
            let sql = "SELECT digest, number FROM hone_chunks WHERE source = $1";
            own.rows(sql, &[Cell::Number(source)], |row| Ok((own.text(&row[0])?.to_owned(), own.number(&row[1])?)))
        })?;
        Ok(rows.into_iter().collect())
    }

    fn forget(&mut self, source: i64) -> Result<()> {
        self.plan.lost_chunks.extend(self.chunks_of(source)?.into_values());
        self.plan.sources.insert(source, None);
        self.plan.changes.removed += 1;
        Ok(())
    }

    fn read(&mut self, found: &Found, earlier: Option<Known>, is_labelled: bool) -> Result<()> {
        // It keeps its name, from whichever folder it is indexed again.
        let name = earlier.as_ref().map_or(&found.name, |own| &own.1.name).clone();
        let remark = |message| Remark { source: name.clone(), message };
        let bytes = match hone_io::sha256_file(&found.path) {
            Ok(bytes) => bytes,
            Err(error) => return self.fail(remark(error.to_string()), earlier, is_labelled),
        };
        let columns = Some(&self.indexing.columns).filter(|_| hone_io::rows::is_structured(&found.path));
        let digest = digest_of(&(bytes, columns, &self.indexing.labels, self.plan.about.chunking));
        let source =
            Source { path: found.path.to_string_lossy().into_owned(), name: name.clone(), digest, is_labelled };
        if let Some((number, own)) = earlier.as_ref().filter(|own| own.1.digest == source.digest) {
            self.plan.sources.extend((own.path != source.path).then_some((*number, Some(source))));
            self.plan.changes.unchanged += 1;
            return Ok(());
        }
        let number = earlier.as_ref().map_or(self.plan.about.next_number, |own| own.0);
        let had = earlier.as_ref().map(|_| self.chunks_of(number)).transpose()?.unwrap_or_default();
        let (start, mut seen, mut stopped) = (in_spool(self.plan.spool.0.stream_position())?, HashSet::new(), Ok(()));
        let (Plan { about, spool, .. }, indexing, embedder) = (&mut self.plan, self.indexing, self.embedder);
        let mut spool_new = |mut document: Document| {
            let mut labels = [std::mem::take(&mut document.labels), indexing.labels.clone()].concat();
            labels.sort();
            labels.dedup();
            for passage in about.chunking.passages(document, &name, embedder)? {
                let digest = digest_of(&(&passage, &labels));
                if seen.insert(digest.clone()) && !had.contains_key(&digest) {
                    let embedded = digest_of(&passage.with_heading());
                    let chunk = NewChunk { source: number, digest, embedded, labels: labels.clone(), passage };
                    in_spool(writeln!(spool.0, "{}", json_of(&chunk)))?;
                }
            }
            Ok::<_, Error>(())
        };
        let outcome = self.parser.read(&found.path, &indexing.columns, &mut |document| {
            stopped = spool_new(document);
            stopped.is_ok()
        });
        stopped?;
        let Plan { about, changes, sources, lost_chunks, spool } = &mut self.plan;
        match outcome {
            Ok(note) => changes.notes.extend(note.or(seen.is_empty().then(|| "it has no text".into())).map(remark)),
            Err(problem) => {
                return spool.cut_back(start).and_then(|()| self.fail(remark(problem), earlier, is_labelled));
            }
        }
        changes.chunks_added += seen.iter().filter(|digest| !had.contains_key(*digest)).count();
        lost_chunks.extend(had.into_iter().filter(|own| !seen.contains(&own.0)).map(|own| own.1));
        *if earlier.is_some() { &mut changes.updated } else { &mut changes.added } += 1;
        about.next_number += i64::from(earlier.is_none());
        sources.insert(number, Some(source));
        Ok(())
    }

    /// Passages whose labels may be out of date cannot stay.
    fn fail(&mut self, mut remark: Remark, earlier: Option<Known>, is_labelled: bool) -> Result<()> {
        match earlier {
            Some((number, source)) if is_labelled => {
                remark.message += "; its earlier passages are removed, since their labels may have changed";
                self.plan.lost_chunks.extend(self.chunks_of(number)?.into_values());
                self.plan.sources.insert(number, Some(Source { digest: String::new(), is_labelled, ..source }));
                self.plan.changes.removed += 1;
            }
            Some(_) => remark.message += "; its earlier passages stay",
            None => {}
        }
        self.plan.changes.failed.push(remark);
        Ok(())
    }
}
