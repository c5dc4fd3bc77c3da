//! The input and dialogue rails over a whole conversation, since a client can put any words in its earlier turns.

use std::time::Instant;

use serde_json::{Value, json};

use super::{Stop, Turn};
use crate::checks::{Finding, REFUSAL};
use crate::dialogue::{Dialogue, Response, is_refusal};
use crate::{Action, Decision, Stage};

pub(crate) const TOPICS: &str = "topics";
const REMOVED: &str = "[This message was removed.]";

/// What the rails add to a request that the model is to answer.
#[derive(Clone, Debug, Default)]
pub struct Script {
    /// For its system message.
    pub instructions: Vec<String>,
    /// What a flow says before the model's reply, and after it.
    pub before: String,
    pub after: String,
}

fn role(message: &Value) -> &str {
    message["role"].as_str().unwrap_or_default()
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// What ties calls to their results, since servers refuse either without the other.
fn links_of(message: &Value) -> Value {
    let call = |own: &Value| json!({"id": own["id"], "type": "function", "function": {"name": own["function"]["name"], "arguments": {}}});
    let mut links = json!({});
    message.get("tool_call_id").into_iter().for_each(|id| links["tool_call_id"] = id.clone());
    message["tool_calls"].as_array().into_iter().for_each(|all| links["tool_calls"] = all.iter().map(call).collect());
    links
}

impl<'a> Turn<'a> {
    /// `messages` are in OpenAI's shape, each with a text as its content. Any are masked in place. An earlier turn
    /// that would be blocked is removed instead, so that one refusal does not end a conversation.
    pub fn admit(&mut self, messages: &mut [Value]) -> Result<Script, Stop> {
        let last_user =
            messages.iter().rposition(|own| role(own) == "user").unwrap_or(messages.len().saturating_sub(1));
        let (mut intents, mut response) = (Vec::new(), Response::default());
        for (at, message) in messages.iter_mut().enumerate() {
            let own_role = message.as_object_mut().and_then(|own| own.shift_remove("role")).unwrap_or_default();
            let mut outcome = self.screen_input(own_role.as_str().unwrap_or_default(), message);
            message["role"] = own_role.clone();
            let dialogue = self.rails.dialogue.as_ref().filter(|_| own_role == "user" || at == last_user);
            if let Some(dialogue) = dialogue.filter(|_| outcome.is_ok()) {
                let (decision, own) = self.read_topic(dialogue, content(message), &mut intents);
                outcome = self.enforce(decision, REFUSAL, content(message)).map_err(|stop| match stop.action {
                    Action::Block => Stop { message: self.wording(&own, content(message)).join("\n"), ..stop },
                    _ => stop,
                });
                response = own;
            }
            match outcome {
                Err(stop) if at >= last_user || own_role == "system" || stop.action == Action::Fail => {
                    return Err(stop);
                }
                Err(_) => {
                    // An id or a tool's name may be the very thing that was blocked.
                    let mut links = links_of(message);
                    self.screen_quotes(Stage::Input, &mut links)?;
                    (links["role"], links["content"]) = (own_role, REMOVED.into());
                    *message = links;
                }
                Ok(()) => {}
            }
        }
        let latest = messages.get(last_user).map_or("", content).to_owned();
        let script = self.script(&response, &latest);
        self.user_input = Some(latest);
        script
    }

    /// Adds its intent to `intents`, those of the messages before it.
    pub(super) fn read_topic(
        &self,
        dialogue: &'a Dialogue,
        text: &str,
        intents: &mut Vec<Option<String>>,
    ) -> (Decision, Response<'a>) {
        let began = Instant::now();
        let reading = match self
            .recall(Some(&self.rails.memory.readings), [TOPICS, text], || dialogue.read_message(text, self))
        {
            Ok(reading) => reading,
            Err(error) => return (self.decide((Stage::Dialog, TOPICS), began, Err(&error), text), Response::default()),
        };
        intents.push(reading.intent.clone());
        let response = dialogue.respond(&Vec::from_iter(intents.iter().map(Option::as_deref)));
        let action = match &response.bots[..] {
            _ if response.refuses => Action::Block,
            bots if !bots.is_empty() && bots.iter().all(|own| self.rails.bots.contains_key(*own)) => Action::Reply,
            _ => Action::Allow,
        };
        // One that is nearest to a refused example is refused at any threshold.
        let score = (!dialogue.respond(&[Some(&reading.nearest)]).refuses).then_some(reading.similarity);
        let found =
            Finding { objection: reading.intent.map(|own| format!("its intent is `{own}`")), score, spans: Vec::new() };
        (self.decide((Stage::Dialog, TOPICS), began, Ok((action, &found)), text), response)
    }

    /// A refusal is never left to the model, so one without words of its own has the usual ones.
    fn wording(&self, response: &Response<'_>, occasion: &str) -> Vec<&'a str> {
        let usual = || self.rails.bot_says(REFUSAL, occasion);
        let says = |bot: &&str| self.rails.bot_says(bot, occasion).or_else(|| usual().filter(|_| is_refusal(bot)));
        let all = Vec::from_iter(response.bots.iter().filter_map(says));
        if all.is_empty() { Vec::from_iter(usual()) } else { all }
    }

    fn script(&self, response: &Response<'_>, occasion: &str) -> Result<Script, Stop> {
        let (mut script, mut unworded) =
            (Script { instructions: self.rails.instructions.clone(), ..Script::default() }, Vec::new());
        for &bot in &response.bots {
            match self.rails.bot_says(bot, occasion) {
                Some(text) if unworded.is_empty() => script.before.extend([text, "\n"]),
                Some(text) => script.after.extend(["\n", text]),
                None => unworded.push(bot),
            }
        }
        if unworded.is_empty() && !script.before.is_empty() {
            return Err(Stop {
                stage: Stage::Dialog,
                rail: TOPICS.into(),
                action: Action::Reply,
                message: script.before.trim_end().into(),
            });
        }
        script
            .instructions
            .extend((!unworded.is_empty()).then(|| format!("In your next reply: {}.", unworded.join(", then "))));
        let schema =
            self.rails.schema().map(|schema| format!("Reply with JSON alone, which follows this schema: {schema}"));
        script.instructions.extend(schema);
        Ok(script)
    }
}
