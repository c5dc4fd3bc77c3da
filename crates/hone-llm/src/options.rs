//! Arguments that mean the same in every command.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use hone_engine::{EngineOptions, LoadOptions};
use hone_graph::{Format, KvType};
use hone_io::rows::FieldNames;
use hone_models::{Adapter, Checkpoint, Hub};
use hone_rails::Address;

use crate::Result;
use crate::terminal::Bars;

/// A wrong command line that the parser could not see. It exits with 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

#[derive(clap::Args)]
pub struct ModelArg {
    /// A hub id such as HuggingFaceTB/SmolLM2-135M-Instruct or owner/name:Q4_K_M, a checkpoint folder, or a GGUF file
    pub model: PathBuf,
}

impl ModelArg {
    pub fn open(&self) -> Result<Checkpoint> {
        Ok(Checkpoint::open(&self.model, &Hub::from_env(), &Bars::default())?)
    }
}

#[derive(clap::Args)]
pub struct AdapterArg {
    /// A LoRA adapter for the model: a PEFT folder or hub id. One that names its base can also be given as the model
    #[arg(long, value_name = "FOLDER")]
    pub adapter: Option<PathBuf>,
}

impl AdapterArg {
    pub fn open(&self, model: impl AsRef<Path>) -> std::result::Result<Checkpoint, hone_models::Error> {
        let (hub, bars) = (Hub::from_env(), Bars::default());
        let Some(path) = &self.adapter else { return Checkpoint::open(model, &hub, &bars) };
        let adapter = Adapter::open(path, &hub, &bars)?;
        let mut adapted = Checkpoint::open(model, &hub, &bars)?.with_adapter(&adapter)?;
        adapted.name = format!("{}+{}", adapted.name, adapter.name.rsplit('/').next().unwrap_or_default());
        Ok(adapted)
    }
}

/// For a command that asks one model, which may be behind a URL.
#[derive(clap::Args)]
pub struct KeyArg {
    /// The key for a MODEL that is a URL [default: OPENAI_API_KEY from the environment]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

impl KeyArg {
    pub fn address(&self, model: Option<&Path>) -> Result<Option<Address>> {
        let address = model.map(|own| Address::of(own, self.api_key.clone().or(std::env::var("OPENAI_API_KEY").ok())));
        match address {
            None | Some(Address::Local(_)) if self.api_key.is_some() => {
                Err(Usage("--api-key does nothing unless MODEL is a URL".into()).into())
            }
            address => Ok(address),
        }
    }
}

#[derive(clap::Args)]
pub struct PrecisionArg {
    /// Round the model's float weights to 8 bits as they are loaded, for speed and memory
    #[arg(long)]
    pub int8: bool,
}

impl PrecisionArg {
    pub fn apply(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        Ok(if self.int8 { checkpoint.into_int8()? } else { checkpoint })
    }
}

/// For rows that may be texts or conversations.
#[derive(clap::Args)]
pub struct FieldArgs {
    /// The field or column with each row's text [default: text, or a conversation in any usual shape]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["prompt_field", "response_field"])]
    text_field: Option<String>,
    /// The field or column with each row's prompt
    #[arg(long, value_name = "NAME")]
    prompt_field: Option<String>,
    /// The field or column with each row's response
    #[arg(long, value_name = "NAME")]
    response_field: Option<String>,
}

impl FieldArgs {
    pub fn names(&self) -> FieldNames {
        FieldNames {
            text: self.text_field.clone(),
            prompt: self.prompt_field.clone(),
            response: self.response_field.clone(),
        }
    }
}

/// For commands that write a model with its report.
#[derive(clap::Args)]
pub struct ResultArgs {
    /// Replace an earlier result there
    #[arg(long)]
    pub overwrite: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct CacheArgs {
    /// How keys and values are cached: f32 takes twice the memory of f16, and q8 about half [default: f16]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = one_of(&KvType::ALL.map(|own| (own.name(), own))))]
    kv_type: Option<KvType>,
}

impl CacheArgs {
    pub fn is_given(&self) -> bool {
        self.kv_type.is_some()
    }

