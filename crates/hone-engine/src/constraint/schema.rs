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
        _ => return Err("it must be an object, or true".into()),
    };
    if schema.contains_key("schema") && !schema.contains_key("type") && !schema.contains_key("properties") {
        return Err("the keyword schema is OpenAI's wrapper and constrains nothing; give what is inside it".into());
    }
    review(&mut schema)?;
    // This replaces any options in the schema, which could make it lenient.
    schema.insert("x-guidance".into(), json!({"whitespace_pattern": WHITESPACE}));
    Ok(schema.into())
}

/// `llguidance` holds numbers as f64.
fn has_inexact_number(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.as_f64().is_none_or(|number| number.abs() >= 2f64.powi(53)),
        Value::Array(list) => list.iter().any(has_inexact_number),
        Value::Object(fields) => fields.values().any(has_inexact_number),
        _ => false,
    }
}

/// Moves bounds inwards where `llguidance` would let a number beyond them through: an exclusive whole one that is near
/// the other bound, and one that f64 has rounded.
fn tighten_bounds(schema: &mut Map<String, Value>) -> Result<(), String> {
    for (inclusive, exclusive, inwards) in [("minimum", "exclusiveMinimum", 1.0), ("maximum", "exclusiveMaximum", -1.0)]
    {
        let bound = |keyword| schema.get(keyword).and_then(Value::as_f64);
        // In draft 4 the exclusive keyword is a flag.
        let excluded = if schema.get(exclusive) == Some(&json!(true)) { bound(inclusive) } else { bound(exclusive) };
        let is_integer = schema.get("type").is_some_and(|kind| kind == "integer");
        if let Some(whole) = excluded.filter(|bound| bound.fract() == 0.0 && !is_integer) {
            let inside = whole + inwards * if whole.abs() < 1e5 { 1e-9 } else { 1e-3 };
            let tightest = bound(inclusive).filter(|other| (other - inside) * inwards > 0.0).unwrap_or(inside);
            schema.remove(exclusive);
            schema.insert(inclusive.into(), tightest.into());
        }
        for keyword in [inclusive, exclusive] {
            match schema.get(keyword).and_then(Value::as_f64).filter(|bound| bound.abs() >= 2f64.powi(53)) {
                Some(bound) if bound * inwards > 0.0 => {
                    return Err(format!("the keyword {keyword} has a number beyond 2⁵³"));
                }
                Some(bound) => schema[keyword] = (bound * (1.0 - 1e-15)).clamp(-9e18, 9e18).into(),
                None => {}
            }
        }
    }
    Ok(())
}

/// Drops keywords that constrain nothing here, and refuses those that `llguidance` would follow only in part.
fn review(schema: &mut Map<String, Value>) -> Result<(), String> {
    let has_tuple = schema.get("items").is_some_and(Value::is_array);
    let has_one_item = schema.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most <= 1);
    schema.retain(|keyword, value| match &keyword[..] {
        "uniqueItems" => *value != false && !has_one_item,
        "additionalItems" => has_tuple,
        "deprecated" => false,
        _ => true,
    });
    if let Some(keyword) = ["divisibleBy", "extends", "disallow"].iter().find(|keyword| schema.contains_key(**keyword))
    {
        return Err(format!("the keyword {keyword}, of draft 3, is not supported"));
    }
    if schema
        .get("pattern")
        .and_then(Value::as_str)
        .is_some_and(|pattern| pattern.contains("[:") && pattern.contains(":]]"))
    {
        return Err("the keyword pattern has a POSIX class, which validators read in different ways".into());
    }
    tighten_bounds(schema)?;
    // A grammar cannot keep a key that it does not know from coming twice.
    let required = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len) as f64;
    if schema.get("minProperties").and_then(Value::as_f64).is_some_and(|fewest| fewest > required + 1.0) {
        return Err("the keyword minProperties asks for more than one property beyond the required ones".into());
    }
    if let Some(keyword) =
        ["const", "enum"].iter().find(|keyword| schema.get(**keyword).is_some_and(has_inexact_number))
    {
        return Err(format!("the keyword {keyword} has a number beyond 2⁵³"));
    }
    for (keyword, value) in schema.iter_mut() {
        let inner: Vec<_> = match value {
            Value::Object(named) if NAMING.contains(&&keyword[..]) => named.values_mut().collect(),
            _ if !NESTING.contains(&&keyword[..]) => Vec::new(),
            Value::Array(list) => list.iter_mut().collect(),
            one => vec![one],
        };
        inner.into_iter().filter_map(Value::as_object_mut).try_for_each(review)?;
    }
    Ok(())
}

/// Puts a refusal in terms of the schema's keywords.
pub(super) fn explain(reason: String) -> String {
    let says = |words: &[&str]| words.iter().any(|words| reason.contains(words));
    let keyword = match () {
        () if says(&["oneOf constraints"]) => {
            return "the keyword oneOf has alternatives that may overlap; use anyOf".into();
        }
        () if says(&["patternProperty"]) => "patternProperties",
        () if says(&["regex parse error", "lookarounds"]) => "pattern, or patternProperties,",
        () if says(&["Unknown format"]) => "format",
        () if says(&["range: min="]) => "minimum, or maximum,",
        () if says(&["in a registry", "Pointer", "Anchor"]) => "$ref, or $schema,",
        () => return reason.replace("Unimplemented keys:", "these keywords are not supported:"),
    };
    format!("the keyword {keyword} has a value that is not supported: {reason}")
}
