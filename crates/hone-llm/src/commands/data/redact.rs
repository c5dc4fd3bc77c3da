use std::path::PathBuf;

use hone_curate::{Redaction, Treatment, redact};

use super::{OutputArgs, SourceArgs, open};
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::between;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    output: OutputArgs,
    /// The fields or columns to treat [default: those of a text or a conversation]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    fields: Vec<String>,
    /// Treat every field
    #[arg(long, conflicts_with_all = ["fields", "text_field", "prompt_field", "response_field"])]
    all_fields: bool,
    /// Put made-up values in, the same for the same value, in place of masks such as [PERSON]
    #[arg(long)]
    substitute: bool,
    /// A secret on which those depend, so that nobody can test a guess
    #[arg(long, value_name = "TEXT", requires = "substitute")]
    key: Option<String>,
    /// Leave the text alone, and add `pii`: a list of {start, end, type} in code points
    #[arg(long, conflicts_with = "substitute")]
    spans: bool,
    /// Look only for these, such as person,email,phone [default: all but misc]
    #[arg(long, value_name = "TYPE,…", value_delimiter = ',')]
    types: Vec<String>,
    /// The token classifier that finds names, places and organizations
    #[arg(long, visible_alias = "ner", value_name = "MODEL", default_value = "dslim/bert-base-NER")]
    model: PathBuf,
    /// Use patterns only, which is far faster and finds no names
    #[arg(long, conflicts_with_all = ["model", "min_score"])]
    no_model: bool,
    /// How likely the model must find it that a word is a name; lower finds more [default: 0.5]
    #[arg(long, value_name = "X", value_parser = between(0.001..=1f32))]
    min_score: Option<f32>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let (source, model) = (args.source.source()?, (!args.no_model).then_some(&args.model));
    let computer = args.device.start_for_any(&Vec::from_iter(model))?;
    let treatment = match (args.spans, args.substitute) {
        (true, _) => Treatment::Spans,
        (_, true) => Treatment::Substitute,
        _ => Treatment::Mask,
    };
    let (destination, model) = (args.output.destination(), open(model)?);
    let Args { fields, all_fields: takes_all_fields, key, types, min_score: least_score, .. } = args;
    let redaction =
        Redaction { source, destination, fields, takes_all_fields, treatment, key, types, model, least_score };
    args.output.show(&redact(&redaction, computer.resources())?)
}
