//! What a JSON Schema needs before `llguidance` compiles it.

use serde_json::{Map, Value, json};

/// Between two tokens of JSON: a space, or one line break with an indent. A model cannot get lost in blanks.
const WHITESPACE: &str = r" |\n[ \t]{0,20}";

/// Keywords whose value is a schema or a list of them, and those whose value names schemas.
const NESTING: [&str; 8] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf", "not"];
const NAMING: [&str; 4] = ["properties", "patternProperties", "definitions", "$defs"];

pub(super) fn prepared(schema: &Value) -> Result<Value, String> {
    let mut schema = match schema {
        Value::Bool(true) => Map::new(),
        Value::Object(schema) => schema.clone(),
        _ => return Err("it must be an object".into()),
    };
    simplify(&mut schema);
    // This replaces any options in the schema, which could make it lenient.
    schema.insert("x-guidance".into(), json!({"whitespace_pattern": WHITESPACE}));
    Ok(schema.into())
}

/// Drops keywords that `llguidance` refuses although they constrain nothing here.
fn simplify(schema: &mut Map<String, Value>) {
    schema.retain(|keyword, value| match &keyword[..] {
        "uniqueItems" => *value != false,
        "deprecated" => false,
        _ => true,
    });
    for (keyword, value) in schema.iter_mut() {
        let inner: Vec<_> = match value {
            Value::Object(named) if NAMING.contains(&&keyword[..]) => named.values_mut().collect(),
            _ if !NESTING.contains(&&keyword[..]) => Vec::new(),
            Value::Array(list) => list.iter_mut().collect(),
            one => vec![one],
        };
        inner.into_iter().filter_map(Value::as_object_mut).for_each(simplify);
    }
}

/// Puts a refusal in terms of the schema's keywords.
pub(super) fn explain(reason: String) -> String {
    let cause = match &reason {
        reason if reason.contains("oneOf constraints") => {
            "the keyword oneOf has alternatives that may overlap; use anyOf"
        }
        reason if reason.contains("patternProperty") => "the keyword patternProperties has patterns that may overlap",
        _ => return reason.replace("Unimplemented keys:", "these keywords are not supported:"),
    };
    cause.to_owned()
}
