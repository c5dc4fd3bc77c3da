//! Each family's way to write a tool call.

use hone_io::literal::{GEMMA_QUOTE, Reader};
use serde_json::{Map, Value, json};

use super::json::dumps;

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    /// A JSON Schema for its arguments.
    pub parameters: Value,
    /// Whether arguments must be held to all of the schema.
    pub is_strict: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSyntax {
    /// `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`: Qwen2.5, Qwen3, SmolLM3.
    Hermes,
    /// `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`: Qwen3.5, Qwen3-Coder.
    Xml,
    /// `{"name": "f", "parameters": {"x": 1}}` as the whole reply.
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`: Mistral until 2025.
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{"x": 1}`.
    Mistral,
    /// `<|tool_call>call:f{x:1}<tool_call|>`.
    Gemma,
    /// `<|tool_call_start|>[f(x=1)]<|tool_call_end|>`: LFM2.
    Python,
}

/// Whether any text will do for a parameter, or any of a list. Formats without quotes write these as they are.
pub fn is_plain_text(schema: &Value) -> bool {
    let is_harmless =
        |key: &String| ["type", "enum", "description", "title", "default", "examples"].contains(&&key[..]);
    schema["type"] == "string" && schema.as_object().is_some_and(|keywords| keywords.keys().all(is_harmless))
}

impl CallSyntax {
    pub const GEMMA_QUOTE: &str = GEMMA_QUOTE;

    /// What a template that takes tools tells the model to write.
    pub(super) fn of_template(source: &str) -> Option<Self> {
        let signs: [(&[&str], _); 9] = [
            (&["<|tool_call>"], Self::Gemma),
            (&["<|tool_call_start|>"], Self::Python),
            (&["List of tools: "], Self::Python),
            (&["[TOOL_CALLS]", "[ARGS]"], Self::Mistral),
            (&["[TOOL_CALLS]"], Self::MistralList),
            (&["<tool_call>", "<function=", "<parameter="], Self::Xml),
            (&["<tool_call>", "\\\"arguments\\\""], Self::Hermes),
            (&["<tool_call>", "\"arguments\""], Self::Hermes),
            (&["ipython", "\"parameters\""], Self::Llama),
        ];
        signs.into_iter().find(|(all, _)| all.iter().all(|sign| source.contains(sign))).map(|(_, syntax)| syntax)
    }

