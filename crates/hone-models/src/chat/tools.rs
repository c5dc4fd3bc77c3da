//! Makes up for what a template leaves out about tools, so that nothing in a conversation is dropped.

use serde_json::{Value, json};

use super::json::dumps;
use super::{CallSyntax, Conversation, ToolCall};

/// What a template was seen to do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Abilities {
    /// `None` if it does not offer tools to the model in a way that hone can read back.
    pub syntax: Option<CallSyntax>,
    pub shows_calls: bool,
    pub shows_system: bool,
}

impl Abilities {
    pub(super) fn complete(self, conversation: &mut Conversation) {
        if !self.shows_calls {
            let syntax = self.syntax.filter(|&syntax| syntax == CallSyntax::Python).unwrap_or(CallSyntax::Hermes);
            conversation.messages.iter_mut().for_each(|message| write_calls(message, syntax));
        }
        if self.syntax.is_none() {
            results_as_user_turns(&mut conversation.messages);
            offer(&std::mem::take(&mut conversation.tools), &mut conversation.messages, self.shows_system);
        }
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn write_calls(message: &mut Value, syntax: CallSyntax) {
    let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")) else {
        return;
    };
    let call = |call: &Value| ToolCall {
        name: call["function"]["name"].as_str().unwrap_or_default().to_owned(),
        arguments: call["function"]["arguments"].as_object().cloned().unwrap_or_default(),
    };
    let written = syntax.write(&calls.iter().map(call).collect::<Vec<_>>());
    message["content"] = format!("{}\n{written}", content(message)).trim_start().into();
}

/// Results and any words of the user after them make one turn, since many templates insist that roles alternate.
fn results_as_user_turns(messages: &mut Vec<Value>) {
    let mut follows_result = false;
    for message in std::mem::take(messages) {
        let is_result = message["role"] == "tool";
        let text = match is_result {
            true => format!("<tool_response>\n{}\n</tool_response>", content(&message)),
            false => content(&message).to_owned(),
        };
        match messages.last_mut().and_then(|last| last.get_mut("content")) {
            Some(Value::String(last)) if follows_result && (is_result || message["role"] == "user") => {
                last.extend(["\n", &text]);
            }
            _ => messages.push(if is_result { json!({"role": "user", "content": text}) } else { message }),
        }
        follows_result = is_result;
    }
}

fn offer(tools: &[Value], messages: &mut Vec<Value>, shows_system: bool) {
    if tools.is_empty() {
        return;
    }
    let offer = format!(
        "You can call these tools:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n<tool_call>\n\
         {{\"name\": \"its name\", \"arguments\": {{…}}}}\n</tool_call>\nIf no tool is needed, just answer.",
        tools.iter().map(|tool| dumps(&tool["function"])).collect::<Vec<_>>().join("\n")
    );
    match messages.first_mut() {
        Some(first) if first["role"] == "system" => first["content"] = format!("{}\n\n{offer}", content(first)).into(),
        Some(first) if !shows_system => first["content"] = format!("{offer}\n\n{}", content(first)).into(),
        _ => messages.insert(0, json!({"role": "system", "content": offer})),
    }
}
