//! The short way to ask for one of the commonest types.

use std::path::PathBuf;

use hone_kernels::Grid;
use hone_models::Checkpoint;

use crate::{Effort, Goal, Method, Outcome, Request, Resources, Result, TextOptions, optimize_for};

pub const DEFAULT_CALIBRATION_TOKENS: usize = Effort::Normal.calibration_tokens();

/// See [`Request`] and [`TextOptions`].
#[derive(Clone, Debug)]
pub struct Settings {
    pub grid: Grid,
    pub method: Method,
    pub calibration: Option<PathBuf>,
    pub calibration_tokens: usize,
    pub held_out: Option<PathBuf>,
    pub fields: hone_io::rows::FieldNames,
    pub skips_bad_rows: bool,
    pub seed: u64,
    pub output: PathBuf,
}

pub fn optimize(original: &Checkpoint, settings: &Settings, resources: Resources<'_>) -> Result<Outcome> {
    let Settings { grid, method, calibration, calibration_tokens, held_out, fields, skips_bad_rows, seed, output } =
        settings.clone();
    let text = TextOptions {
        calibration,
        calibration_tokens: Some(calibration_tokens),
        held_out,
        fields,
        skips_bad_rows,
        seed,
    };
    let (goal, effort) = (Goal::Type(grid.format()), Effort::Normal);
    optimize_for(original, &Request { goal, method, effort, qat_tokens: None, text, task: None, output }, resources)
}
