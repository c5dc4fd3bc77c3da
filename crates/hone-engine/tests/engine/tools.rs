//! Tool calls and thinking, from a model that would otherwise write noise.

use std::sync::Arc;

use hone_engine::*;
use hone_graph::Sampling;
use hone_models::{CallSyntax, Piece, ReplyLayout, ReplyParser, Thinking, Tool};
use hone_testkit::TinyModel;
use serde_json::{Value, json};

use crate::{exact_scheduler, open, replies, spoken};

const SYNTAXES: [CallSyntax; 7] = [
    CallSyntax::Hermes,
    CallSyntax::Xml,
    CallSyntax::Llama,
    CallSyntax::MistralList,
    CallSyntax::Mistral,
    CallSyntax::Gemma,
    CallSyntax::Python,
];
const THINKING: Thinking = Thinking { opening: "<think>", label: "", closing: "</think>", is_open: true };
const REQUIRED: CallRule = CallRule { is_required: true, is_single: false };

fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters, is_strict: true }
}

/// The replies that finished, of several. Marks are tokens, and likelier than others.
fn finished(layout: ReplyLayout, are_control: bool, answer: Option<Constraint>, rule: CallRule) -> Vec<Vec<Piece>> {
    let (marks, layout) = (layout.marks(), Arc::new(layout));
    let (checkpoint, _folder) = open(&TinyModel::named("smol").with_tokens(&marks, are_control));
    let ids: Vec<_> = marks.iter().map(|mark| checkpoint.codec.tokenizer.token_id(mark).unwrap()).collect();
    let budget = |thinking: Thinking| ThinkingBudget {
        tokens: 9,
        opening: (!thinking.is_open).then_some(ids[0]),
        closing: ids[1],
    };
    let request = Request {
        grammar: Grammars::new(Arc::clone(&checkpoint.codec), 300)
            .compile_reply(&layout, answer.as_ref(), rule)
            .unwrap(),
        thinking_budget: layout.thinking.map(budget),
        logit_bias: ids.iter().chain(&[2]).map(|&id| (id, 12.0)).collect(),
        spelt_out: ids,
        max_tokens: Some(300),
        ..Request::new(vec![1, 40], Sampling { temperature: 3.0, ..Sampling::GREEDY })
    };
    let all = replies(&mut exact_scheduler(&checkpoint), request, 24);
    assert!(all.iter().all(|events| matches!(events.last(), Some(Event::Finished(..)))), "{layout:?} {all:?}");
    let parse = |events: &Vec<Event>| {
        let mut parser = ReplyParser::new(Arc::clone(&layout));
        [parser.push(&spoken(events).1), parser.finish(false)].concat()
    };
    all.iter().filter(|events| matches!(events.last(), Some(Event::Finished(Finish::Stop, _)))).map(parse).collect()
}

#[test]
fn a_required_call_is_valid_in_every_syntax() {
    let properties = json!({"note": {"type": "boolean"}, "city": {"type": "string", "enum": ["Oslo", "7"]}, "days": {"$ref": "#/$defs/few"}});
    let schema = json!({"properties": properties, "required": ["city"], "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 3}}});
    let tools = vec![tool("find", schema), tool("now", json!({"properties": {"note": {"type": "boolean"}}}))];
    for (syntax, are_control) in SYNTAXES.into_iter().flat_map(|syntax| [(syntax, false), (syntax, true)]) {
        let layout = ReplyLayout { thinking: are_control.then_some(THINKING), calls: Some((syntax, tools.clone())) };
        let all = finished(layout, are_control, None, CallRule { is_single: are_control, ..REQUIRED });
        assert!(all.len() >= 8, "{syntax:?}: {}", all.len());
        for pieces in all {
            let calls: Vec<_> = pieces.iter().skip_while(|piece| matches!(piece, Piece::Thinking(_))).collect();
            assert!(calls.len() == 1 || (calls.len() > 1 && !are_control), "{syntax:?}: {pieces:?}");
            for piece in calls {
                let Piece::Call(call) = piece else { panic!("{syntax:?}: {pieces:?}") };
                let is_valid = |(key, value): (&String, &Value)| match &key[..] {
                    "note" => value.is_boolean(),
                    "city" => value == "Oslo" || value == "7",
                    _ => key == "days" && value.as_u64().is_some_and(|days| (1..=3).contains(&days)),
                };
                assert!(
                    call.arguments.iter().all(is_valid) && call.arguments.contains_key("city") == (call.name == "find"),
                    "{call:?}"
                );
            }
        }
    }
}

#[test]
fn a_strict_tool_leaves_the_choice_to_the_model_but_binds_any_call() {
    let tools = vec![tool("say", json!({"properties": {"text": {"type": "string"}}, "required": ["text"]}))];
    for (syntax, are_control) in [(CallSyntax::Gemma, true), (CallSyntax::Gemma, false)] {
        let all = finished(
            ReplyLayout { thinking: None, calls: Some((syntax, tools.clone())) },
            are_control,
            None,
            CallRule::default(),
        )
        .concat();
        let is_valid = |piece: &Piece| match piece {
            Piece::Call(call) => call.arguments["text"].is_string(),
            Piece::Answer(text) | Piece::Thinking(text) => !text.contains(syntax.opening()),
        };
        assert!(all.iter().all(is_valid), "{all:?}");
        assert!(
            all.iter().any(|piece| matches!(piece, Piece::Call(_)))
                && all.iter().any(|piece| matches!(piece, Piece::Answer(_)))
        );
    }
}

#[test]
fn a_constraint_starts_after_the_thinking_which_keeps_to_its_budget() {
    let answers = [
        Constraint::Choice(vec!["true".into()]),
        Constraint::JsonSchema(json!({"const": true})),
        Constraint::Regex("tru[e]".into()),
    ];
    for (index, answer) in answers.into_iter().cycle().take(12).enumerate() {
        let thinking = Thinking { is_open: index % 2 == 0, ..THINKING };
        let all = finished(
            ReplyLayout { thinking: Some(thinking), calls: None },
            index % 4 < 2,
            Some(answer),
            CallRule::default(),
        );
        assert!(
            all.len() == 24 && all.iter().all(|pieces| pieces.last() == Some(&Piece::Answer("true".into()))),
            "{index}: {all:?}"
        );
        assert!(all.iter().any(|pieces| matches!(pieces[0], Piece::Thinking(_))), "{index}: {all:?}");
    }
}

#[test]
fn only_a_strict_tool_is_refused_for_a_keyword() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let compile = |is_strict| {
        let tool =
            Tool { is_strict, ..tool("find", json!({"properties": {"a": {"type": "array", "uniqueItems": true}}})) };
        let layout = ReplyLayout { thinking: None, calls: Some((CallSyntax::Hermes, vec![tool])) };
        Grammars::new(Arc::clone(&checkpoint.codec), 300).compile_reply(&layout, None, REQUIRED)
    };
    assert!(compile(true).unwrap_err().to_string().contains("uniqueItems") && compile(false).unwrap().is_some());
}
