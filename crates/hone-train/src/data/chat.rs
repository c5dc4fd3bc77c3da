//! From a row to a conversation, and from that to the very tokens that serving would give the model.

use std::sync::{Arc, LazyLock};

use hone_engine::TextReader;
use hone_eval::task::Templates;
use hone_io::rows::{Example, FieldNames, PlainText, ReadOptions, Row};
use hone_models::{Checkpoint, Codec, Conversation, Ending, Marked};
use regex::Regex;
use serde_json::{Value, json};

use super::{Key, Unusable};
use crate::{Data, Error, Result, Sequence};

/// Where a prompt that is built from columns is put.
const BUILT: &str = "built prompt";
const USUAL_MAX_LENGTH: usize = 2048;

#[derive(Clone, Default)]
pub(crate) struct Exchange {
    pub prompt: Vec<Value>,
    pub tools: Vec<Value>,
    pub response: Option<String>,
    pub rejected: Option<String>,
}

pub(crate) struct Chat {
    pub codec: Arc<Codec>,
    pub max_length: usize,
    pub uses_template: bool,
    data: Data,
    names: FieldNames,
    template: Option<(Templates, String)>,
}

fn words(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// `{name}` is what people write for `{{ name }}`. It may have blanks, and names a column as a field option does.
fn as_jinja(template: &str) -> String {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{(\w[\w .-]*)\}").expect("it is well formed"));
    let template = template.replace("\\n", "\n");
    let placed = |found: &regex::Captures<'_>| format!("{{{{ {} }}}}", found[1].trim().replace([' ', '-'], "_"));
    if template.contains("{{") || template.contains("{%") {
        template
    } else {
        FIELD.replace_all(&template, placed).into()
    }
}

/// In OpenAI's shape, which some data leaves the outer object of.
fn tools_of(row: &Row) -> Result<Vec<Value>, String> {
    let tools = match row.get("tools").unwrap_or_default() {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(&text).unwrap_or_else(|_| row.unpacked(text.into())),
        tools => tools,
    };
    let wrapped = |tool: &Value| match (&tool["function"]["name"], &tool["name"]) {
        (Value::String(_), _) => Some(tool.clone()),
        (_, Value::String(_)) => Some(json!({"type": "function", "function": tool})),
        _ => None,
    };
    let listed = if tools.is_null() {
        Some(Vec::new())
    } else {
        tools.as_array().and_then(|tools| tools.iter().map(wrapped).collect())
    };
    listed.ok_or("has tools that are not a list of named functions".into())
}

impl Exchange {
    /// A system message is often the same for all rows, and says nothing of what is asked.
    pub(crate) fn key(&self) -> Key {
        let first = self.prompt.iter().find(|message| message["role"] == "user").or(self.prompt.last());
        Key::of(first.map_or("", words))
    }

    /// As paragraphs, without their roles.
    pub(crate) fn prompt_text(&self) -> String {
        self.prompt.iter().map(words).collect::<Vec<_>>().join("\n\n")
    }

    fn conversation(&self, reply: Option<&str>, ending: Ending) -> Conversation {
        let reply = reply.map(|reply| json!({"role": "assistant", "content": reply}));
        Conversation {
            messages: self.prompt.iter().cloned().chain(reply).collect(),
            tools: self.tools.clone(),
            ending,
            ..Conversation::default()
        }
    }

    /// As a model that scores replies reads one: in its chat template, or else as the second text of a pair.
    pub(crate) fn for_scoring(
        &self,
        reply: &str,
        codec: &Codec,
        reader: &TextReader,
    ) -> Result<Marked, hone_engine::Error> {
        if !codec.can_chat() {
            return reader.tokenize(&self.prompt_text(), Some(reply), false);
        }
        reader
            .take_ids(codec.encode_conversation(self.conversation(Some(reply), Ending::Closed), reader.most_tokens)?.0)
    }
}

impl Chat {
    /// `context` is the most that the model can read.
    pub(crate) fn new(model: &Checkpoint, data: &Data, context: usize) -> Result<Self> {
        if let Some(asked) = data.max_length.filter(|&asked| asked > context) {
            return Err(Error::Usage(format!(
                "--max-length is {asked}, but {} reads at most {context} tokens",
                model.name
            )));
        }
        if data.no_chat && !model.codec.can_chat() {
            return Err(Error::Usage(format!("--no-chat does nothing for {}, which has no chat template", model.name)));
        }
        let compile = |source: String| match Templates::new([&source].into_iter(), [].into_iter()) {
            Ok(templates) if templates.variables().is_empty() => Err("it names no column; write them as {name}".into()),
            compiled => compiled.map(|templates| (templates, source)),
        };
        let template = data.prompt_template.as_deref().map(as_jinja).map(compile).transpose();
        let template =
            template.map_err(|problem: String| Error::Usage(format!("--prompt-template cannot be used: {problem}")))?;
        let is_built = template.is_some() || data.prompt_fields.len() > 1;
        let prompt = if is_built { Some(BUILT.into()) } else { data.prompt_fields.first().cloned() };
        Ok(Self {
            codec: Arc::clone(&model.codec),
            max_length: data.max_length.unwrap_or(USUAL_MAX_LENGTH.min(context)),
            uses_template: model.codec.can_chat() && !data.no_chat,
            names: FieldNames { text: data.text_field.clone(), prompt, response: data.response_field.clone() },
            data: data.clone(),
            template,
        })
    }

    pub(crate) fn read_options(&self, plain: PlainText) -> ReadOptions {
        let mut options = self.names.read_options(plain, false);
        options.wanted.extend(self.data.prompt_fields.iter().cloned());
        options.wanted.extend(self.template.iter().flat_map(|(templates, _)| templates.variables()));
        options
    }

    /// The prompt, if it is built from columns.
    pub(crate) fn built(&self, row: &Row) -> Result<Option<String>, String> {
        if let Some((templates, source)) = &self.template {
            // A cell that is null is as blank as a table's.
            let mut row = row.clone();
            row.fields.values_mut().filter(|value| value.is_null()).for_each(|value| *value = "".into());
            return templates.render(source, &row, &Default::default()).map(Some);
        }
        let fields = Some(&self.data.prompt_fields).filter(|fields| fields.len() > 1);
        fields
            .map(|fields| {
                Ok(fields.iter().map(|name| row.texts(name)).collect::<Result<Vec<_>, String>>()?.concat().join("\n\n"))
            })
            .transpose()
    }

    /// A text as the `Err` within, or a conversation.
    pub(crate) fn example(&self, row: &Row) -> Result<Result<Exchange, String>, Unusable> {
        let mut row = row.clone();
        let named = [&self.names.text, &self.names.prompt, &self.names.response];
        if named.into_iter().flatten().any(|name| row.get(name).is_some_and(|value| value.is_null())) {
            return Err(Unusable::Empty);
        }
        let built = self.built(&row)?;
        row.fields.extend(built.map(|prompt| (BUILT.to_owned(), prompt.into())));
        let (mut prompt, response, rejected) = match row.whole_example(&self.names) {
            Ok(Example::Text(text)) => return Ok(Err(text)),
            Ok(Example::Exchange { prompt, response, rejected }) => (prompt, response, rejected),
            Err(problem) => {
                let text = row.get(self.names.text.as_deref().unwrap_or("text"));
                let is_blank =
                    text.is_some_and(|text| text.as_str().map_or(text.is_null(), |text| text.trim().is_empty()));
                return Err(if is_blank { Unusable::Empty } else { problem.into() });
            }
        };
        if prompt.is_empty() && row.get("prompt").is_none() {
            return Err(format!("has no prompt; name one of these with --prompt-field: {}", row.names()).into());
        }
        if prompt.iter().all(|message| message["role"] == "system" || words(message).trim().is_empty()) {
            return Err(Unusable::Empty);
        }
        if let Some(system) = &self.data.system {
            prompt.retain(|message| message["role"] != "system");
            prompt.insert(0, json!({"role": "system", "content": system}));
        }
        Ok(Ok(Exchange { prompt, tools: tools_of(&row)?, response, rejected }))
    }

    /// The same where a text is taken for a prompt.
    pub(crate) fn exchange(&self, row: &Row) -> Result<Exchange, Unusable> {
        let system = self.data.system.iter().map(|system| json!({"role": "system", "content": system}));
        let asked = |text| Exchange {
            prompt: system.chain([json!({"role": "user", "content": text})]).collect(),
            ..Exchange::default()
        };
        Ok(self.example(row)?.unwrap_or_else(asked))
    }

    pub(crate) fn prompt(&self, exchange: &Exchange) -> Result<Vec<u32>, Unusable> {
        Ok(match self.uses_template {
            true => self.codec.encode_conversation(exchange.conversation(None, Ending::Reply), self.max_length)?.0,
            false => self.codec.encode_prompt(&exchange.prompt_text(), self.max_length)?,
        })
    }

    pub(crate) fn fitting(&self, sequence: Sequence) -> Result<Sequence, Unusable> {
        if sequence.tokens.len() > self.max_length { Err(Unusable::TooLong) } else { Ok(sequence) }
    }

    /// The prompt, and then this reply to be predicted, up to the token that ends it.
    pub(crate) fn replying(&self, exchange: &Exchange, reply: &str) -> Result<Sequence, Unusable> {
        let [prompt, reply] = match self.uses_template {
            _ if reply.trim().is_empty() => return Err(Unusable::Empty),
            true => self.codec.encode_exchange(exchange.conversation(Some(reply), Ending::Closed), self.max_length)?,
            false => [self.prompt(exchange)?, self.ended(self.codec.encode_bare(reply, self.max_length)?)],
        };
        self.fitting(Sequence::replying(&prompt, &reply, self.codec.reply_start))
    }

    pub(crate) fn ended(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        tokens.extend(self.codec.end_token().filter(|end| tokens.last() != Some(end)));
        tokens
    }

    /// Every reply of the assistant's, each after its prompt as that would be served. They are one sequence unless the
    /// template rewrites earlier turns.
    pub(crate) fn every_reply(&self, exchange: &Exchange) -> Result<Vec<Sequence>, Unusable> {
        let response = exchange.response.as_deref();
        if !self.uses_template || response.is_some_and(|response| response.trim().is_empty()) {
            return Ok(vec![self.replying(exchange, response.unwrap_or_default())?]);
        }
        let (whole, mut sequences) = (exchange.conversation(response, Ending::Closed), Vec::<Sequence>::new());
        let is_reply = |message: &Value| {
            message["role"] == "assistant"
                && message["weight"].as_f64() != Some(0.0)
                && (!words(message).trim().is_empty() || message.get("tool_calls").is_some())
        };
        for end in (2..=whole.messages.len()).filter(|&end| is_reply(&whole.messages[end - 1])) {
            let so_far = Conversation { messages: whole.messages[..end].to_vec(), ..whole.clone() };
            let [prompt, reply] = self.codec.encode_exchange(so_far, self.max_length)?;
            let mut sequence = self.fitting(Sequence::replying(&prompt, &reply, self.codec.reply_start))?;
            if let Some(earlier) =
                sequences.pop_if(|earlier| earlier.source_len == 0 && prompt.starts_with(&earlier.tokens))
            {
                sequence.scored.splice(..0, earlier.scored);
            }
            sequences.push(sequence);
        }
        if sequences.is_empty() { Err(Unusable::Empty) } else { Ok(sequences) }
    }
}