    pub fn name(self) -> &'static str {
        ["hermes", "qwen3_xml", "llama3_json", "mistral_list", "mistral", "gemma4", "lfm2"][self as usize]
    }

    /// What comes before a call. Llama mostly leaves its own out.
    pub fn opening(self) -> &'static str {
        match self {
            Self::Hermes | Self::Xml => "<tool_call>",
            Self::Llama => "<|python_tag|>",
            Self::MistralList | Self::Mistral => "[TOOL_CALLS]",
            Self::Gemma => "<|tool_call>",
            Self::Python => "<|tool_call_start|>",
        }
    }

    /// Without one, a call runs up to the next or to the end.
    pub fn closing(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Xml => Some("</tool_call>"),
            Self::Gemma => Some("<tool_call|>"),
            Self::Python => Some("<|tool_call_end|>"),
            Self::Llama | Self::MistralList | Self::Mistral => None,
        }
    }

    /// What the model writes when it waits for results, in place of ending its turn.
    pub fn handing_over(self) -> Option<&'static str> {
        (self == Self::Gemma).then_some("<|tool_response>")
    }

    /// Every mark in a call that may be a control token.
    pub(super) fn marks(self) -> Vec<&'static str> {
        let inner = match self {
            Self::Mistral => &["[ARGS]", "[CALL_ID]"][..],
            Self::Gemma => &[GEMMA_QUOTE],
            _ => &[],
        };
        inner.iter().copied().chain([self.opening()]).chain(self.closing()).collect()
    }

    /// Reads what is between the marks, if that is one or more calls of these tools.
    pub(super) fn read(self, body: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
        let mut reader = Reader(body);
        let calls = match self {
            Self::Hermes | Self::Llama | Self::MistralList => return known(json_calls(body)?, tools),
            Self::Xml => return known(vec![xml_call(body, tools)?], tools),
            Self::Mistral => {
                let name = reader.word()?.to_owned();
                reader.skip("[CALL_ID]").and_then(|()| reader.word());
                reader.skip("[ARGS]")?;
                return known(vec![ToolCall { name, arguments: serde_json::from_str(reader.0).ok()? }], tools);
            }
            Self::Gemma => {
                reader.skip("call:")?;
                vec![named_call(&mut reader, ["{", ":", "}"])?]
            }
            Self::Python if body.trim_start().trim_start_matches('[').starts_with('{') => {
                return known(json_calls(body)?, tools);
            }
            Self::Python => {
                reader.skip("[")?;
                reader.list("]", |reader| named_call(reader, ["(", "=", ")"]))?
            }
        };
        known(calls, tools).filter(|_| reader.is_at_end())
    }

    /// For templates that leave earlier calls to the message's text. Only Hermes' and LFM2's do.
    pub(super) fn write(self, calls: &[ToolCall]) -> String {
        let (opening, closing) = (self.opening(), self.closing().unwrap_or_default());
        if self == Self::Python {
            let call = |ToolCall { name, arguments }: &ToolCall| {
                let arguments: Vec<_> =
                    arguments.iter().map(|(key, value)| format!("{key}={}", dumps(value))).collect();
                format!("{name}({})", arguments.join(", "))
            };
            return format!("{opening}[{}]{closing}", calls.iter().map(call).collect::<Vec<_>>().join(", "));
        }
        let call = |ToolCall { name, arguments }: &ToolCall| {
            format!("{opening}\n{}\n{closing}", dumps(&json!({"name": name, "arguments": arguments})))
        };
        calls.iter().map(call).collect::<Vec<_>>().join("\n")
    }
}

fn known(calls: Vec<ToolCall>, tools: &[Tool]) -> Option<Vec<ToolCall>> {
    let is_known = |call: &ToolCall| tools.iter().any(|tool| tool.name == call.name);
    (!calls.is_empty() && calls.iter().all(is_known)).then_some(calls)
}

fn named_call(reader: &mut Reader<'_>, [open, between, close]: [&str; 3]) -> Option<ToolCall> {
    let name = reader.word()?.to_owned();
    reader.skip(open)?;
    Some(ToolCall { name, arguments: reader.fields(between, close, 0)? })
}

/// Objects or lists of them, with or without semicolons between.
fn json_calls(mut text: &str) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while !text.trim().is_empty() {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        let value = values.next()?.ok()?;
        text = text[values.byte_offset()..].trim_start().trim_start_matches(';');
        for call in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            let arguments = match call.get("arguments").or(call.get("parameters")) {
                Some(Value::String(json)) => serde_json::from_str(json).ok()?,
                Some(arguments) => arguments.as_object()?.clone(),
                None => Map::new(),
            };
            calls.push(ToolCall { name: call["name"].as_str()?.to_owned(), arguments });
        }
    }
    Some(calls)
}

/// Values have no quotes, so only the schema can tell the text `1` from the number.
fn xml_call(body: &str, tools: &[Tool]) -> Option<ToolCall> {
    let (name, mut rest) = body.trim().strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let (tool, mut arguments) = (tools.iter().find(|tool| tool.name == name)?, Map::new());
    while !rest.trim().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let text;
        (text, rest) = after.split_once("\n</parameter>").or_else(|| after.split_once("</parameter>"))?;
        let (text, schema) = (text.strip_prefix('\n').unwrap_or(text), &tool.parameters["properties"][key]);
        let mut reader = Reader(text);
        let typed = reader.value(0).filter(|value| {
            reader.is_at_end() && !is_plain_text(schema) && (value.is_string() || schema["type"] != "string")
        });
        arguments.insert(key.to_owned(), typed.unwrap_or_else(|| text.into()));
    }
    Some(ToolCall { name: name.to_owned(), arguments })
}
