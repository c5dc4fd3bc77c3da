//! A model as the judge of responses: one at a time against a rubric, or two at a time in both orders.

pub(crate) mod cases;

use std::path::PathBuf;

use hone_engine::{Answer, Prompt, Question};
use hone_report::FileRecord;
use serde_json::{Value, json};

pub use self::cases::Columns;
use self::cases::{Case, FIRST, SECOND, TIE};
use crate::data::id_of;
use crate::evaluation::Run;
use crate::scores::{Average, Better, Formula, Measure, Metric, Outcome};
use crate::{Bench, Data, Error, Evaluation, Result, Subject, blind};

/// Raised with any change to the wording below.
const PROMPT_VERSION: u32 = 1;
const USUAL_RUBRIC: &str =
    "A good response does what the request asks, and is correct, clear and no longer than it needs to be.";
const USUAL_SCALE: usize = 5;
const MOST_REASON_CHARACTERS: usize = 400;
/// In the order of `FIRST`, `SECOND` and `TIE`.
const SIDES: [&str; 3] = ["A", "B", "tie"];

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub columns: Columns,
    pub rubric: Option<String>,
    /// The highest score; the lowest is 1.
    pub scale: Option<usize>,
    /// Whether the judge gives a reason before its verdict.
    pub explains: bool,
    /// What the blind page saved.
    pub rating_files: Vec<PathBuf>,
}

/// Cases that are read and checked.
pub struct Trial<'a> {
    data: &'a Data,
    settings: &'a Settings,
    cases: Vec<Case>,
    evaluation: Evaluation,
}

struct Ruling {
    /// Its index among the possible ones.
    verdict: usize,
    reason: String,
}

fn kappa(truth: usize, predicted: usize) -> Metric {
    Metric::higher("kappa", Formula::Classes { truth, predicted, measure: Measure::Kappa, average: Average::Macro })
}

impl<'a> Trial<'a> {
    pub fn read(data: &'a Data, settings: &'a Settings, seed: u64) -> Result<Self> {
        let mut evaluation =
            Evaluation::new("eval judge", format!("Judged responses in {}", FileRecord::name_of(&data.path)), seed);
        let mut cases = settings.columns.read(data, &mut evaluation)?;
        if !settings.rating_files.is_empty() {
            blind::add_ratings(&mut cases, &settings.rating_files, data, &mut evaluation)?;
        }
        let this = Self { data, settings, cases, evaluation };
        if this.is_pairwise() && settings.scale.is_some() {
            return Err(Error::Usage("--scale does nothing for pairs; name one response with --response-field".into()));
        }
        Ok(this)
    }

    fn is_pairwise(&self) -> bool {
        self.cases[0].responses.len() == 2
    }

    fn scale(&self) -> usize {
        self.settings.scale.unwrap_or(USUAL_SCALE)
    }

    fn rubric(&self) -> &str {
        self.settings.rubric.as_deref().unwrap_or(USUAL_RUBRIC).trim()
    }

    fn verdicts(&self) -> Vec<Value> {
        if self.is_pairwise() { SIDES.map(Value::from).into() } else { (1..=self.scale()).map(Value::from).collect() }
    }

    /// What is the same for all comes first, where a prefix cache keeps it.
    fn question(&self, case: &Case, order: &[usize]) -> Question {
        let mut text = format!("Judge by this rubric:\n{}\n\n[Request]\n{}\n\n", self.rubric(), case.prompt);
        text.extend(case.reference.iter().map(|reference| format!("[A correct response]\n{reference}\n\n")));
        text += &match *order {
            [a, b] => format!(
                "[Response A]\n{}\n\n[Response B]\n{}\n\n[End]\nWhich response is better? Reply in JSON, with the verdict \"A\", \"B\" or \"tie\"",
                case.responses[a], case.responses[b]
            ),
            _ => format!(
                "[Response]\n{}\n\n[End]\nHow good is the response? Reply in JSON, with a verdict from 1 (worst) to {} (best)",
                case.responses[0],
                self.scale()
            ),
        };
        text += if self.settings.explains { ", after a short reason." } else { "." };
        let mut fields = serde_json::Map::new();
        fields.extend(
            self.settings
                .explains
                .then(|| ("reason".into(), json!({"type": "string", "maxLength": MOST_REASON_CHARACTERS}))),
        );
        fields.insert(
            "verdict".into(),
            json!({"type": if self.is_pairwise() { "string" } else { "integer" }, "enum": self.verdicts()}),
        );
        let schema = json!({"type": "object", "required": Vec::from_iter(fields.keys()), "properties": fields, "additionalProperties": false});
        let prompt = Prompt::Chat(vec![json!({"role": "user", "content": text})]);
        Question {
            prompt,
            max_tokens: None,
            temperature: 0.0,
            seed: self.evaluation.seed,
            stop: Vec::new(),
            schema: Some(schema),
        }
    }

