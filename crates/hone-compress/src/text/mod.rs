//! The text to calibrate on and the text to measure on, which never overlap.

mod from_file;
mod self_written;

use std::collections::HashSet;

use hone_engine::Window;
use hone_io::WorkFolder;
use hone_models::Checkpoint;
use hone_report::FileRecord;

use crate::{Method, Resources, Result, Settings};

const WINDOW_TOKENS: usize = 512;
const HELD_OUT_TOKENS: usize = 16 * WINDOW_TOKENS;
/// A run of this many tokens in both texts is taken as the same passage.
const PASSAGE_TOKENS: usize = 32;

/// Windows, and where they came from in words.
pub(crate) struct Text {
    pub windows: Vec<Window>,
    pub origin: String,
}

impl Text {
    pub(crate) fn tokens(&self) -> usize {
        self.windows.iter().map(|window| window.tokens.len()).sum()
    }
}

/// What the user's files give. A missing part is for the model to write.
pub(crate) struct GivenTexts {
    calibration: Option<Text>,
    held_out: Option<Text>,
    pub files: Vec<FileRecord>,
    pub notes: Vec<String>,
}

pub(crate) struct Texts {
    /// Empty for a method that needs none.
    pub calibration: Text,
    pub held_out: Text,
}

impl GivenTexts {
    pub(crate) fn read(model: &Checkpoint, settings: &Settings) -> Result<Self> {
        let read = |path| from_file::TextFile::read(path, model, settings);
        let fitted = settings.calibration.as_deref().map(read).transpose()?;
        let scored = settings.held_out.as_deref().map(read).transpose()?;
        let files = fitted.iter().chain(&scored).map(|file| file.record.clone()).collect();
        let notes = fitted.iter().chain(&scored).flat_map(|file| file.notes.clone()).collect();
        let (fitted, scored) = match (&fitted, &scored) {
            (Some(file), None) => file.split().map(Some).into(),
            _ => (fitted.as_ref().map(|file| file.whole()), scored.as_ref().map(|file| file.whole())),
        };
        let calibration = match settings.method {
            Method::Rtn => Some(Text { windows: Vec::new(), origin: String::new() }),
            _ => fitted.map(|part| part.windows(model, settings.calibration_tokens, 1)).transpose()?,
        };
        // A standard error needs several windows.
        let held_out = scored.map(|part| part.windows(model, HELD_OUT_TOKENS, 4)).transpose()?;
        Ok(Self { calibration, held_out, files, notes })
    }

    pub(crate) fn calibration_tokens(&self, settings: &Settings) -> usize {
        self.calibration.as_ref().map_or(settings.calibration_tokens, Text::tokens)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.calibration.is_some() && self.held_out.is_some()
    }

    pub(crate) fn complete(
        self,
        model: &Checkpoint,
        settings: &Settings,
        work: &WorkFolder,
        resources: Resources<'_>,
    ) -> Result<Texts> {
        let mut writer = self_written::Writer::new(model, settings.seed, work, resources);
        Ok(Texts {
            calibration: self.calibration.map_or_else(|| writer.calibration(settings.calibration_tokens), Ok)?,
            held_out: self.held_out.map_or_else(|| writer.held_out(HELD_OUT_TOKENS), Ok)?,
        })
    }
}

impl Texts {
    /// The share of scored passages that the calibration text has too, as happens when a file repeats itself.
    pub(crate) fn overlap(&self) -> f64 {
        let fitted: HashSet<_> =
            self.calibration.windows.iter().flat_map(|w| w.tokens.windows(PASSAGE_TOKENS)).collect();
        let scored: Vec<_> = self.held_out.windows.iter().flat_map(|w| w.targets().windows(PASSAGE_TOKENS)).collect();
        scored.iter().filter(|passage| fitted.contains(*passage)).count() as f64 / scored.len().max(1) as f64
    }
}
