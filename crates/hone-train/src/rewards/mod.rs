//! What a reply is worth: by built-in checks, a reward model or the user's command.

mod command;

use std::cell::RefCell;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use hone_engine::Encoder;
use hone_eval::task::Matching;
use hone_io::rows::Row;
use hone_models::{Checkpoint, Codec, Hub, Task};
use hone_report::FileRecord;
use regex::Regex;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::data::{Exchange, Unusable};
use crate::rollouts::Reply;
use crate::settings::name_alone;
use crate::{Error, Policy, Resources, Result};

/// Rewards are added up.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reward {
    Check(Check),
    Model(#[serde(serialize_with = "name_alone")] PathBuf),
    /// A shell command, of which reports have only the digest, since it may hold a secret.
    Command(#[serde(serialize_with = "digest")] String),
}

fn digest<S: Serializer>(command: &str, out: S) -> Result<S::Ok, S::Error> {
    hone_io::Sha256::of(command.as_bytes()).serialize(out)
}

/// A built-in reward from 0 to 1, times a weight.
#[derive(Clone, Debug, Serialize)]
#[serde(into = "String")]
pub struct Check {
    source: String,
    weight: f64,
    rule: Rule,
}

#[derive(Clone, Debug)]
enum Rule {
    Matches(Matching),
    Chrf,
    Json,
    Stops,
    Pattern(Regex),
    /// So many words, with less for each that it is off.
    Words(usize),
    MostWords(usize),
}

impl From<Check> for String {
    fn from(check: Check) -> Self {
        check.source
    }
}

impl FromStr for Check {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let weighted = source
            .split_once('*')
            .and_then(|(weight, rest)| Some((weight.trim().parse::<f64>().ok()?, rest.trim_start())));
        let (weight, rule) = weighted.unwrap_or((1.0, source));
        if !weight.is_finite() || weight == 0.0 {
            return Err("a weight must be a number other than zero".into());
        }
        let count = |text: &str| {
            text.trim().parse().ok().filter(|&words| words > 0).ok_or("it needs a number of words, such as words:20")
        };
        let rule = match rule.split_once(':').map_or((rule, None), |(name, argument)| (name, Some(argument))) {
            ("exact", None) => Rule::Matches(Matching::Exact),
            ("contains", None) => Rule::Matches(Matching::Contains),
            ("number", None) => Rule::Matches(Matching::Number),
            ("chrf", None) => Rule::Chrf,
            ("json", None) => Rule::Json,
            ("stops", None) => Rule::Stops,
            ("regex", Some(pattern)) => Rule::Pattern(Regex::new(pattern).map_err(|error| error.to_string())?),
            ("words", Some(words)) => Rule::Words(count(words)?),
            ("max-words", Some(words)) => Rule::MostWords(count(words)?),
            _ => {
                return Err(
                    "use exact, contains, number, chrf, json, stops, regex:PATTERN, words:N or max-words:N".into()
                );
            }
        };
        Ok(Self { source: source.into(), weight, rule })
    }
}

impl Check {
    fn needs_answer(&self) -> bool {
        matches!(self.rule, Rule::Matches(_) | Rule::Chrf)
    }

    /// `has_stopped` says that the reply ended by itself.
    pub fn reward(&self, reply: &str, has_stopped: bool, answer: &str) -> f64 {
        let words = || reply.split_whitespace().count();
        let score = match &self.rule {
            Rule::Matches(matching) => matching.accepts(reply, answer).into(),
            Rule::Chrf => hone_eval::text::chrf(reply, &[answer.to_owned()]) / 100.0,
            Rule::Json => {
                serde_json::from_str(reply).is_ok_and(|value: Value| value.is_object() || value.is_array()).into()
            }
            Rule::Stops => has_stopped.into(),
            Rule::Pattern(pattern) => pattern.is_match(reply).into(),
            Rule::Words(wanted) => words().min(*wanted) as f64 / words().max(*wanted) as f64,
            Rule::MostWords(most) => (has_stopped && (1..=*most).contains(&words())).into(),
        };
        self.weight * score
    }
}