    pub fn load_options(&self) -> LoadOptions {
        LoadOptions { kv_type: self.kv_type.unwrap_or_default(), ..LoadOptions::default() }
    }
}

/// The name of the first option that was given.
pub fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find(|(_, is_given)| *is_given).map(|(name, _)| name)
}

/// The value that stands beside a name.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &[(&'static str, T)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let (names, choices) = (PossibleValuesParser::new(choices.iter().map(|own| own.0)), choices.to_vec());
    names.map(move |name| choices.iter().find(|own| name.eq_ignore_ascii_case(own.0)).expect("it is in the list").1)
}

pub fn within(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

/// For commands that generate text.
#[derive(clap::Args)]
pub struct EngineArgs {
    /// The most tokens in a prompt and its reply [default: the model's, or as much as memory holds]
    #[arg(long, visible_alias = "max-model-len", value_name = "N", value_parser = within(2..=u32::MAX.into()))]
    context: Option<usize>,
    /// The most memory for the whole process, such as 2GB [default: from the machine and its cgroup]
    #[arg(long, value_name = "SIZE", value_parser = hone_io::parse_bytes)]
    max_memory: Option<u64>,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    pub precision: PrecisionArg,
    /// Neither keep nor share the cache of a prompt's beginning
    #[arg(long)]
    no_prefix_cache: bool,
    /// A smaller model with the same tokenizer, to guess tokens ahead; replies stay the same
    #[arg(long, value_name = "MODEL")]
    pub draft: Option<PathBuf>,
    /// The most tokens guessed ahead in a step [default: 15]
    #[arg(long, value_name = "N", value_parser = within(1..=63))]
    draft_tokens: Option<usize>,
    /// Do not guess ahead, as is otherwise done where a reply repeats earlier text
    #[arg(long, conflicts_with_all = ["draft", "draft_tokens"])]
    no_speculation: bool,
}

impl EngineArgs {
    pub fn options(&self) -> EngineOptions {
        let defaults = EngineOptions::default();
        EngineOptions {
            load: self.cache.load_options(),
            context: self.context,
            max_memory: self.max_memory,
            shares_prefixes: !self.no_prefix_cache,
            lookup: !self.no_speculation,
            most_guesses: self.draft_tokens.unwrap_or(defaults.most_guesses),
            ..defaults
        }
    }

    /// One that was given, and that a model which embeds or classifies has no use for.
    pub fn option_for_generating(&self) -> Option<&'static str> {
        first_given([
            ("--kv-type", self.cache.is_given()),
            ("--no-prefix-cache", self.no_prefix_cache),
            ("--draft", self.draft.is_some()),
            ("--draft-tokens", self.draft_tokens.is_some()),
            ("--no-speculation", self.no_speculation),
        ])
    }

    /// One that was given, and that a model behind a URL has no use for.
    pub fn option_for_running(&self) -> Option<&'static str> {
        let own = [
            ("--context", self.context.is_some()),
            ("--max-memory", self.max_memory.is_some()),
            ("--int8", self.precision.int8),
        ];
        first_given(own).or(self.option_for_generating())
    }

    pub fn open_draft(&self) -> Result<Option<Checkpoint>> {
        self.draft.clone().map(|model| ModelArg { model }.open()).transpose()
    }
}

/// A number within `range`.
pub fn between<T>(
    range: std::ops::RangeInclusive<T>,
) -> impl Fn(&str) -> std::result::Result<T, String> + Clone + Send + Sync
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display + Clone + Send + Sync,
{
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("write a number from {} to {}", range.start(), range.end()))
    }
}

/// One of the formats that `is_allowed`, by its name in GGUF.
pub fn format_among(
    is_allowed: fn(Format) -> bool,
) -> impl Fn(&str) -> std::result::Result<Format, String> + Clone + Send + Sync {
    move |text| {
        let names = Format::ALL.into_iter().filter(|&own| is_allowed(own)).map(|own| own.name().to_lowercase());
        Format::named(text)
            .filter(|&own| is_allowed(own))
            .ok_or_else(|| format!("choose from {}", Vec::from_iter(names).join(", ")))
    }
}