    fn ruling(&self, answer: &Answer) -> Result<Ruling, String> {
        let reply: Value = serde_json::from_str(&answer.text).unwrap_or_default();
        let verdict = self.verdicts().iter().position(|verdict| *verdict == reply["verdict"]).ok_or_else(|| {
            let cause = if answer.was_cut_off {
                "it ran out of context"
            } else {
                "its server does not keep to response_format"
            };
            format!("the judge said {:?}, which is no verdict: {cause}", format!("{:.100}", answer.text))
        })?;
        Ok(Ruling { verdict, reason: reply["reason"].as_str().map_or(String::new(), |reason| format!(": {reason}")) })
    }

    /// Gives the evaluation, and a row for each case with the verdict.
    pub fn hold(mut self, judge: &Subject<'_>, bench: Bench<'_>) -> Result<(Evaluation, Vec<Value>)> {
        if !judge.can_chat() {
            return Err(Error::Invalid(format!("{} has no chat template, so it cannot judge", judge.name)));
        }
        let orders: &[&[usize]] = if self.is_pairwise() { &[&[FIRST, SECOND], &[SECOND, FIRST]] } else { &[&[FIRST]] };
        let questions: Vec<_> =
            self.cases.iter().flat_map(|case| orders.iter().map(|order| self.question(case, order))).collect();
        let (data, cases) = (self.data, &self.cases);
        let (answers, cost) = judge.answer_all(
            &questions,
            &|answer| self.ruling(answer).map(drop),
            &|at| data.name_row(&cases[at / orders.len()].origin),
            "Judging",
            bench,
        )?;
        let (is_rated, mut outputs) = (!self.cases[0].ratings.is_empty(), Vec::new());
        let mut run = Run::new(
            &judge.name,
            if self.is_pairwise() { pair_metrics(is_rated) } else { self.score_metrics(is_rated) },
        );
        for (case, answers) in self.cases.iter().zip(answers.chunks(orders.len())) {
            let rulings =
                answers.iter().map(|answer| self.ruling(answer).map_err(Error::Invalid)).collect::<Result<Vec<_>>>()?;
            let (verdict, values) = if self.is_pairwise() {
                self.weigh_pair(case, &rulings, &mut run)
            } else {
                self.weigh_one(case, &rulings[0], &mut run)
            };
            let replies = Vec::from_iter(answers.iter().map(|answer| &answer.text));
            outputs.push(json!({"place": case.origin.place, "prompt": case.prompt, "responses": case.responses, "verdict": verdict, "replies": replies}));
            run.outcomes.push(Outcome {
                id: id_of(&(&case.prompt, case.responses.get(1))),
                origin: case.origin.clone(),
                values,
            });
        }
        // With one rating for all, kappa is zero whatever the judge does.
        let is_constant = self.cases.iter().all(|case| case.ratings == self.cases[0].ratings);
        run.metrics.retain(|metric| metric.name != "kappa" || !is_constant);
        // Agreement can be compared between judges, but their opinions of different responses cannot.
        let basis = format!(
            "the judge {} and rubric {:.8}",
            judge.name,
            id_of(&(&judge.identity, self.rubric(), self.scale()))
        );
        run.metrics
            .iter_mut()
            .filter(|metric| ["score", "win_rate"].contains(&&metric.name[..]))
            .for_each(|metric| metric.basis = basis.clone());
        run.cost = Some(cost);
        self.describe(judge);
        self.evaluation.add_run(run);
        let scores = &self.evaluation.runs[0].scores;
        let is_erratic = scores.get("consistency").is_some_and(|share| share < 0.6);
        let is_idle = is_rated
            && ["agreement_when_decided", "spearman"].into_iter().zip([0.5, 0.0]).any(|(name, chance)| {
                scores.intervals.get(name).is_some_and(|interval| interval.is_none_or(|[low, _]| low <= chance))
            });
        self.evaluation
            .note_if(is_erratic, "The judge often changes its verdict when the two responses change places.");
        self.evaluation.note_if(is_idle, "The judge is not shown to agree with the ratings more than chance would.");
        self.evaluation.note_if(
            !is_rated,
            "These are a model's opinions. Check them against people's ratings, with --rating or --ratings.",
        );
        Ok((self.evaluation, outputs))
    }

