//! The fields that constrain a reply: OpenAI's `response_format`, and vLLM's newer and older ones.

use hone_engine::Constraint;
use serde_json::{Map, Value, json};

use crate::error::ApiError;
use crate::fields::Fields;

/// Fields that hold one kind of constraint, with its key in `structured_outputs`.
const SINGLE: [(&str, &str); 5] = [
    ("guided_json", "json"),
    ("json_schema", "json"),
    ("guided_regex", "regex"),
    ("guided_choice", "choice"),
    ("guided_grammar", "grammar"),
];

impl Fields {
    /// With the field that it came from.
    pub(crate) fn constraint(&mut self) -> Result<Option<(&'static str, Constraint)>, ApiError> {
        let mut found = Vec::new();
        if let Some(format) = self.take::<Value>("response_format", "an object")? {
            found.push(("response_format", response_format(format)));
        }
        let structured: Map<_, _> = self.take("structured_outputs", "an object")?.unwrap_or_default();
        let set = structured.into_iter().filter(|(_, value)| !value.is_null() && *value != false);
        found.extend(set.map(|(kind, value)| ("structured_outputs", of_kind(&kind, value).map(Some))));
        for (field, kind) in SINGLE {
            found.extend(self.take::<Value>(field, "")?.map(|value| (field, of_kind(kind, value).map(Some))));
        }
        let mut constraints = Vec::new();
        for (field, constraint) in found {
            constraints.extend(
                constraint
                    .map_err(|problem| ApiError::invalid(field, format!("{field}: {problem}")))?
                    .map(|one| (field, one)),
            );
        }
        match &constraints[..] {
            [(first, _), (second, _), ..] => Err(ApiError::invalid(
                second,
                format!("a reply takes one constraint, but {first} and {second} give two"),
            )),
            _ => Ok(constraints.pop()),
        }
    }
}

fn response_format(format: Value) -> Result<Option<Constraint>, String> {
    let schema = format.pointer("/json_schema/schema").or(format.get("schema")).filter(|schema| !schema.is_null());
    match (format["type"].as_str(), schema) {
        (Some("text"), _) => Ok(None),
        (Some("json_object" | "json_schema"), Some(schema)) => of_kind("json", schema.clone()).map(Some),
        (Some("json_object"), None) => of_kind("json_object", json!(true)).map(Some),
        (Some("json_schema"), None) => Err("json_schema.schema is required".into()),
        _ => Err("its type must be text, json_object or json_schema".into()),
    }
}

fn of_kind(kind: &str, value: Value) -> Result<Constraint, String> {
    match (kind, value) {
        ("json", Value::String(text)) => serde_json::from_str(&text)
            .map(Constraint::JsonSchema)
            .map_err(|error| format!("the schema is not JSON: {error}")),
        ("json", schema) => Ok(Constraint::JsonSchema(schema)),
        ("json_object", _) => Ok(Constraint::JsonSchema(json!({"type": "object"}))),
        ("regex", Value::String(pattern)) => Ok(Constraint::Regex(pattern)),
        ("grammar", Value::String(source)) => Ok(Constraint::Lark(source)),
        ("regex" | "grammar", _) => Err(format!("the {kind} must be a string")),
        ("choice", list) => serde_json::from_value(list)
            .map(Constraint::Choice)
            .map_err(|_| "the choice must be a list of strings".into()),
        (other, _) => Err(format!("{other:.64} is not supported; use json, json_object, regex, choice or grammar")),
    }
}
