use std::path::PathBuf;
use std::time::Duration;

use hone_eval::Gate;
use hone_io::{bytes_text, parse_duration};
use hone_ops::Repository;
use hone_ops::release::{Addition, CARD_FILE, Canary, Event, Gates, Judging, Promotion, Releases, Statement};
use hone_report::table;
use serde_json::{Value, json};

use crate::Result;
use crate::computing::DeviceArgs;
use crate::options::{Usage, between};
use crate::results::enforce;
use crate::terminal::{Bars, print, print_json};

const SHOWN_EVENTS: usize = 10;
const USUAL_GOLDEN: Duration = Duration::from_secs(600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a model and its reports into a new version, with a model card; it is not served yet
    Add {
        #[command(flatten)]
        place: Place,
        /// A hub id, a checkpoint folder, a GGUF file or an ONNX file
        model: PathBuf,
        /// A report of any hone command, beside the model's own; may be given several times
        #[arg(long, value_name = "FILE")]
        report: Vec<PathBuf>,
        /// What the owner states for the card: intended use, data, licences, limits and risk
        #[arg(long, value_name = "FILE.toml")]
        card: Option<PathBuf>,
    },
    /// Show the versions, which is live, and what has happened
    List {
        /// The folder that `serve --repository` takes
        repository: PathBuf,
        /// Only this model
        name: Option<String>,
        /// Print all of it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Run the gates against the live version, and if they pass make this one live, or a canary
    Promote(Box<PromoteArgs>),
    /// End a canary, or go back to the version that was live before
    Rollback {
        #[command(flatten)]
        place: Place,
        /// One that was live before the present one [default: the last]
        version: Option<u64>,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// The folder that `serve --repository` takes
    repository: PathBuf,
    /// What clients call the model
    name: String,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct PromoteArgs {
    #[command(flatten)]
    place: Place,
    /// [default: the newest]
    version: Option<u64>,
    /// A task whose pass marks it must reach; with none, it must not be shown to be worse. Gates are kept for next time
    #[arg(long, value_name = "TASK.toml")]
    task: Option<PathBuf>,
    /// A gate on the task's figures, as `hone compare` takes; may be given several times
    #[arg(long, value_name = "GATE", requires = "task")]
    require: Vec<Gate>,
    /// A text or conversations that it must predict nearly as well
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The share by which its bits per byte on that text may rise [default: 0.05]
    #[arg(long, value_name = "SHARE", requires = "text", value_parser = between(0.0..=100.0))]
    max_loss_rise: Option<f64>,
    /// Forget the gates of earlier promotions
    #[arg(long)]
    drop_gates: bool,
    /// Do not run the gates now
    #[arg(long)]
    force: bool,
    /// Give it only this share of requests, and withdraw it if it does worse
    #[arg(long, value_name = "SHARE", group = "trial", value_parser = between(0.001..=0.9))]
    canary: Option<f64>,
    /// The same, but with copies of requests, whose replies go to nobody [default: all]
    #[arg(long, value_name = "SHARE", group = "trial", num_args = 0..=1, default_missing_value = "1", value_parser = between(0.001..=1.0))]
    shadow: Option<f64>,
    /// How many times the live version's p95 it may take meanwhile
    #[arg(long, value_name = "X", requires = "trial", default_value_t = 1.25, value_parser = between(1.0..=1000.0))]
    max_slowdown: f64,
    /// How often the server runs the gates on both meanwhile [default: 10m]
    #[arg(long, value_name = "TIME", requires = "trial", value_parser = parse_duration)]
    golden_every: Option<Duration>,
    #[command(flatten)]
    device: DeviceArgs,
}

fn show(place: &Place, event: &Event, more: Value) -> Result {
    let Event { action, version, details, .. } = event;
    let mut all = json!({"name": place.name, "action": action, "version": version, "details": details});
    more.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
    let details = String::from_iter(details.iter().map(|line| format!("- {line}\n")));
    Ok(if place.json {
        print_json(&all)
    } else {
        print(format!("{}, version {version}: {action}\n{details}", place.name))
    }?)
}

fn promote(args: PromoteArgs) -> Result {
    let PromoteArgs { place, version, task, require, text, max_loss_rise, max_slowdown, golden_every, .. } = args;
    let repository = Repository::open(&place.repository)?;
    let gates = Gates { task, require: require.iter().map(Gate::to_string).collect(), text, max_loss_rise };
    let has_gates =
        !gates.is_empty() || !(args.drop_gates || repository.require_releases(&place.name)?.gates.is_empty());
    if golden_every.is_some() && !has_gates {
        return Err(Usage("--golden-every does nothing without --task or --text".into()).into());
    }
    let (is_shadow, golden_seconds) = (args.shadow.is_some(), golden_every.unwrap_or(USUAL_GOLDEN).as_secs_f64());
    let canary = args.canary.or(args.shadow);
    let canary = canary.map(|share| Canary { version: 0, share, is_shadow, max_slowdown, golden_seconds, event: 0 });
    if canary.is_some() && !has_gates {
        tracing::warn!("without --task or --text, only errors and latency are watched, and not what it says");
    }
    let computer = args.device.start_for(|| 0)?;
    let judging = Judging { device: &computer.device, progress: &computer.bars };
    let promotion = Promotion { version, gates, drops_gates: args.drop_gates, is_forced: args.force, canary };
    let (event, verdicts) = repository.promote(&place.name, promotion, judging)?;
    let shown = show(&place, &event, json!({"gates": verdicts}));
    enforce(&verdicts).and(shown)
}

fn state_of(version: u64, releases: &Releases) -> String {
    match releases.canary.as_ref().filter(|own| own.version == version) {
        Some(own) => format!("{} on {}", if own.is_shadow { "shadow" } else { "canary" }, own.share),
        None => if releases.live == Some(version) { "live" } else { "" }.into(),
    }
}

fn list(repository: &Repository, name: Option<String>, as_json: bool) -> Result {
    name.iter().try_for_each(|name| repository.require_releases(name).map(drop))?;
    let (mut models, mut parts) = (Vec::new(), Vec::new());
    for name in name.map_or_else(|| repository.names(), |name| Ok(vec![name]))? {
        let Some(releases) = repository.releases(&name)? else { continue };
        let (mut model, mut versions, mut rows) = (json!(releases), Vec::new(), Vec::new());
        for (number, record) in repository.versions(&name)? {
            let facts = record.as_ref().map(|own| [own.added.clone(), own.source.clone(), bytes_text(own.bytes())]);
            let ([added, source, size], mut version) = (facts.unwrap_or_default(), json!(record));
            rows.push([number.to_string(), state_of(number, &releases), added, source, size]);
            version["version"] = number.into();
            versions.push(version);
        }
        (model["name"], model["versions"]) = (name.clone().into(), versions.into());
        models.push(model);
        let event =
            |own: &Event| [own.time.clone(), own.version.to_string(), own.action.clone(), own.details.join("; ")];
        let events =
            Vec::from_iter(releases.events[releases.events.len().saturating_sub(SHOWN_EVENTS)..].iter().map(event));
        let versions = table(["version", "", "added", "from", "size"], 4, &rows);
        parts.push(format!("{name}\n\n{versions}\n{}", table(["time", "version", "event", ""], 4, &events)));
    }
    let text = if parts.is_empty() { "No model here has releases.\n".into() } else { parts.join("\n") };
    Ok(if as_json { print_json(&json!({"models": models})) } else { print(text) }?)
}

pub fn run(command: Command) -> Result {
    match command {
        Command::Add { place, model, report: reports, card } => {
            let statement = card.as_deref().map(Statement::read).transpose()?.unwrap_or_default();
            if card.is_none() {
                tracing::warn!("without --card, its card states no intended use, licence or risk");
            }
            let repository = Repository::create(&place.repository)?;
            let version = repository.add(&place.name, &Addition { model, reports, statement }, &Bars::default())?;
            let card = repository.version_folder(&place.name, version)?.join(CARD_FILE).display().to_string();
            let details = vec![format!("its card is {card}"), "it is served once it is promoted".into()];
            show(
                &place,
                &Event { time: hone_report::now(), action: "added".into(), version, details },
                json!({"card": card}),
            )
        }
        Command::List { repository, name, json } => list(&Repository::open(&repository)?, name, json),
        Command::Promote(args) => promote(*args),
        Command::Rollback { place, version } => {
            show(&place, &Repository::open(&place.repository)?.roll_back(&place.name, version)?, Value::Null)
        }
    }
}
