//! The options that state a budget, and the task that gates the result.

use std::path::PathBuf;
use std::time::Duration;

use hone_compress::{Budget, TaskGate};
use hone_eval::Gate;
use hone_eval::task::Task;
use hone_io::{parse_bytes, parse_duration};

use crate::Result;
use crate::options::{between, within};

#[derive(clap::Args)]
#[command(next_help_heading = "Limits, of which any may be given together [default: the size of a Q4_K_M]")]
#[command(group = clap::ArgGroup::new("timed").multiple(true))]
pub struct LimitArgs {
    /// The largest file, such as 90MB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    max_size: Option<u64>,
    /// The most memory that serving it may take, such as 2GB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    max_memory: Option<u64>,
    /// The tokens in each conversation, for --max-memory [default: 4096]
    #[arg(long, value_name = "N", requires = "max_memory", value_parser = within(1..=1 << 24))]
    context: Option<usize>,
    /// How many such conversations run at once [default: 1]
    #[arg(long, value_name = "N", requires = "max_memory", value_parser = within(1..=65_536))]
    streams: Option<usize>,
    /// The most KL divergence from the original, in nats. Alone, it asks for the smallest such file
    #[arg(long, value_name = "NATS", value_parser = between(1e-6..=100f64))]
    max_kl: Option<f64>,
    /// The least decode speed of one stream, in tokens a second
    #[arg(long, value_name = "RATE", group = "timed", value_parser = between(1e-3..=1e9f64))]
    min_speed: Option<f64>,
    /// The most time from a prompt to its first token, such as 300ms
    #[arg(long, value_name = "TIME", group = "timed", value_parser = parse_duration)]
    max_latency: Option<Duration>,
    /// The length of that prompt [default: 512]
    #[arg(long, value_name = "N", requires = "max_latency", value_parser = within(1..=1 << 24))]
    prompt_tokens: Option<usize>,
    /// Estimate those two for another machine, from the NAME.profile.json that `hone profile` wrote there
    #[arg(long, value_name = "FILE", requires = "timed")]
    profile: Option<PathBuf>,
}

impl LimitArgs {
    pub fn budget(&self) -> Budget {
        let Self { max_size, max_memory, context, streams, max_kl, min_speed, prompt_tokens, .. } = *self;
        let (max_latency, profile) = (self.max_latency.map(|time| time.as_secs_f64()), self.profile.clone());
        Budget { max_size, max_memory, context, streams, max_kl, min_speed, max_latency, prompt_tokens, profile }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Your own evaluation, as a gate")]
pub struct TaskArgs {
    /// A task of `hone eval task`, which both models sit. The result must reach its pass marks, or else not be shown worse
    #[arg(long, value_name = "TASK.toml")]
    task: Option<PathBuf>,
    /// The task's questions [default: the file that it names]
    #[arg(long, value_name = "FILE", requires = "task")]
    task_data: Option<PathBuf>,
    /// What must hold beside its pass marks, such as 'accuracy>=0.6' or 'change:accuracy>=-0.02'; may be given several times
    #[arg(long, value_name = "GATE", requires = "task")]
    require: Vec<Gate>,
}

impl TaskArgs {
    pub fn gate(&self) -> Result<Option<TaskGate>> {
        let Some(path) = &self.task else { return Ok(None) };
        let mut task = Task::read(path)?;
        task.choose_prompts(&[])?;
        task.use_files(self.task_data.as_deref(), None)
            .map_err(|error| crate::options::Usage(error.to_string().replace("--data", "--task-data")))?;
        Ok(Some(TaskGate { task, gates: self.require.clone() }))
    }
}
