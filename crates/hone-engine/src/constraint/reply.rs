//! The grammar of a whole chat reply: free thinking, then an answer or tool calls in the family's own syntax.

use hone_models::{CallSyntax, ReplyLayout, Thinking, Tokenizer, Tool, is_plain_text};
use llguidance::api::TopLevelGrammar;
use serde_json::{Map, Value, json};

use super::{Constraint, literal, schema};

const ANY_TEXT: &str = "/(?s:.*)/";
/// What can be followed when arguments are written one by one.
const SIMPLE_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
    "title",
    "description",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallRule {
    /// Whether a reply must call a tool.
    pub is_required: bool,
    /// Whether it may make only one call.
    pub is_single: bool,
}

impl CallRule {
    pub(super) fn binds(self, tools: &[Tool]) -> bool {
        self.is_required || self.is_single || tools.iter().any(|tool| tool.is_strict)
    }
}

struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

/// If it `loosens`, a tool that is not strict keeps only the names and types of its parameters.
pub(super) fn grammar(
    tokenizer: &Tokenizer,
    layout: &ReplyLayout,
    answer: Option<&Constraint>,
    rule: CallRule,
    loosens: bool,
) -> Result<TopLevelGrammar, String> {
    let mut writer = Writer { tokenizer, rules: Vec::new() };
    let thought = layout.thinking.map_or(String::new(), |thinking| writer.thought(thinking));
    let mut ways = Vec::from_iter(answer.filter(|_| !rule.is_required).map(|_| "@answer".to_owned()));
    if let Some((syntax, tools)) = &layout.calls {
        let call = |tool: &Tool| {
            let schema = if loosens && !tool.is_strict { loosened(&tool.parameters) } else { tool.parameters.clone() };
            writer.call(*syntax, &tool.name, &schema).map_err(|problem| format!("in {}, {problem}", tool.name))
        };
        let calls = tools.iter().map(call).collect::<Result<Vec<_>, _>>()?;
        let call = writer.rule("", &calls.join(" | "));
        ways.extend(writer.calls(*syntax, &call, rule.is_single, answer.is_none() && !rule.is_required));
    }
    let source = format!("start: {thought} ({})\n{}", ways.join(" | "), writer.rules.join("\n"));
    let mut whole = TopLevelGrammar::from_lark(source);
    if let Some(answer) = answer {
        let mut inner = answer.grammar()?.grammars;
        inner[0].name = Some("answer".into());
        whole.grammars.extend(inner);
    }
    Ok(whole)
}

fn loosened(schema: &Value) -> Value {
    let kind = |property: &Value| property.get("type").map_or(json!({}), |kind| json!({"type": kind}));
    let properties = schema["properties"].as_object().into_iter().flatten();
    let properties: Map<_, _> = properties.map(|(key, property)| (key.clone(), kind(property))).collect();
    let is_listed = |key: &&Value| key.as_str().is_some_and(|key| properties.contains_key(key));
    let required: Vec<_> = schema["required"].as_array().into_iter().flatten().filter(is_listed).collect();
    json!({"type": "object", "properties": properties, "required": required})
}

fn json_rule(schema: &Value) -> Result<String, String> {
    Ok(format!("%json {}", schema::prepared(schema)?))
}