/// What rewards may need to know of a row.
pub(crate) struct Question {
    exchange: Exchange,
    /// Kept only for a command.
    fields: Value,
}

pub(crate) struct Judge<'a> {
    policy: &'a Policy,
    models: Vec<(RefCell<Encoder>, Arc<Codec>)>,
    pub files: Vec<FileRecord>,
}

impl<'a> Judge<'a> {
    pub(crate) fn new(policy: &'a Policy, resources: Resources<'_>) -> Result<Self> {
        let mut judge = Self { policy, models: Vec::new(), files: Vec::new() };
        for reward in &policy.rewards {
            let Reward::Model(path) = reward else { continue };
            let model = Checkpoint::open(path, &Hub::from_env(), resources.progress)?;
            if model.task != Task::ClassifyText || model.labels.names.len() != 1 {
                return Err(Error::Usage(format!(
                    "{} does not give one score for a text; `hone tune reward` makes a model that does",
                    model.name
                )));
            }
            judge.files.extend(model.files.iter().map(|file| FileRecord::of(file)).collect::<Result<Vec<_>, _>>()?);
            judge.models.push((Encoder::load(&model, resources.device)?.into(), model.codec));
        }
        Ok(judge)
    }

    pub(crate) fn question(&self, row: &Row, exchange: Exchange) -> Result<Question, Unusable> {
        let rewards = &self.policy.rewards;
        let needs_answer = rewards.iter().any(|reward| matches!(reward, Reward::Check(check) if check.needs_answer()));
        match &exchange.response {
            None if needs_answer => Err(format!(
                "has no answer to check replies against; name one of these with --response-field: {}",
                row.names()
            )
            .into()),
            Some(answer) if needs_answer && answer.trim().is_empty() => Err(Unusable::Empty),
            _ => {
                let has_command = rewards.iter().any(|reward| matches!(reward, Reward::Command(_)));
                Ok(Question { exchange, fields: if has_command { row.fields.clone().into() } else { Value::Null } })
            }
        }
    }

    pub(crate) fn rewards(&self, replies: &[(&Question, &Reply)]) -> Result<Vec<f64>> {
        let (mut totals, mut models) = (vec![0.0; replies.len()], self.models.iter());
        for reward in &self.policy.rewards {
            let own = match reward {
                Reward::Check(check) => {
                    let judge = |(question, reply): &(&Question, &Reply)| {
                        check.reward(
                            &reply.text,
                            reply.has_stopped,
                            question.exchange.response.as_deref().unwrap_or_default(),
                        )
                    };
                    replies.iter().map(judge).collect()
                }
                Reward::Model(_) => {
                    let (encoder, codec) = models.next().expect("each was loaded");
                    score(&mut encoder.borrow_mut(), codec, replies)
                        .map_err(|error| Error::Invalid(format!("the reward model cannot score a reply: {error}")))?
                }
                Reward::Command(command) => {
                    command::run(command, &Vec::from_iter(replies.iter().map(describe)), self.policy.reward_timeout)?
                }
            };
            totals.iter_mut().zip(own).for_each(|(total, own): (_, f64)| *total += own);
        }
        Ok(totals)
    }
}

fn score(
    encoder: &mut Encoder,
    codec: &Codec,
    replies: &[(&Question, &Reply)],
) -> Result<Vec<f64>, hone_engine::Error> {
    let texts =
        replies.iter().map(|(question, reply)| question.exchange.for_scoring(&reply.text, codec, &encoder.reader));
    let (texts, mut scores) = (texts.collect::<Result<Vec<_>, _>>()?, Vec::new());
    encoder.run(&texts, |logits| {
        scores.push(f64::from(logits[0]));
        Ok::<_, hone_engine::Error>(())
    })?;
    Ok(scores)
}

fn describe((Question { exchange, fields }, reply): &(&Question, &Reply)) -> Value {
    let prompt = exchange.prompt.last().map(|message| &message["content"]);
    json!({"prompt": prompt, "messages": exchange.prompt, "completion": reply.text, "stopped": reply.has_stopped, "answer": exchange.response, "row": fields})
}
