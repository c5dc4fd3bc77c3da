//! The text that the commands which shrink a model fit it on and measure it on.

use std::path::PathBuf;

use hone_compress::TextOptions;

use crate::options::{FieldArgs, Usage};

#[derive(clap::Args)]
#[command(next_help_heading = "Text")]
pub struct TextArgs {
    /// Text or conversations like what the model will see [default: the model writes its own]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// The most tokens to calibrate on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(64..=1 << 24))]
    calibration_tokens: Option<u32>,
    /// The same to measure the loss on [default: the last tenth of the calibration file, which is then not fitted]
    #[arg(long, value_name = "FILE")]
    held_out: Option<PathBuf>,
    #[command(flatten)]
    fields: FieldArgs,
    /// Leave out rows of those files that cannot be read, in place of stopping
    #[arg(long)]
    skip_bad_rows: bool,
    /// Seeds the text that the model writes, and the tokens that it is timed on
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl TextArgs {
    /// `unfitted` names the option under which nothing is calibrated, if that was given.
    pub fn options(&self, unfitted: Option<&str>) -> Result<TextOptions, Usage> {
        let problem = match (unfitted, &self.calibration, &self.held_out) {
            (Some(option), ..) if self.calibration_tokens.is_some() => {
                format!("--calibration-tokens does nothing with {option}")
            }
            (Some(option), Some(_), Some(_)) => format!("--calibration does nothing with {option} and --held-out"),
            (_, Some(fitted), Some(scored)) if hone_io::is_same_file(fitted, scored) => {
                "--held-out must not be the calibration file; leave it out, and the file's last tenth is used".into()
            }
            (_, None, None) if self.skip_bad_rows || self.fields.names() != Default::default() => {
                "--skip-bad-rows and the options that name fields need --calibration or --held-out".into()
            }
            _ => {
                return Ok(TextOptions {
                    calibration: self.calibration.clone(),
                    calibration_tokens: self.calibration_tokens.map(|tokens| tokens as usize),
                    held_out: self.held_out.clone(),
                    fields: self.fields.names(),
                    skips_bad_rows: self.skip_bad_rows,
                    seed: self.seed,
                });
            }
        };
        Err(Usage(problem))
    }
}
