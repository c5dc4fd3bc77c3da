//! Constrained replies from a model that would otherwise write noise.

use std::sync::Arc;

use hone_engine::*;
use hone_graph::Sampling;
use hone_testkit::TinyModel;
use serde_json::{Value, json};

use crate::{exact_scheduler, open, replies, spoken};

/// The replies that finished, of several.
fn texts(model: &TinyModel, constraint: Constraint, beams: Option<Beams>) -> Vec<String> {
    let (checkpoint, _folder) = open(model);
    let grammar = Some(Grammars::new(Arc::clone(&checkpoint.codec), 300).compile(&constraint).unwrap());
    let request = Request::new(vec![1, 40], Sampling { temperature: 2.0, ..Sampling::GREEDY });
    let request = Request { grammar, beams, is_new_text: true, max_tokens: Some(200), ..request };
    let all = replies(&mut exact_scheduler(&checkpoint), request, beams.map_or(24, |beams| beams.width));
    assert!(all.iter().all(|events| matches!(events.last(), Some(Event::Finished(..)))), "{all:?}");
    let finished = all.iter().filter(|events| matches!(events.last(), Some(Event::Finished(Finish::Stop, _))));
    finished.map(|events| spoken(events).1).collect()
}

#[test]
fn every_kind_of_constraint_holds_with_every_kind_of_tokenizer() {
    let mut never_stops = TinyModel::named("smol");
    (never_stops.config["eos_token_id"], never_stops.tokenizer_config["eos_token"]) = (Value::Null, Value::Null);
    for model in [TinyModel::named("llama3"), TinyModel::named("llama2"), TinyModel::named("t5"), never_stops] {
        let choices = [" yes", "a \"b\" \\ 語🙂\n", "(.*)"].map(String::from);
        let mut found = texts(&model, Constraint::Choice(choices.to_vec()), None);
        assert!(found.len() == 24 && found.iter().all(|text| choices.contains(text)), "{found:?}");
        found = texts(&model, Constraint::Choice(choices.to_vec()), Some(Beams { width: 3, length_penalty: 1.0 }));
        assert!(found.iter().all(|text| choices.contains(text)), "{found:?}");

        found = texts(&model, Constraint::Regex(r"[0-9]{3}/[a-c]é".into()), None);
        assert!(
            found.len() == 24
                && found.iter().all(|text| text[..3].parse::<u32>().is_ok() && &text[3..4] == "/" && &text[5..] == "é")
        );

        found = texts(&model, Constraint::Lark("start: \"(\" start \")\" | \"x\"".into()), None);
        let is_nested =
            |text: &String| *text == format!("{}x{}", "(".repeat(text.len() / 2), ")".repeat(text.len() / 2));
        assert!(found.len() > 12 && found.iter().all(is_nested), "{found:?}");
    }
}

#[test]
fn json_follows_its_schema_and_its_blanks_are_bounded_whatever_the_schema_asks() {
    let schema = json!({
        "type": "object", "required": ["n", "tags"], "additionalProperties": false,
        "properties": {
            "n": {"type": "integer", "minimum": 7, "maximum": 12},
            "tags": {"type": "array", "items": {"enum": ["a", null]}, "minItems": 1, "maxItems": 2, "uniqueItems": false},
        },
        "x-guidance": {"whitespace_pattern": " {50}"},
    });
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let grammar =
        Grammars::new(Arc::clone(&checkpoint.codec), 300).compile(&Constraint::JsonSchema(schema.clone())).unwrap();
    let blanks = [" ", "\n", "\t", "  "].map(|blank| (checkpoint.codec.tokenizer.encode(blank).unwrap()[0], 100.0));
    let fond_of_blanks =
        Request { grammar: Some(grammar), logit_bias: blanks.to_vec(), ..Request::new(vec![1], Sampling::GREEDY) };
    let mut found = texts(&TinyModel::named("smol"), Constraint::JsonSchema(schema), None);
    found.push(spoken(&replies(&mut exact_scheduler(&checkpoint), fond_of_blanks, 1)[0]).1);
    assert_eq!(found.len(), 25);
    for text in found {
        let (value, longest_blank) = (
            serde_json::from_str::<Value>(&text).unwrap(),
            text.split(|c: char| !c.is_whitespace()).map(str::len).max(),
        );
        assert!(
            (7..=12).contains(&value["n"].as_i64().unwrap())
                && (1..=2).contains(&value["tags"].as_array().unwrap().len())
        );
        assert!(longest_blank <= Some(21), "{text:?}");
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let (grammars, schema) = (Grammars::new(Arc::clone(&checkpoint.codec), 300), Constraint::JsonSchema);
    for (constraint, cause) in [
        (schema(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})), "uniqueItems"),
        (schema(json!({"properties": {"a": {"not": {"type": "null"}}}})), "not"),
        (schema(json!({"if": {"type": "null"}, "then": false})), "if"),
        (schema(json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})), "oneOf"),
        (schema(json!({"type": "string", "format": "postcode"})), "format"),
        (schema(json!({"type": "string", "pattern": "(?=a)b"})), "pattern"),
        (schema(json!({"$ref": "other.json"})), "$ref"),
        (schema(json!({"type": "integer", "minimum": 3, "maximum": 2})), "minimum"),
        (schema(json!({"type": "object", "minProperties": 2})), "minProperties"),
        (schema(json!({"enum": [[1e100]]})), "enum"),
        (schema(json!({"type": "integer", "minimum": 9007199254740993u64})), "minimum"),
        (schema(json!({"type": "integer", "divisibleBy": 7})), "divisibleBy"),
        (schema(json!({"type": "string", "pattern": "^[[:alpha:]]$"})), "pattern"),
        (schema(json!({"name": "x", "schema": {"type": "boolean"}})), "wrapper"),
        (schema(json!([1])), "must be an object"),
        (Constraint::Regex("a(".into()), "regex"),
        (Constraint::Choice(Vec::new()), "empty"),
        (Constraint::Lark("start: missing".into()), "missing"),
    ] {
        let error = grammars.compile(&constraint).unwrap_err().to_string();
        assert!(error.contains(cause), "{error:?} does not name {cause}");
    }
}

#[test]
fn an_exclusive_bound_is_never_reached() {
    for (low, high) in [(0.0, 0.5), (0.0, 0.001), (1.0, 1.5), (-0.5, 0.0), (-3.0, -2.0), (0.25, 0.5), (0.0, 1e19)] {
        let current = json!({"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high});
        let older = json!({"type": "number", "minimum": low, "maximum": high, "exclusiveMinimum": true, "exclusiveMaximum": true});
        for schema in [current, older] {
            let found = texts(&TinyModel::named("smol"), Constraint::JsonSchema(schema), None);
            let is_inside = |text: &String| text.parse::<f64>().is_ok_and(|number| low < number && number < high);
            assert!(found.len() > 4 && found.iter().all(is_inside), "{low} {high} {found:?}");
        }
    }
}