impl Writer<'_> {
    /// Adds a rule, and gives its name.
    fn rule(&mut self, options: &str, body: &str) -> String {
        let name = format!("rule_{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}"));
        name
    }

    fn control(&self, mark: &str) -> Option<String> {
        self.tokenizer.token_id(mark).filter(|_| self.tokenizer.is_control(mark)).map(|id| format!("<[{id}]>"))
    }

    fn mark(&self, mark: &str) -> String {
        self.control(mark).unwrap_or_else(|| literal(mark))
    }

    /// `opening`, then any text up to the first `closing`, and that.
    fn text_between(&mut self, opening: &str, closing: &str) -> String {
        let opened = if opening.is_empty() { String::new() } else { self.mark(opening) };
        match (self.control(opening), self.control(closing)) {
            (_, Some(closing)) => format!("{opened} {ANY_TEXT} {closing}"),
            (Some(_), None) => format!("{opened} {}", self.text_between("", closing)),
            // As one lexeme it wins against an answer that could start in the same way.
            (None, None) => self.rule("[lazy]", &format!("{opened} {ANY_TEXT} {}", literal(closing))),
        }
    }

    fn thought(&mut self, Thinking { opening, label, closing, is_open }: Thinking) -> String {
        let gap = r"/\n{1,2}/?";
        match (is_open, label) {
            (true, _) => format!("{} {gap}", self.text_between("", closing)),
            (false, "") => format!("({} {gap})?", self.text_between(opening, closing)),
            _ => format!("({} {} {} {gap})?", self.mark(opening), literal(label), self.text_between("", closing)),
        }
    }

    /// The ways for a reply to go, given the rule for one `call`. If `is_free`, it may be text or start with some.
    fn calls(&mut self, syntax: CallSyntax, call: &str, is_single: bool, is_free: bool) -> Vec<String> {
        let (opening, closing) = (self.mark(syntax.opening()), syntax.closing().map(|mark| self.mark(mark)));
        let more = |next: &str| if is_single { String::new() } else { format!("({next})*") };
        let closing = closing.unwrap_or_default();
        let rest = match syntax {
            CallSyntax::Llama => {
                return [Some(call.to_owned()), is_free.then(|| r"/[^{\s](?s:.*)/".into())]
                    .into_iter()
                    .flatten()
                    .collect();
            }
            CallSyntax::MistralList | CallSyntax::Python => {
                format!(r#""[" {call} {} "]" {closing}"#, more(&format!(r#"", " {call}"#)))
            }
            CallSyntax::Hermes | CallSyntax::Xml => {
                let body = format!(r#""\n" {call} "\n" {closing}"#);
                format!("{body} {}", more(&format!(r#""\n" {opening} {body}"#)))
            }
            CallSyntax::Mistral | CallSyntax::Gemma => {
                format!("{call} {closing} {}", more(&format!("{opening} {call} {closing}")))
            }
        };
        // Gemma would not end its turn here, so it is let ask for the results.
        let end = syntax.handing_over().and_then(|mark| self.control(mark)).map_or(String::new(), |end| end + "?");
        match is_free {
            true => vec![format!("{} {rest} {end}", self.text_between("", syntax.opening())), ANY_TEXT.into()],
            false => vec![format!("{opening} {rest} {end}")],
        }
    }

    fn call(&mut self, syntax: CallSyntax, name: &str, schema: &Value) -> Result<String, String> {
        let mut schema = schema.clone();
        schema["type"] = "object".into();
        // A model has no use for arguments that the tool does not list, and a small one would go on inventing them.
        if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
            schema["additionalProperties"] = false.into();
        }
        let in_json = |key: &str| {
            let head = literal(&format!("{{\"name\": \"{name}\", \"{key}\": "));
            Ok(format!(r#"{head} {} "}}""#, json_rule(&schema)?))
        };
        let (head, separator, tail) = match syntax {
            CallSyntax::Hermes | CallSyntax::MistralList => return in_json("arguments"),
            CallSyntax::Llama => return in_json("parameters"),
            CallSyntax::Mistral => {
                return Ok(format!("{} {} {}", literal(name), self.mark("[ARGS]"), json_rule(&schema)?));
            }
            CallSyntax::Xml => (format!("<function={name}>\n"), "", "</function>"),
            CallSyntax::Gemma => (format!("call:{name}{{"), r#"",""#, "}"),
            CallSyntax::Python => (format!("{name}("), r#"", ""#, ")"),
        };
        Ok(format!("{} {} {}", literal(&head), self.arguments(syntax, &schema, separator)?, literal(tail)))
    }

    /// In the order of the schema.
    fn arguments(&mut self, syntax: CallSyntax, schema: &Value, separator: &str) -> Result<String, String> {
        let keywords = || schema.as_object().into_iter().flatten();
        if let Some((keyword, _)) = keywords().find(|(keyword, _)| !SIMPLE_KEYWORDS.contains(&&keyword[..])) {
            return Err(format!("the keyword {keyword} is not supported at the top, in this model's format"));
        }
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        if let Some(key) =
            required.iter().find(|key| key.as_str().and_then(|key| schema["properties"].get(key)).is_none())
        {
            return Err(format!("the keyword required has {key}, which is not among the properties"));
        }
        // What may follow when no argument has been written yet, and when one has.
        let (mut first, mut later) = (String::new(), String::new());
        for (key, property) in schema["properties"].as_object().into_iter().flatten().rev() {
            if key.is_empty() || !key.chars().all(|c| c.is_alphanumeric() || "_-.$".contains(c)) {
                return Err(format!("the parameter {key:?} cannot be written in this model's format"));
            }
            let mut whole = property.as_object().cloned().unwrap_or_default();
            whole.extend(
                keywords()
                    .filter(|(key, _)| ["$defs", "definitions"].contains(&&key[..]))
                    .map(|(k, v)| (k.clone(), v.clone())),
            );
            let argument = self.argument(syntax, key, property, &whole.into())?;
            let (argument, is_required) = (self.rule("", &argument), required.iter().any(|name| name == key));
            let (otherwise, optional) = if is_required { (String::new(), "") } else { (format!("| {first}"), "?") };
            first = self
                .rule("", &format!("{argument} {later} {}", if otherwise == "| " { r#"| """# } else { &otherwise }));
            later = self.rule("", &format!("({separator} {argument}){optional} {later}"));
        }
        Ok(first)
    }

    /// `whole` is the `property` with the definitions that it may refer to.
    fn argument(&mut self, syntax: CallSyntax, key: &str, property: &Value, whole: &Value) -> Result<String, String> {
        let listed = property["enum"].as_array().map(|values| {
            format!("({})", values.iter().filter_map(Value::as_str).map(literal).collect::<Vec<_>>().join(" | "))
        });
        let (quote, end) = (CallSyntax::GEMMA_QUOTE, "\n</parameter>\n");
        let value = match (syntax, is_plain_text(property), listed) {
            (CallSyntax::Xml, true, None) => self.text_between("", end.trim_end()) + r#" "\n""#,
            (CallSyntax::Xml, true, Some(listed)) => format!("{listed} {}", literal(end)),
            (CallSyntax::Xml, ..) => format!("{} {}", json_rule(whole)?, literal(end)),
            (CallSyntax::Gemma, true, None) => self.text_between(quote, quote),
            (CallSyntax::Gemma, true, Some(listed)) => format!("{0} {listed} {0}", self.mark(quote)),
            _ => json_rule(whole)?,
        };
        let head = match syntax {
            CallSyntax::Xml => format!("<parameter={key}>\n"),
            CallSyntax::Gemma => format!("{key}:"),
            _ => format!("{key}="),
        };
        Ok(format!("{} {value}", literal(&head)))
    }
}
