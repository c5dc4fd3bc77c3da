//! Faithfulness and answer relevancy as Ragas defines them, from a judge whose replies follow a schema.

use hone_engine::{Prompt, Question, cosine};
use hone_eval::tally::{Case, Tally};
use hone_eval::{Bench, Subject};
use serde_json::{Value, json};

use super::{Asked, Retrieved};
use crate::{Answer, Embedder, Error, Result};

const QUESTIONS: usize = 3;
const MAX_TOKENS: usize = 512;

/// `None` where the judge gave nothing to count.
#[derive(Clone, Copy, Default)]
pub(super) struct Judged {
    pub faithfulness: Option<f64>,
    pub relevancy: Option<f64>,
}

fn question(text: String, properties: Value) -> Question {
    let required = Vec::from_iter(properties.as_object().into_iter().flat_map(|own| own.keys()));
    let schema =
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    let prompt = Prompt::Chat(vec![json!({"role": "user", "content": text})]);
    Question { prompt, max_tokens: Some(MAX_TOKENS), temperature: 0.0, seed: 0, stop: Vec::new(), schema: Some(schema) }
}

fn for_statements(asked: &str, answer: &str) -> Question {
    let text = format!(
        "Question: {asked}\nAnswer: {answer}\n\nList every claim that the answer makes, each as one short sentence \
         without pronouns. Reply in JSON, with the list as \"statements\"."
    );
    question(
        text,
        json!({"statements": {"type": "array", "items": {"type": "string", "maxLength": 300}, "maxItems": 12}}),
    )
}

fn for_verdict(context: &str, statement: &str) -> Question {
    let text = format!(
        "Context:\n{context}\n\nStatement: {statement}\n\nDoes the statement follow directly from the context? Reply in \
         JSON, with \"follows\" as true or false."
    );
    question(text, json!({"follows": {"type": "boolean"}}))
}

fn for_question(answer: &str, seed: u64) -> Question {
    let text = format!(
        "Answer: {answer}\n\nWrite the question that this answers. Reply in JSON, with it as \"question\", and with \
         \"noncommittal\" as true only if the answer is evasive, such as \"I don't know\"."
    );
    let properties = json!({"question": {"type": "string", "maxLength": 200}, "noncommittal": {"type": "boolean"}});
    Question { temperature: 0.3, seed, ..question(text, properties) }
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The mean cosine of the questions that were written back with the real one, or 0 if all found the answer evasive.
fn relevancy(asked: &str, replies: &[Value], embedder: &dyn Embedder) -> Result<Option<f64>> {
    let written = replies.iter().filter_map(|own| own["question"].as_str().filter(|own| !own.trim().is_empty()));
    let (real, commits) = (embedder.query(asked)?, replies.iter().any(|own| own["noncommittal"] == false));
    let cosines = written.map(|own| Ok::<_, Error>(cosine(&real, &embedder.query(own)?).into()));
    Ok(mean(&cosines.collect::<Result<Vec<_>>>()?).map(|mean| mean * f64::from(commits)))
}

pub(super) fn judge(
    tally: &mut Tally,
    rows: &[(&Case<Asked>, &Retrieved)],
    answers: &[Answer],
    judge: &Subject<'_>,
    embedder: &dyn Embedder,
    seed: u64,
    bench: Bench<'_>,
) -> Result<Vec<Judged>> {
    let mut unread = 0;
    // Each row's replies, from questions that come with their rows.
    let mut ask = |phase, questions: Vec<(usize, Question)>| {
        let (owners, mut replies) = (Vec::from_iter(questions.iter().map(|own| own.0)), vec![Vec::new(); rows.len()]);
        let placed = questions.into_iter().map(|(at, own)| (rows[at].0.place(), own)).collect();
        for (at, reply) in owners.into_iter().zip(tally.ask(judge, placed, phase, bench)?) {
            let parsed = serde_json::from_str::<Value>(&reply.text).ok().filter(Value::is_object);
            unread += usize::from(parsed.is_none());
            replies[at].extend(parsed);
        }
        Ok::<_, Error>(replies)
    };
    let answered = || answers.iter().enumerate().filter(|(_, own)| !own.abstained).map(|(at, own)| (at, own.plain()));
    let claims = ask(
        "Listing claims",
        answered().map(|(at, own)| (at, for_statements(&rows[at].0.value.question, &own))).collect(),
    )?;
    let mut to_verify = Vec::new();
    for (at, replies) in claims.iter().enumerate() {
        let statements =
            replies.iter().filter_map(|own| own["statements"].as_array()).flatten().filter_map(Value::as_str);
        to_verify.extend(statements.map(|own| (at, for_verdict(&rows[at].1.evidence.text(), own))));
    }
    let verdicts = ask("Judging claims", to_verify)?;
    let seeds = || (0..QUESTIONS as u64).map(|offset| seed.wrapping_add(offset));
    let written = ask(
        "Writing questions",
        answered().flat_map(|(at, own)| seeds().map(move |seed| (at, for_question(&own, seed)))).collect(),
    )?;
    tally.note_if(unread > 0, format!("{unread} of the judge's replies were cut off or not JSON, and were left out."));
    tally.method(format!(
        "Faithfulness is the share of an answer's claims that the judge finds to follow from its passages. Answer \
         relevancy is the mean cosine between the question and {QUESTIONS} that the judge writes for the answer, and 0 \
         for an evasive answer or a wrong abstention."
    ));
    let judged = |at: usize| {
        let follows = Vec::from_iter(verdicts[at].iter().filter_map(|own| own["follows"].as_bool()).map(f64::from));
        Ok(Judged {
            faithfulness: mean(&follows),
            relevancy: relevancy(&rows[at].0.value.question, &written[at], embedder)?,
        })
    };
    (0..rows.len()).map(judged).collect()
}
