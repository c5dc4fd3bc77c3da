use std::io::{BufRead, IsTerminal, Write};
use std::sync::{Arc, mpsc};

use hone_engine::{Engine, Event, Finish, Request};
use hone_graph::{Device, Sampling};
use hone_models::Message;
use serde_json::json;

use crate::Result;
use crate::options::{DeviceArgs, ModelArg, Usage};
use crate::terminal::{print, print_json, say};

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
    let messages = args.system.into_iter().map(|text| Message::new("system", text)).collect();
    let mut chat = Chat { engine: Engine::load(checkpoint, &device)?, request, messages, json: args.json };
    match args.prompt {
        Some(prompt) => chat.turn(prompt),
        None => chat.converse(),
    }
}

struct Chat {
    engine: Engine,
    /// The settings of every turn.
    request: Request,
    messages: Vec<Message>,
    json: bool,
}

impl Chat {
    fn converse(&mut self) -> Result {
        let (mut stdin, opening) = (std::io::stdin().lock(), self.messages.len());
        let at_terminal = stdin.is_terminal();
        if at_terminal {
            say("Type a message. /clear starts again; /exit or Ctrl-D leaves.");
        }
        loop {
            if at_terminal {
                write!(std::io::stderr(), "\n> ")?;
            }
            let mut line = Vec::new();
            if stdin.read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            let outcome = match hone_io::decode_text(&line).as_deref().map(str::trim) {
                Ok("") => Ok(()),
                Ok("/exit" | "/quit") => return Ok(()),
                Ok("/clear") => {
                    self.messages.truncate(opening);
                    Ok(())
                }
                Ok(text) => self.turn(text.to_owned()),
                Err(problem) => Err(format!("cannot read the input: {problem}").into()),
            };
            match outcome {
                Err(error) if at_terminal && !error.is::<std::io::Error>() => {
                    say(format_args!("error: {error}\nThat message was left out. /clear starts a new conversation."));
                }
                other => other?,
            }
        }
    }

    /// The conversation grows only if the turn succeeds.
    fn turn(&mut self, text: String) -> Result {
        let mut messages = [&self.messages[..], &[Message::new("user", text)]].concat();
        let prompt = self.engine.codec().encode_chat(&messages)?;
        let (prompt_tokens, (sender, events)) = (prompt.len(), mpsc::channel());
        self.engine.submit(Request { prompt, ..self.request.clone() }, sender)?;
        let (mut reply, mut completion_tokens) = (String::new(), 0);
        let finish = loop {
            match events.recv()? {
                Event::Token { text, .. } => {
                    print(if self.json { "" } else { &text })?;
                    (reply, completion_tokens) = (reply + &text, completion_tokens + 1);
                }
                Event::Finished(finish) => break finish,
                Event::Failed(problem) => return Err(problem.into()),
            }
        };
        if self.json {
            print_json(&json!({
                "text": reply,
                "finish_reason": finish.name(),
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "seed": self.request.sampling.seed,
            }))?;
        } else {
            print("\n")?;
            if finish == Finish::Length {
                let limit = if self.request.max_tokens.is_some() { "--max-tokens" } else { "the end of the context" };
                say(format_args!("(cut off at {limit})"));
            }
        }
        messages.push(Message::new("assistant", reply));
        self.messages = messages;
        Ok(())
    }
}
