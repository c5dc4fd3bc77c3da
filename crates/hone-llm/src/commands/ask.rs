use std::path::PathBuf;

use hone_rag::Answer;
use hone_rails::Speaker;

use super::search::shown;
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{KeyArg, within};
use crate::retrieving::{GroundingArgs, IndexArg, ScopeArgs};
use crate::terminal::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    index: IndexArg,
    /// A hub id, a checkpoint folder, a GGUF file, or a URL such as http://localhost:8000/v1#NAME
    model: PathBuf,
    #[arg(allow_hyphen_values = true)]
    question: String,
    /// The most tokens in the answer, with any thinking
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = within(1..=1 << 20))]
    max_tokens: usize,
    /// Print the answer, its citations and each sentence's check as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    key: KeyArg,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    grounding: GroundingArgs,
    #[command(flatten)]
    scope: ScopeArgs,
}

pub fn run(args: Args) -> Result {
    let (address, computer) =
        (args.key.address(Some(&args.model))?.expect("it was given"), args.device.start(&args.model)?);
    let grounder = args.grounding.open(&args.index.index, computer.loading())?;
    let evidence = grounder.find(&args.question, &args.scope.scope(), None)?;
    let room = evidence.prompt(&args.question).len() + args.max_tokens;
    let model = Speaker::with_room(&address, room, computer.loading())?;
    let answer = if evidence.hits.is_empty() {
        Answer::abstention()
    } else {
        let reply = model.respondent.answer(&evidence.question(&args.question, args.max_tokens, model.can_chat))?;
        if reply.was_cut_off {
            tracing::warn!("the answer was cut off at --max-tokens {}", args.max_tokens);
        }
        grounder.cite(&reply.text, &evidence)?
    };
    if args.json {
        return Ok(print_json(&serde_json::json!(answer))?);
    }
    let has_none = answer.citations.iter().all(|own| !own.cited);
    let passages = answer
        .citations
        .iter()
        .filter(|own| own.cited || has_none)
        .map(|own| format!("\n{}", shown(own.number, &own.hit)));
    Ok(print(format_args!("{}\n{}", answer.answer, String::from_iter(passages)))?)
}
