//! Scores retrieval, abstention and answers, each apart.

mod judging;
mod ranking;

use hone_eval::load::Percentiles;
use hone_eval::tally::{Case, Figure, Tally, figure};
use hone_eval::{Bench, Data, Evaluation, Subject};
use hone_io::rows::Row;
use hone_report::FileRecord;
use serde_json::json;

use self::judging::Judged;
use self::ranking::{CUTOFF, Ranking, average_precision};
use crate::search::Stage;
use crate::{Answer, Evidence, Grounder, Query, Result, Scope};

pub struct Settings {
    pub question_field: String,
    /// With the ids of the documents that answer it.
    pub relevant_field: String,
    pub answer_field: Option<String>,
    pub scope: Scope,
    pub max_tokens: usize,
    pub seed: u64,
}

/// The one that answers, and the one that judges.
pub type Models<'a> = [&'a Subject<'a>; 2];

struct Asked {
    question: String,
    relevant: Vec<String>,
    references: Vec<String>,
}

struct Retrieved {
    /// Those of the relevant ids that are in the index. Without any, abstaining is right.
    relevant: Vec<String>,
    /// Each stage's name and seconds, with its ranking if it ranks.
    stages: Vec<(&'static str, f64, Option<Ranking>)>,
    first: String,
    evidence: Evidence,
}

impl Settings {
    fn parse(&self, row: &Row) -> Result<Asked, String> {
        let question = row.text_for(&self.question_field, "--question-field")?;
        if question.trim().is_empty() {
            return Err("has an empty question".into());
        }
        let relevant =
            row.texts(&self.relevant_field).map_err(|problem| format!("{problem} (see --relevant-field)"))?;
        let mut relevant = Vec::from_iter(relevant.iter().map(|id| Row::plain_label(id)));
        relevant.sort();
        relevant.dedup();
        let references = self.answer_field.as_ref().map(|name| row.texts(name)).transpose()?.unwrap_or_default();
        Ok(Asked { question, relevant, references })
    }
}

fn retrieve(grounder: &Grounder, asked: &Asked, scope: &Scope) -> Result<Retrieved> {
    let (searcher, settings) = (&grounder.searcher, grounder.settings);
    let relevant = Vec::from_iter(searcher.present(&asked.relevant, scope)?.into_iter().cloned());
    let query = Query { candidates: settings.candidates, ..Query::new(&asked.question, scope, settings.passages) };
    let stages = searcher.stages(&query, true)?.0;
    let last = stages.last().map_or(&[][..], |stage| &stage.hits);
    let summary = |Stage { name, hits, time }: &Stage| {
        let ranks = !relevant.is_empty() && !["embedding", "filters"].contains(name);
        (*name, time.as_secs_f64(), ranks.then(|| Ranking::of(hits, &relevant)))
    };
    let first = last.first().map_or("nothing".into(), |hit| format!("{} at {:.3}", hit.passage.id, hit.score));
    Ok(Retrieved { stages: stages.iter().map(summary).collect(), first, evidence: settings.choose(last), relevant })
}

impl Retrieved {
    fn figures(&self, abstained: bool) -> Vec<Figure> {
        let (ranking, is_answerable) = (self.stages.last().and_then(|own| own.2), !self.relevant.is_empty());
        let given = Vec::from_iter(self.evidence.hits.iter().map(|hit| &hit.passage.id));
        let verdicts = Vec::from_iter(given.iter().map(|id| self.relevant.contains(id)));
        let recall = self.relevant.iter().filter(|id| given.contains(id)).count() as f64 / self.relevant.len() as f64;
        let ranked =
            Ranking::NAMES.iter().enumerate().map(|(at, name)| Figure::higher(name, ranking.map(|own| own.0[at])));
        Vec::from_iter(ranked.chain([
            Figure::higher("context_precision", is_answerable.then(|| average_precision(&verdicts))),
            Figure::higher("context_recall", is_answerable.then_some(recall)),
            Figure::higher("right_abstention", (!is_answerable).then_some(abstained)),
            Figure::lower("wrong_abstention", is_answerable.then_some(abstained)),
        ]))
    }
}

fn add_stages(tally: &mut Tally, all: &[Retrieved]) {
    let (mut data, mut rows) = (serde_json::Map::new(), Vec::new());
    for (at, (name, ..)) in all[0].stages.iter().enumerate() {
        let rankings = Vec::from_iter(all.iter().filter_map(|own| own.stages[at].2));
        let mean = |figure: usize| rankings.iter().map(|own| own.0[figure]).sum::<f64>() / rankings.len() as f64;
        let times = Percentiles::of(all.iter().map(|own| 1e3 * own.stages[at].1)).expect("there is a row");
        let (mut entry, mut row) = (json!({"milliseconds": times}), vec![(*name).to_owned()]);
        for (at, name) in Ranking::NAMES.iter().enumerate() {
            let value = (!rankings.is_empty()).then(|| mean(at));
            entry[name] = value.into();
            row.push(figure(value));
        }
        row.extend([times.p50, times.p95].map(|time| format!("{time:.1}")));
        data.insert((*name).to_owned(), entry);
        rows.push(row);
    }
    tally.table(("stages", data), "By stage", &[&[""], &Ranking::NAMES[..], &["p50 ms", "p95 ms"]].concat(), rows);
}

fn answer_all(
    tally: &mut Tally,
    grounder: &Grounder,
    rows: &[(&Case<Asked>, &Retrieved)],
    (model, max_tokens): (&Subject<'_>, usize),
    bench: Bench<'_>,
) -> Result<Vec<Answer>> {
    let asked = rows.iter().filter(|(_, found)| !found.evidence.hits.is_empty());
    let questions = asked.map(|(case, found)| {
        (case.place(), found.evidence.question(&case.value.question, max_tokens, model.can_chat()))
    });
    let replies = tally.ask(model, questions.collect(), "Answering", bench)?;
    let cut_off = replies.iter().filter(|reply| reply.was_cut_off).count();
    tally.note_if(cut_off > 0, format!("{cut_off} answers were cut off at {max_tokens} tokens."));
    let mut replies = replies.into_iter();
    let answer = |(_, found): &(_, &Retrieved)| match found.evidence.hits.is_empty() {
        true => Ok(Answer::abstention()),
        false => grounder.cite(&replies.next().expect("each question has one").text, &found.evidence),
    };
    rows.iter().map(answer).collect()
}

fn answer_figures(asked: &Asked, is_answerable: bool, answer: &Answer, judged: Judged) -> [Figure; 4] {
    let spaced = |text: &str| format!(" {} ", crate::words::terms(text).join(" "));
    let (text, sentences) = (spaced(&answer.plain()), &answer.sentences);
    let has_reference = asked.references.iter().any(|own| text.contains(&spaced(own)));
    let supported = sentences.iter().filter(|own| own.supported).count() as f64 / sentences.len() as f64;
    [
        Figure::higher("faithfulness", judged.faithfulness),
        // To Ragas, an answer that commits to nothing has no relevancy.
        Figure::higher(
            "answer_relevancy",
            if answer.abstained { is_answerable.then_some(0.0) } else { judged.relevancy },
        ),
        Figure::higher("supported_sentences", (!answer.abstained).then_some(supported)),
        Figure::higher("has_reference", (is_answerable && !asked.references.is_empty()).then_some(has_reference)),
    ]
}

/// Without `models`, it stops at the passages that one would be given.
pub fn evaluate(
    grounder: &Grounder,
    data: &Data,
    settings: &Settings,
    models: Option<Models<'_>>,
    bench: Bench<'_>,
) -> Result<Evaluation> {
    let title = format!("Retrieval for the questions in {}", FileRecord::name_of(&data.path));
    let store = grounder.searcher.store();
    let mut tally =
        Tally::new("eval rag", title, &store.file().map_or(store.name().into(), FileRecord::name_of), settings.seed);
    let cases = tally.read(data, &[&settings.question_field, &settings.relevant_field], |row| settings.parse(row))?;
    bench.progress.begin("Searching", cases.len() as u64);
    let found = cases
        .iter()
        .map(|case| retrieve(grounder, &case.value, &settings.scope).inspect(|_| bench.progress.advance(1)));
    let found = found.collect::<Result<Vec<_>>>()?;
    bench.progress.end();
    let (rows, mut answers) = (Vec::from_iter(cases.iter().zip(&found)), Vec::new());
    if let Some([model, judge]) = models {
        let given = answer_all(&mut tally, grounder, &rows, (model, settings.max_tokens), bench)?;
        let judged =
            judging::judge(&mut tally, &rows, &given, judge, grounder.searcher.embedder(), settings.seed, bench)?;
        answers = given.into_iter().zip(judged).collect();
        tally.note_if(
            std::ptr::eq(model, judge),
            "The model judged its own answers. A small one judges badly; pass a stronger --judge.",
        );
    }
    for (at, (case, found)) in rows.into_iter().enumerate() {
        let (asked, answer, is_answerable) = (&case.value, answers.get(at), !found.relevant.is_empty());
        let abstained = answer.map_or(found.evidence.hits.is_empty(), |own| own.0.abstained);
        let mut figures = found.figures(abstained);
        figures.extend(
            answer.into_iter().flat_map(|(answer, judged)| answer_figures(asked, is_answerable, answer, *judged)),
        );
        tally.add(case, &(&asked.question, &asked.relevant), &figures);
        let missed = found.stages.last().and_then(|own| own.2).map_or(0.0, |own| 1.0 - own.reciprocal_rank());
        if missed > 0.0 || abstained == is_answerable {
            let expected = if is_answerable { found.relevant.join(", ") } else { "an abstention".into() };
            let got = format!("{}{}", found.first, if abstained { ", and an abstention" } else { "" });
            tally.note_failure(case, missed, [&asked.question, &expected, &got]);
        }
    }
    add_stages(&mut tally, &found);
    describe(&mut tally, grounder, found.iter().filter(|own| own.relevant.is_empty()).count());
    Ok(tally.finish())
}

fn describe(tally: &mut Tally, grounder: &Grounder, unanswerable: usize) {
    let (searcher, settings) = (&grounder.searcher, grounder.settings);
    tally.set("embedder", searcher.embedder().name());
    tally.set("reranker", searcher.reranker());
    tally.set("checker", grounder.checker.name());
    tally.set("passages", settings.passages);
    tally.set("candidates", settings.candidates);
    tally.set("min_score", settings.least_score);
    tally.note_if(
        unanswerable > 0,
        format!("{unanswerable} questions have no relevant id in the index. They count only as ones to abstain from."),
    );
    tally.method(format!(
        "A document's rank is that of its best chunk, among the {} chunks that the cross-encoder reads. nDCG stops at \
         rank {CUTOFF}, and a document is either relevant or not.",
        settings.candidates.max(settings.passages)
    ));
    tally.method(
        "Context precision and recall are Ragas's, by ids, over the passages that the model is given. Both are 0 where \
         it is given none.",
    );
}
