//! Chat templates, rendered as `transformers` renders them.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};

use crate::{Error, Result};

/// A template comes with the model, so its work is bounded: this is far more than any conversation needs.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat_template";

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), content: content.into() }
    }
}

pub struct ChatTemplate {
    /// A template that does not compile fails only chat, so the model can still complete text.
    environment: Result<Environment<'static>, String>,
    /// Some multimodal templates read only a list of parts, and drop a plain string without a word.
    needs_parts: bool,
}

impl ChatTemplate {
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Self {
        const PROBE: &str = "314159";
        let environment = compile(source, bos_token, eos_token).map_err(|error| error.to_string());
        let template = Self { environment, needs_parts: false };
        let shows = |as_parts| {
            template.render_as(&[Message::new("user", PROBE)], as_parts).is_ok_and(|text| text.contains(PROBE))
        };
        Self { needs_parts: !shows(false) && shows(true), ..template }
    }

    /// The conversation as the model reads it, ending where the assistant's reply begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.render_as(messages, self.needs_parts)
    }

    fn render_as(&self, messages: &[Message], as_parts: bool) -> Result<String> {
        let in_parts = |Message { role, content }: &Message| serde_json::json!({"role": role, "content": [{"type": "text", "text": content}]});
        let messages = if as_parts {
            Value::from(Serde(messages.iter().map(in_parts).collect::<Vec<_>>()))
        } else {
            Value::from(Serde(messages))
        };
        let environment = self.environment.as_ref().map_err(|error| Error::ChatTemplate(error.clone()))?;
        let context = minijinja::context! {
            messages,
            add_generation_prompt => true,
            tools => Value::from(()),
            documents => Value::from(()),
        };
        let rendered = environment.get_template(NAME).and_then(|template| template.render(context));
        rendered.map_err(|error| Error::ChatTemplate(error.to_string()))
    }
}

fn compile(source: &str, bos_token: &str, eos_token: &str) -> Result<Environment<'static>, minijinja::Error> {
    let refuse = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_global("bos_token", bos_token.to_owned());
    environment.add_global("eos_token", eos_token.to_owned());
    // Unlike in Python, none would count as an empty list.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", move |message: String| Err::<Value, _>(refuse(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(|error| refuse(error.to_string()))
    });
    environment.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(environment)
}

/// `{% generation %}` marks text for training and renders as its body, which is what an always-true `if` does.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let tag = part.split("%}").next().unwrap_or_default().trim_matches(['-', '+', ' ']);
        match tag {
            "generation" => text + "{%" + &part.replacen(tag, "if true", 1),
            "endgeneration" => text + "{%" + &part.replacen(tag, "endif", 1),
            _ => text + "{%" + part,
        }
    })
}
