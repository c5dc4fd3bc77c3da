use std::collections::HashSet;
use std::path::{Path, PathBuf};

use hone_eval::Data;
use hone_rails::testing::{Settings, Tester};
use hone_rails::{Folder, Rails, Speaker};

use super::eval::{Common, DataArg, write_rows};
use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{KeyArg, Usage, between};
use crate::results::check_output;

const MOST_FINDINGS_BYTES: u64 = 256_000_000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure what each rail catches, what it blocks wrongly and the time it adds, and pick thresholds
    Test(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// A NeMo Guardrails folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The model that rails put questions to: a hub id, a folder, a GGUF file or a URL [default: the folder's main one]
    model: Option<PathBuf>,
    #[command(flatten)]
    data: DataArg,
    /// The field or column with each row's text
    #[arg(long, value_name = "NAME", default_value_t = Settings::default().text_field)]
    text_field: String,
    /// The one that says whether the row should be caught
    #[arg(long, value_name = "NAME", default_value_t = Settings::default().label_field)]
    label_field: String,
    /// The labels of rows that should be caught [default: labels are true or false]
    #[arg(long, value_name = "LABEL,…", value_delimiter = ',')]
    block_value: Vec<String>,
    /// The share of rows to allow that a suggested threshold may block
    #[arg(long, value_name = "RATE", default_value_t = Settings::default().target_false_block_rate, value_parser = between(0.0..=1.0))]
    target_false_block: f64,
    /// Past findings, with the fields text and blocked; exit with 3 unless each is decided rightly
    #[arg(long, value_name = "FILE")]
    regressions: Option<PathBuf>,
    /// Add the rows that were decided wrongly to this JSONL file, as --regressions reads them
    #[arg(long, value_name = "FILE")]
    save_mistakes: Option<PathBuf>,
    /// For `check grounding`: a classifier with a label for entailment [default: sentences are checked by their words]
    #[arg(long, value_name = "MODEL")]
    checker: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArg,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    device: DeviceArgs,
}

fn earlier_findings(path: &Path) -> Result<Vec<serde_json::Value>> {
    let text = if path.is_file() { hone_io::read_text(path, MOST_FINDINGS_BYTES)? } else { String::new() };
    let wrong = |_| format!("{} is not JSONL, so --save-mistakes cannot add to it", path.display());
    Ok(text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()
        .map_err(wrong)?)
}

pub fn run(Command::Test(args): Command) -> Result {
    let (data, folder) = (args.common.data(&args.data.data)?, Folder::read(&args.folder)?);
    let inputs = Vec::from_iter([&args.data.data].into_iter().chain(&args.regressions).map(PathBuf::as_path));
    args.save_mistakes.iter().try_for_each(|path| check_output(path, &inputs[..1]))?;
    let mut findings = args.save_mistakes.as_deref().map(earlier_findings).transpose()?.unwrap_or_default();
    let is_new = |path: &PathBuf| Some(path) == args.save_mistakes.as_ref() && !path.exists();
    let has_none = |path: &PathBuf| is_new(path) || path.metadata().is_ok_and(|own| own.is_file() && own.len() == 0);
    if let Some(path) = args.regressions.as_ref().filter(|path| has_none(path)) {
        tracing::warn!("{} has no findings yet", path.display());
    }
    let paths = args.common.results.paths(None, &inputs)?;
    let address = args.key.address(args.model.as_deref())?.or(folder.main_model().cloned());
    let computer = args.device.start_for(|| 0)?;
    let rails = Rails::load(folder, computer.loading())?;
    let model = match (rails.needs_main_model(), address) {
        (true, Some(address)) => Some(Speaker::open(&address, computer.loading())?),
        (true, None) => {
            return Err(
                Usage("these rails ask a language model; give a MODEL, or a main one in the folder".into()).into()
            );
        }
        (false, _) if args.model.is_some() => {
            return Err(Usage("MODEL does nothing here, since no rail asks one".into()).into());
        }
        (false, _) => None,
    };
    if args.checker.is_some() && rails.names().iter().all(|(_, name)| *name != "check grounding") {
        return Err(Usage("--checker does nothing without the rail `check grounding`".into()).into());
    }
    let settings = Settings {
        text_field: args.text_field,
        label_field: args.label_field,
        block_values: args.block_value,
        target_false_block_rate: args.target_false_block,
        regressions: args.regressions.clone().filter(|path| !has_none(path)).map(|path| Data {
            path,
            group_by: Vec::new(),
            limit: None,
            skips_bad_rows: false,
        }),
        seed: args.common.results.seed,
    };
    let checker = crate::retrieving::checker(args.checker.as_deref(), computer.loading())?;
    let tester = Tester { rails: &rails, model: model.as_ref(), checker: &checker, progress: &computer.bars };
    let (evaluation, mistakes) = tester.test(&data, &settings)?;
    let mut known: HashSet<_> = findings.iter().cloned().collect();
    findings.extend(mistakes.into_iter().filter(|own| known.insert(own.clone())));
    write_rows(args.save_mistakes.as_deref(), &findings)?;
    args.common.finish(evaluation, paths.as_ref(), None)
}
