//! The `hone` binary: argument parsing and printing only.

mod commands;
mod decoding;
mod log;
mod options;
mod results;
mod terminal;
mod texts;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Fit an open model to your data and hardware, see what that cost, and serve it.
#[derive(Parser)]
#[command(name = "hone", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Quantize a model to a GGUF file, and measure what that cost
    Optimize(commands::optimize::Args),
    /// Serve models over OpenAI's and Triton's protocols, with metrics and a web page
    Serve(Box<commands::serve::Args>),
    /// Fine-tune a model on your data, and measure what that changed
    #[command(subcommand)]
    Tune(Box<commands::tune::Command>),
    /// Fold a LoRA adapter into its base
    Merge(commands::merge::Args),
    /// Talk to a model in the terminal
    Chat(Box<commands::chat::Args>),
    /// Turn texts into vectors, and show how alike they are
    Embed(commands::embed::Args),
    /// Label texts or the words in them, or rank texts for a query
    Classify(commands::classify::Args),
    /// Score models, predictions and responses, with the uncertainty of each figure
    #[command(subcommand)]
    Eval(Box<commands::eval::Command>),
    /// Hold two evaluations against each other, row by row
    Compare(commands::compare::Args),
    /// Measure a model's prefill and decode speed, or a server's under load
    Bench(Box<commands::bench::Args>),
    /// Show where a model's time goes, op by op, beside the most that this machine can do
    Profile(commands::profile::Args),
    /// Show a model's tensors, its memory needs and what fusion does to its graph
    Inspect(commands::inspect::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    log::show();
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !hone_io::rows::is_guarding_panics() {
            report_panic(panic);
        }
    }));
    // Unhandled, a limit on file size kills the process. Handled, it fails the write like a full disk.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default()).ok();
    let result = match cli.command {
        Command::Optimize(args) => commands::optimize::run(args),
        Command::Serve(args) => commands::serve::run(*args),
        Command::Tune(command) => commands::tune::run(*command),
        Command::Merge(args) => commands::merge::run(args),
        Command::Chat(args) => commands::chat::run(*args),
        Command::Embed(args) => commands::embed::run(args),
        Command::Classify(args) => commands::classify::run(args),
        Command::Eval(command) => commands::eval::run(*command),
        Command::Compare(args) => commands::compare::run(args),
        Command::Bench(args) => commands::bench::run(*args),
        Command::Profile(args) => commands::profile::run(args),
        Command::Inspect(args) => commands::inspect::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading, such as `head`, has seen enough.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            terminal::say(format_args!("error: {error}"));
            let is_usage = error.is::<options::Usage>()
                || matches!(error.downcast_ref(), Some(hone_eval::Error::Usage(_)))
                || matches!(error.downcast_ref(), Some(hone_train::Error::Usage(_)));
            ExitCode::from(if error.is::<results::Unmet>() { 3 } else { 1 + u8::from(is_usage) })
        }
    }
}