    fn describe(&mut self, judge: &Subject<'_>) {
        let (rubric, [a, b]) = (self.rubric().to_owned(), self.settings.columns.names());
        let never_second = self.is_pairwise()
            && !self.settings.columns.ratings.is_empty()
            && self.cases.iter().all(|case| !case.ratings.contains(&(SECOND as f64)));
        self.evaluation.method.push(match self.is_pairwise() {
            true => format!(
                "Each pair is judged in both orders, and is a tie unless they agree. win_rate is that of {a} over {b}, with a \
                 tie as half. A rating is the majority's, and agreement_when_decided leaves out ties on either side."
            ),
            false => format!("Each response is scored from 1 to {}. A rating is the mean of those given, rounded for agreement and kappa.", self.scale()),
        });
        judge.record_in(&mut self.evaluation);
        self.evaluation.set("rubric", rubric);
        self.evaluation.set("prompt_version", PROMPT_VERSION);
        self.evaluation.note_if(
            never_second,
            format!("No rating prefers {b}. A rating of 0 was read as a tie, 1 as {a} and 2 as {b}."),
        );
    }

    /// In the order of the values of [`Self::weigh_one`].
    fn score_metrics(&self, is_rated: bool) -> Vec<Metric> {
        let mut metrics = vec![Metric::higher("score", Formula::Mean(0))];
        if is_rated {
            metrics.push(Metric::higher("spearman", Formula::Spearman(0, 1)));
        }
        // Ratings on another scale can only be ranked.
        if is_rated
            && self
                .cases
                .iter()
                .flat_map(|case| &case.ratings)
                .all(|rating| (1.0..=self.scale() as f64).contains(rating))
        {
            metrics.extend([Metric::higher("agreement", Formula::Share(3)), kappa(2, 0)]);
        }
        metrics
    }

    fn weigh_one(&self, case: &Case, ruling: &Ruling, run: &mut Run) -> (Value, Vec<f64>) {
        let (score, rating) =
            (ruling.verdict as f64 + 1.0, case.ratings.iter().sum::<f64>() / case.ratings.len().max(1) as f64);
        let (badness, expected) = if case.ratings.is_empty() {
            (self.scale() as f64 - score, String::new())
        } else {
            ((score - rating).abs(), format!("{rating:.1}"))
        };
        if badness > 0.0 {
            run.note_failure(&case.origin, badness, || {
                [format!("{}\n\n{}", case.prompt, case.responses[0]), expected, format!("{score}{}", ruling.reason)]
            });
        }
        ((ruling.verdict + 1).into(), vec![score, rating, rating.round(), f64::from(score == rating.round())])
    }

    fn weigh_pair(&self, case: &Case, rulings: &[Ruling], run: &mut Run) -> (Value, Vec<f64>) {
        let (forward, backward) = (rulings[0].verdict, [SECOND, FIRST, TIE][rulings[1].verdict]);
        let (verdict, rating, [a, b]) =
            (if forward == backward { forward } else { TIE }, case.preference(), self.settings.columns.names());
        let names = [a, b, "tie"];
        if if case.ratings.is_empty() { forward != backward } else { verdict != rating } {
            let texts = || {
                [
                    format!("{}\n\n{a}: {}\n\n{b}: {}", case.prompt, case.responses[0], case.responses[1]),
                    if case.ratings.is_empty() { "the same in both orders" } else { names[rating] }.into(),
                    format!(
                        "{}{}; swapped, {}{}",
                        names[forward], rulings[0].reason, names[backward], rulings[1].reason
                    ),
                ]
            };
            run.note_failure(&case.origin, f64::from(verdict != TIE), texts);
        }
        let count =
            |is_counted: fn(usize) -> bool| rulings.iter().filter(|ruling| is_counted(ruling.verdict)).count() as f64;
        let is_decided = verdict != TIE && rating != TIE;
        let values = vec![
            [1.0, 0.0, 0.5][verdict],
            f64::from(verdict == TIE),
            f64::from(forward == backward),
            count(|side| side == FIRST),
            count(|side| side != TIE),
            f64::from(verdict == rating),
            f64::from(is_decided && verdict == rating),
            f64::from(is_decided),
            rating as f64,
            verdict as f64,
        ];
        (names[verdict].into(), values)
    }
}

/// In the order of the values of [`Trial::weigh_pair`].
fn pair_metrics(is_rated: bool) -> Vec<Metric> {
    let of_ratings = [
        Metric::higher("agreement", Formula::Share(5)),
        Metric::higher("agreement_when_decided", Formula::Ratio(6, 7)),
        kappa(8, 9),
    ];
    let own = [
        Metric::higher("win_rate", Formula::Mean(0)),
        Metric::new("tie_rate", Better::Neither, Formula::Share(1)),
        Metric::higher("consistency", Formula::Share(2)),
        Metric::new("first_position_rate", Better::Neither, Formula::Ratio(3, 4)),
    ];
    of_ratings.into_iter().filter(|_| is_rated).chain(own).collect()
}
