//! The text to calibrate on and the text to measure on, which never overlap.

mod from_file;
mod self_written;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use hone_engine::Window;
use hone_io::WorkFolder;
use hone_models::Checkpoint;
use hone_report::FileRecord;
use serde_json::{Value, json};

use crate::{Resources, Result};

pub(crate) const WINDOW_TOKENS: usize = 512;
pub(crate) const HELD_OUT_TOKENS: usize = 16 * WINDOW_TOKENS;
/// A run of this many tokens in both texts is taken as the same passage.
const PASSAGE_TOKENS: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// Text to fit on. Without it, the model writes its own.
    pub calibration: Option<PathBuf>,
    pub calibration_tokens: Option<usize>,
    /// Text to measure on. Without it, the end of the calibration text is kept out for that.
    pub held_out: Option<PathBuf>,
    /// Which columns of those two to read, and whether to pass over bad rows.
    pub fields: hone_io::rows::FieldNames,
    pub skips_bad_rows: bool,
    pub seed: u64,
}

impl TextOptions {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.calibration.iter().chain(&self.held_out).map(PathBuf::as_path)
    }

    pub(crate) fn recorded(&self, amounts: Amounts) -> Value {
        json!({
            "calibration": self.calibration.as_deref().map(FileRecord::name_of),
            "calibration_tokens": (amounts.calibration > 0).then_some(amounts.calibration),
            "held_out": self.held_out.as_deref().map(FileRecord::name_of),
        })
    }
}

/// The most tokens of each kind of text that a job reads.
#[derive(Clone, Copy)]
pub(crate) struct Amounts {
    pub calibration: usize,
    pub held_out: usize,
    pub training: usize,
}

/// At most `count` items, evenly spaced.
pub(crate) fn spread<T: Clone>(items: &[T], count: usize) -> impl Iterator<Item = T> {
    let count = count.min(items.len());
    (0..count).map(move |index| items[index * items.len() / count].clone())
}

/// Windows, and where they came from in words.
pub(crate) struct Text {
    pub windows: Vec<Window>,
    pub origin: String,
}

impl Text {
    pub(crate) fn tokens(&self) -> usize {
        self.windows.iter().map(|window| window.tokens.len()).sum()
    }

    /// Some of its windows, of about so many tokens in all.
    pub(crate) fn sample(&self, tokens: usize) -> Vec<Window> {
        spread(&self.windows, (tokens * self.windows.len()).div_ceil(self.tokens().max(1))).collect()
    }
}

/// What the user's files give. A missing part is for the model to write.
pub(crate) struct GivenTexts {
    calibration: Option<Text>,
    held_out: Option<Text>,
    training: Option<Text>,
    amounts: Amounts,
    seed: u64,
    pub files: Vec<FileRecord>,
    pub notes: Vec<String>,
}

pub(crate) struct Texts {
    /// Empty for a method that needs none.
    pub calibration: Text,
    pub held_out: Text,
    /// More of the calibration file, if there is one and the job trains.
    pub training: Option<Text>,
}

impl GivenTexts {
    pub(crate) fn read(model: &Checkpoint, settings: &TextOptions, amounts: Amounts) -> Result<Self> {
        let read = |path| from_file::TextFile::read(path, model, settings);
        let fitted = settings.calibration.as_deref().map(read).transpose()?;
        let scored = settings.held_out.as_deref().map(read).transpose()?;
        let files = fitted.iter().chain(&scored).map(|file| file.record.clone()).collect();
        let notes = fitted.iter().chain(&scored).flat_map(|file| file.notes.clone()).collect();
        let (fitted, scored) = match (&fitted, &scored) {
            (Some(file), None) => file.split().map(Some).into(),
            _ => (fitted.as_ref().map(|file| file.whole()), scored.as_ref().map(|file| file.whole())),
        };
        let training =
            fitted.clone().filter(|_| amounts.training > 0).map(|part| part.windows(model, amounts.training, 1));
        let calibration = match amounts.calibration {
            0 => Some(Text { windows: Vec::new(), origin: String::new() }),
            tokens => fitted.map(|part| part.windows(model, tokens, 1)).transpose()?,
        };
        // A standard error needs several windows.
        let held_out = scored.map(|part| part.windows(model, amounts.held_out, 4)).transpose()?;
        Ok(Self { calibration, held_out, training: training.transpose()?, amounts, seed: settings.seed, files, notes })
    }

    pub(crate) fn calibration_tokens(&self) -> usize {
        self.calibration.as_ref().map_or(self.amounts.calibration, Text::tokens)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.calibration.is_some() && self.held_out.is_some()
    }

    pub(crate) fn complete(self, model: &Checkpoint, work: &WorkFolder, resources: Resources<'_>) -> Result<Texts> {
        let mut writer = self_written::Writer::new(model, self.seed, work, resources);
        Ok(Texts {
            calibration: self.calibration.map_or_else(|| writer.calibration(self.amounts.calibration), Ok)?,
            held_out: self.held_out.map_or_else(|| writer.held_out(self.amounts.held_out), Ok)?,
            training: self.training,
        })
    }
}

impl Texts {
    /// The share of scored passages that the calibration text has too, as happens when a file repeats itself.
    pub(crate) fn overlap(&self) -> f64 {
        let windows = self.calibration.windows.iter().chain(self.training.iter().flat_map(|text| &text.windows));
        let fitted: HashSet<_> = windows.flat_map(|w| w.tokens.windows(PASSAGE_TOKENS)).collect();
        let scored: Vec<_> = self.held_out.windows.iter().flat_map(|w| w.targets().windows(PASSAGE_TOKENS)).collect();
        scored.iter().filter(|passage| fitted.contains(*passage)).count() as f64 / scored.len().max(1) as f64
    }
}
