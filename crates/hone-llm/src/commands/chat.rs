use std::io::{BufRead, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use hone_engine::{Engine, Event, Finish, Listener, Request, Savings};
use hone_graph::{Device, Sampling};
use hone_models::Message;
use rustyline::error::ReadlineError;
use serde_json::json;

use crate::Result;
use crate::options::{DeviceArgs, EngineArgs, ModelArg, Usage};
use crate::terminal::{print, print_json, say};

const HELP: &str = "Type a message. Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Answer this and exit. Without it, each line of input is a turn of one conversation
    prompt: Option<String>,
    /// The system message [default: the template's own]
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens in a reply [default: until the model stops, or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.7)]
    temperature: f32,
    /// Sample from this many of the likeliest tokens; 0 is no limit
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Sample from the likeliest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = 0.9)]
    top_p: f32,
    /// End a reply before this text; may be given several times
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// The same seed gives the same reply [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print the reply and its token counts as JSON
    #[arg(long, requires = "prompt")]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let Args { temperature, top_k, top_p, max_tokens, .. } = args;
    let sampling = Sampling { temperature, top_k, top_p, seed: args.seed.unwrap_or_else(|| fastrand::u64(..)) };
    let request = Request { max_tokens, stop: args.stop, is_new_text: true, ..Request::new(Vec::new(), sampling) };
    request.check_settings().map_err(|error| Usage(error.to_string()))?;
    let device: Arc<dyn Device> = args.device.start()?;
    let checkpoint = args.model.open()?;
    if !checkpoint.codec.can_chat() {
        return Err(hone_models::Error::NoChatTemplate.into());
    }
    let messages: Vec<_> = args.system.into_iter().map(|text| Message::new("system", text)).collect();
    let draft = args.engine.open_draft()?;
    let reports_guesses = draft.is_some();
    let (engine, opening) = (Engine::load(checkpoint, draft, &device, args.engine.options())?, messages.len());
    let mut chat =
        Chat { engine, request, messages, opening, json: args.json, reports_guesses, interrupted: Arc::default() };
    match args.prompt {
        Some(prompt) => chat.turn(prompt),
        None if std::io::stdin().is_terminal() => chat.converse(),
        None => chat.follow_script(),
    }
}

struct Chat {
    engine: Engine,
    /// The settings of every turn.
    request: Request,
    messages: Vec<Message>,
    /// The messages that outlast `/clear`.
    opening: usize,
    json: bool,
    reports_guesses: bool,
    interrupted: Arc<AtomicBool>,
}

/// Ends its request at Ctrl-C.
struct Interruptible(mpsc::Sender<Event>, Arc<AtomicBool>);

impl Listener for Interruptible {
    fn send(&mut self, event: Event) {
        self.0.send(event).ok();
    }

    fn is_gone(&self) -> bool {
        self.1.load(Ordering::Relaxed)
    }
}

impl Chat {
    /// A line editor, because a bare terminal cuts long lines and takes each line of a paste as a turn.
    fn converse(&mut self) -> Result {
        let mut editor =
            rustyline::DefaultEditor::with_config(rustyline::Config::builder().auto_add_history(true).build())?;
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&self.interrupted))?;
        say(HELP);
        loop {
            let line = match editor.readline("> ") {
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => "/help".to_owned(),
                line => line?,
            };
            self.interrupted.store(false, Ordering::Relaxed);
            match self.obey(&line) {
                Ok(true) => {}
                Err(error) if !error.is::<std::io::Error>() => {
                    say(format_args!("error: {error}\nThat message was left out. /clear starts a new conversation."));
                }
                ended => return ended.map(drop),
            }
        }
    }

    fn follow_script(&mut self) -> Result {
        for line in std::io::stdin().lock().split(b'\n') {
            if !self
                .obey(&hone_io::decode_text(&line?).map_err(|problem| format!("cannot read the input: {problem}"))?)?
            {
                break;
            }
        }
        Ok(())
    }

    /// Acts on one input, and says whether to go on.
    fn obey(&mut self, line: &str) -> Result<bool> {
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(false),
            "/help" => say(HELP),
            "/clear" => self.messages.truncate(self.opening),
            text => self.turn(text.to_owned())?,
        }
        Ok(true)
    }

    /// The conversation grows only if the turn succeeds.
    fn turn(&mut self, text: String) -> Result {
        let mut messages = [&self.messages[..], &[Message::new("user", text)]].concat();
        let prompt = self.engine.codec().encode_chat(&messages, self.engine.limits().context)?;
        let (prompt_tokens, (sender, events)) = (prompt.len(), mpsc::channel());
        self.engine
            .submit(Request { prompt, ..self.request.clone() }, Interruptible(sender, Arc::clone(&self.interrupted)))?;
        let (mut reply, mut completion_tokens) = (String::new(), 0);
        let (finish, savings) = loop {
            // The engine hangs up without a last event only when it was interrupted.
            match events.recv().unwrap_or(Event::Finished(Finish::Stop, Savings::default())) {
                Event::Token { text, .. } => {
                    print(if self.json { "" } else { &text })?;
                    (reply, completion_tokens) = (reply + &text, completion_tokens + 1);
                }
                Event::Finished(finish, savings) => break (finish, savings),
                Event::Failed(problem) => return Err(problem.into()),
            }
        };
        if self.json {
            print_json(&json!({
                "text": reply,
                "finish_reason": finish.name(),
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "guessed_tokens": savings.guessed_tokens,
                "accepted_tokens": savings.accepted_tokens,
                "acceptance_rate": savings.acceptance_rate(),
                "seed": self.request.sampling.seed,
            }))?;
        } else {
            print("\n")?;
            if finish == Finish::Length {
                let limit = if self.request.max_tokens.is_some() { "--max-tokens" } else { "the end of the context" };
                say(format_args!("(cut off at {limit})"));
            }
            if let Some(rate) = savings.acceptance_rate().filter(|_| self.reports_guesses) {
                say(format_args!("({:.0}% of {} guessed tokens were accepted)", 100.0 * rate, savings.guessed_tokens));
            }
        }
        messages.push(Message::new("assistant", reply));
        self.messages = messages;
        Ok(())
    }
}
