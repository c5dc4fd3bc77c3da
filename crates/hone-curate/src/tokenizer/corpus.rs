//! Passages to fit on, and others to measure on.

use hone_io::cut_at_words;
use hone_io::rows::Unparsed;

use crate::curate::{BATCH_ROWS, content_of};
use crate::job::{Input, Job};
use crate::words::{Set, mix};
use crate::{Error, Findings, Result};

const PASSAGE_BYTES: usize = 2000;
/// One passage in so many is held out.
const HELD_OUT: usize = 10;
const MOST_BYTES: usize = 256_000_000;
const MOST_HELD_OUT_BYTES: usize = 2_000_000;

pub(super) struct Corpus {
    pub fitted: Vec<String>,
    pub held_out: Vec<String>,
    /// One passage in two to this power was taken.
    halvings: u32,
    bad_rows: usize,
}

impl Corpus {
    /// A passage counts once, so that none is both fitted and measured on.
    pub(super) fn read(job: &Job<'_>, input: &mut Input) -> Result<Self> {
        let (mut all, mut seen, mut bytes, mut halvings, mut bad_rows) =
            (Vec::<(u64, String)>::new(), Set::default(), 0, 0, 0);
        let (source, progress, mut shown) = (input.source.clone(), job.resources.progress, 0);
        let text_of = |row: Unparsed| content_of(row.parse().ok()?.row(), &source).ok().map(|own| own.text);
        progress.begin("Reading rows", input.bytes());
        while let batch = input.next_batch(BATCH_ROWS)?
            && !batch.is_empty()
        {
            for text in job.map(batch, text_of) {
                bad_rows += usize::from(text.is_none());
                let text = text.unwrap_or_default();
                for passage in
                    cut_at_words(&text, PASSAGE_BYTES).map(|range| &text[range]).filter(|own| !own.trim().is_empty())
                {
                    let hash = mix(xxhash_rust::xxh3::xxh3_64(passage.as_bytes()));
                    if hash.trailing_zeros() >= halvings && seen.insert(hash) {
                        bytes += passage.len() + 64;
                        all.push((hash, passage.into()));
                    }
                }
                while bytes > MOST_BYTES {
                    halvings += 1;
                    all.retain(|own| own.0.trailing_zeros() >= halvings);
                    (seen, bytes) =
                        (all.iter().map(|own| own.0).collect(), all.iter().map(|own| own.1.len() + 64).sum());
                }
            }
            let read = input.bytes_read().max(shown);
            progress.advance(read - std::mem::replace(&mut shown, read));
        }
        progress.end();
        if all.len() < 2 {
            return Err(Error::Invalid(format!("{} has too little text to both fit and measure on", input.name())));
        }
        all.sort_unstable();
        let share = (all.len() / HELD_OUT).min(all.len() * MOST_HELD_OUT_BYTES / bytes).max(1);
        let mut held_out = Vec::from_iter(all.into_iter().map(|own| own.1));
        Ok(Self { fitted: held_out.split_off(share), held_out, halvings, bad_rows })
    }

    pub(super) fn describe(&self, findings: &mut Findings) {
        let bytes = |passages: &[String]| hone_io::bytes_text(passages.iter().map(|own| own.len() as u64).sum());
        let [fitted, held_out] = [bytes(&self.fitted), bytes(&self.held_out)];
        findings.sheet.sentence(format!("Measured on {held_out} of text that was kept apart from the other {fitted}."));
        findings.method("A passage that occurs twice is read once. Words are what blanks separate.");
        if self.halvings > 0 {
            findings.note(format!(
                "The text is over 256 MB, so one passage in {} was taken, at random.",
                1u64 << self.halvings
            ));
        }
        if self.bad_rows > 0 {
            findings.note(format!(
                "{} rows are malformed, and were left out; `hone data profile` names them.",
                self.bad_rows
            ));
        }
    }

    /// On the held-out text.
    pub(super) fn tokens_per_word(&self, job: &Job<'_>, count: impl Fn(&str) -> Result<usize> + Sync) -> Result<f64> {
        let words: usize = self.held_out.iter().map(|own| own.split_whitespace().count()).sum();
        Ok(job.map(&self.held_out, |own| count(own)).into_iter().sum::<Result<usize>>()? as f64 / words as f64)
    }
}
