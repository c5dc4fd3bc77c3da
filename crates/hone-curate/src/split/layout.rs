//! Writes a row's text or conversation in another of the shapes that are read.

use hone_engine::Resources;
use hone_io::rows::{Example, FieldNames, PlainText, Record, Unparsed};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::curate::{BATCH_ROWS, content_of};
use crate::job::{Entry, Input, Job, Spool, Terms};
use crate::{Destination, Error, Findings, Result, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    Text,
    Openai,
    Sharegpt,
    Alpaca,
    PromptCompletion,
    Preference,
}

/// OpenAI's files hold a call's arguments as a text.
fn as_openai(mut message: Value) -> Value {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")).filter(|own| own.is_object()) {
        *arguments = arguments.to_string().into();
    }
    message
}

fn as_sharegpt(message: &Value) -> Value {
    let names = [("user", "human"), ("assistant", "gpt"), ("tool", "observation")];
    let from =
        names.into_iter().find(|own| message["role"] == own.0).map_or(message["role"].clone(), |own| own.1.into());
    let mut turn = json!({"from": from, "value": message["content"]});
    let others = message.as_object().into_iter().flatten().filter(|(key, _)| !["role", "content"].contains(&&key[..]));
    others.for_each(|(key, value)| turn[key] = value.clone());
    turn
}

/// The texts of messages in which the user and the assistant take turns, and the system's before them.
fn plain_turns(prompt: &[Value]) -> Option<(Option<&Value>, Vec<&Value>)> {
    let system = prompt.first().filter(|first| first["role"] == "system");
    let turns = &prompt[usize::from(system.is_some())..];
    let is_plain =
        |(turn, role): (&Value, &&str)| turn["role"] == *role && turn.as_object().is_some_and(|own| own.len() == 2);
    let fits = turns.len() % 2 == 1 && turns.iter().zip(["user", "assistant"].iter().cycle()).all(is_plain);
    fits.then(|| (system.map(|own| &own["content"]), turns.iter().map(|turn| &turn["content"]).collect()))
}

impl Layout {
    /// `last` is the message that the response is the text of.
    fn fields(self, example: Example, last: Option<Value>) -> Result<Value, &'static str> {
        let (mut messages, Example::Exchange { prompt, response, rejected }) =
            (example.messages().unwrap_or_default(), &example)
        else {
            return if self == Self::Text {
                Ok(json!({"text": example.into_text()}))
            } else {
                Err("is a plain text, with no prompt or reply")
            };
        };
        let has_more = |last: &Value| response.is_some() && last.as_object().is_some_and(|own| own.len() > 2);
        let last = last.filter(has_more);
        if let Some(last) = &last {
            messages[prompt.len()] = last.clone();
        }
        let single = plain_turns(prompt)
            .filter(|(system, turns)| system.is_none() && turns.len() == 1 && last.is_none())
            .map(|own| own.1[0].clone());
        // As TRL has them: texts for a single question, and otherwise messages throughout.
        let reply = |text: &String| {
            if single.is_some() { json!(text) } else { json!([{"role": "assistant", "content": text}]) }
        };
        let asked = single.clone().unwrap_or_else(|| prompt.iter().cloned().map(as_openai).collect());
        let response = response.as_ref().ok_or("does not end with the assistant's words");
        let chosen = response.map(|text| last.as_ref().map_or_else(|| reply(text), |last| json!([last])));
        let mut fields = match self {
            Self::Text => json!({"text": example.clone().into_text()}),
            Self::Openai => json!({"messages": Value::from_iter(messages.into_iter().map(as_openai))}),
            Self::Sharegpt => json!({"conversations": Value::from_iter(messages.iter().map(as_sharegpt))}),
            Self::Alpaca if last.is_some() => return Err("has a reply with more than its text, such as its reasoning"),
            Self::Alpaca => {
                let (system, turns) = plain_turns(prompt).ok_or("has tools, or turns that do not alternate")?;
                let (last, earlier) = turns.split_last().expect("their number is odd");
                let mut fields = json!({"instruction": last, "input": "", "output": response?});
                system.into_iter().for_each(|system| fields["system"] = system.clone());
                if !earlier.is_empty() {
                    fields["history"] = json!(Vec::from_iter(earlier.chunks(2)));
                }
                fields
            }
            Self::PromptCompletion => json!({"prompt": asked, "completion": chosen?}),
            Self::Preference => {
                let rejected = rejected.as_ref().ok_or("has no rejected reply")?;
                return Ok(json!({"prompt": asked, "chosen": chosen?, "rejected": reply(rejected)}));
            }
        };
        rejected.iter().for_each(|rejected| fields["rejected"] = json!(rejected));
        Ok(fields)
    }

    /// The row's other fields stay. The error goes on a sentence about the row.
    pub(super) fn apply(self, record: &Record, names: &FieldNames) -> Result<Record, String> {
        let (example, mut record) = (record.row().whole_example(names)?, record.clone());
        let (old, fields) = (record.row().fields_of(&example, names), self.fields(example, record.row().reply(names))?);
        old.into_iter().for_each(|name| record.remove(name));
        for (key, value) in fields.as_object().cloned().unwrap_or_else(Map::new) {
            if record.row().fields.get(&key).is_some_and(|own| !own.is_null() && *own != value) {
                return Err(format!("has another {key:?}, which would be lost"));
            }
            record.set(&key, value);
        }
        Ok(record)
    }

    pub(super) fn entry(layout: Option<Self>, record: Record, names: &FieldNames) -> Entry {
        match layout.map(|layout| layout.apply(&record, names)) {
            None => Entry::kept(record),
            Some(Ok(converted)) => Entry::kept(converted),
            Some(Err(problem)) => Entry::dropped("not_convertible", Some(format!("it {problem}")), record),
        }
    }

    pub(super) fn check(self, input: &Input) -> Result<()> {
        input.sample(|row| content_of(row, &input.source))?;
        input
            .sample(|row| Ok(self.fields(row.whole_example(&input.source.fields)?, row.reply(&input.source.fields))?))
            .map(drop)
    }
}

/// Writes rows as another kind of file, and with a `layout` in another shape.
pub fn convert(
    source: &Source,
    layout: Option<Layout>,
    destination: &Destination,
    resources: Resources<'_>,
) -> Result<Findings> {
    if layout.is_none() && source.fields != FieldNames::default() {
        return Err(Error::Usage("naming a field does nothing without --layout".into()));
    }
    let mut input = Input::open(source, PlainText::Lines, &[])?;
    layout.map_or_else(|| input.sample(|_| Ok(())).map(drop), |layout| layout.check(&input))?;
    let (output, kind) = destination.claim(&input, &[])?;
    let job = Job::start(Some(&input), Terms::new("data convert", json!({"layout": layout})), &output, resources)?;
    let entry =
        |row: Unparsed| row.parse().map_or_else(Entry::spoilt, |record| Layout::entry(layout, record, &source.fields));
    let spool = Spool::fill(&job, &mut input, [BATCH_ROWS, 0], |batch| Ok(job.map(batch, entry)))?;
    let findings =
        destination.write(&job, &spool, (&output, kind), format!("{}, converted", input.name()), |_| None)?;
    job.publish(&output, findings, true)
}
