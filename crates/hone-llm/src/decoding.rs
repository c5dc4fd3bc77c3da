//! The arguments that say how a reply is chosen.

use std::path::PathBuf;

use hone_engine::{Beams, Constraint, Penalties, Request};
use hone_graph::Sampling;
use hone_models::Generation;

use crate::Result;
use crate::options::Usage;

/// For a model without settings of its own.
const USUAL: Sampling = Sampling { temperature: 0.7, top_p: 0.9, ..Sampling::GREEDY };
const MAX_CONSTRAINT_BYTES: u64 = 2_000_000;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// Higher is more varied; 0 always takes the likeliest token [default: the model's, or 0.7]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from this many of the likeliest tokens; 0 is no limit [default: the model's, or 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens that hold this share of the probability [default: the model's, or 0.9]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample from the tokens with at least this share of the likeliest one's probability [default: the model's, or 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, tokens of the prompt and the reply are less likely to come again [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Taken off the logit of each token that is in the reply, from -2 to 2
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// The same, for each time that the token is there
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Add to a token's logit, from -100 to 100; may be given several times
    #[arg(long, value_name = "ID=X", value_parser = parse_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Search for the likeliest reply with this many beams, in place of sampling [default: the model's]
    #[arg(long, value_name = "N", conflicts_with = "draft")]
    beams: Option<usize>,
    /// In a search, a reply's log-probability is divided by its length to this power [default: the model's, or 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    length_penalty: Option<f32>,
    /// The same seed gives the same reply [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn parse_bias(text: &str) -> std::result::Result<(u32, f32), &'static str> {
    let parsed = text.split_once('=').and_then(|(id, bias)| id.trim().parse().ok().zip(bias.trim().parse().ok()));
    parsed.ok_or("write a token id and a number, such as 1234=-5")
}

impl SamplingArgs {
    /// `base` with these settings, and the model's for those that were not given.
    pub fn request(&self, model: &Generation, base: &Request, replies: usize) -> Result<Request> {
        let Self { temperature, top_k, top_p, min_p, repetition_penalty, beams, length_penalty, .. } = *self;
        let given = Generation { temperature, top_k, top_p, min_p, repetition_penalty, beams, length_penalty };
        if let Some(option) = given.sampling_option().filter(|_| beams.is_some()) {
            return Err(Usage(format!("--{} does nothing with --beams", option.replace('_', "-"))).into());
        }
        let suits = |width: &usize| given.sampling_option().is_none() && base.logprobs.is_none() && replies <= *width;
        let (all, width) = (given.or(model), beams.or(model.beams.filter(suits)));
        let own =
            Request::with_defaults(&all, Sampling { seed: self.seed.unwrap_or_else(|| fastrand::u64(..)), ..USUAL });
        let request = Request {
            sampling: own.sampling,
            penalties: Penalties {
                presence: self.presence_penalty,
                frequency: self.frequency_penalty,
                ..own.penalties
            },
            logit_bias: self.logit_bias.clone(),
            beams: width.map(|width| Beams { width, length_penalty: all.length_penalty.unwrap_or(1.0) }),
            ..base.clone()
        };
        request.check_settings(replies).map_err(|error| Usage(error.to_string()))?;
        Ok(request)
    }

    /// Once the model's own beams are known.
    pub fn check_length_penalty(&self, request: &Request) -> Result {
        match self.length_penalty.filter(|_| request.beams.is_none()) {
            Some(_) => Err(Usage("--length-penalty does nothing without --beams".into()).into()),
            None => Ok(()),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Constraints")]
#[group(multiple = false)]
pub struct ConstraintArgs {
    /// The reply is JSON that matches the schema in this file, or given here as {…}
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// The whole reply matches this regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// The reply is one of these texts; give it once for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Vec<String>,
    /// The reply follows the Lark grammar in this file
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
}

impl ConstraintArgs {
    pub fn read(&self) -> Result<Option<Constraint>> {
        Ok(Some(match self {
            Self { json_schema: Some(path), .. } => Constraint::JsonSchema(match path.to_str() {
                Some(text) if text.trim_start().starts_with('{') && !path.exists() => {
                    serde_json::from_str(text).map_err(|error| Usage(format!("--json-schema is not JSON: {error}")))?
                }
                _ => hone_io::read_json(path, MAX_CONSTRAINT_BYTES)?,
            }),
            Self { regex: Some(pattern), .. } => Constraint::Regex(pattern.clone()),
            Self { grammar: Some(path), .. } => Constraint::Lark(hone_io::read_text(path, MAX_CONSTRAINT_BYTES)?),
            Self { choice, .. } if choice.is_empty() => return Ok(None),
            Self { choice, .. } => Constraint::Choice(choice.clone()),
        }))
    }
}
