//! Tasks: questions with known answers, put to models under one or more prompts.

mod before_and_after;
mod extract;
mod file;
mod items;
mod marking;
mod templates;

pub use self::before_and_after::Change;
pub use self::file::Matching;
pub use self::templates::Templates;

use std::collections::HashSet;

use hone_io::rows::{FieldNames, PlainText, ReadOptions};
use regex::Regex;
use serde_json::{Value, json};

pub use self::file::Task;
use self::file::{Method, Part, Variant};
use self::items::{Item, USUAL_OPTION_TEMPLATE};
use self::marking::Mark;
use crate::data::{Origin, id_of};
use crate::evaluation::show::texts;
use crate::evaluation::{Cost, Run, Table};
use crate::scores::{Formula, Metric, Outcome, Scores};
use crate::{Bench, Data, Error, Evaluation, Gate, Result, Subject};

const IS_RIGHT: usize = 0;
const IS_RIGHT_BY_LENGTH: usize = 1;
const F1: usize = 2;
const IS_ANSWERED: usize = 3;
const SECTION: usize = 4;

struct Section<'a> {
    part: &'a Part,
    data: Data,
    items: Vec<(Origin, Item)>,
    examples: Vec<Item>,
    /// The places of the rows that its filter left out.
    left_out: HashSet<String>,
}

/// A task with its rows read and checked.
pub struct Exam<'a> {
    task: &'a Task,
    sections: Vec<Section<'a>>,
    /// One for each variant.
    patterns: Vec<Option<Regex>>,
    evaluation: Evaluation,
}

impl<'a> Section<'a> {
    fn read(
        part: &'a Part,
        task: &Task,
        templates: &Templates,
        data: &Data,
        evaluation: &mut Evaluation,
    ) -> Result<Self> {
        let shots = task.variants.iter().map(|variant| variant.shots).max().unwrap_or(0);
        let held_out = if part.examples.is_none() { shots } else { 0 };
        let limit = data.limit.map(|limit| limit.saturating_add(held_out));
        let data = Data { path: part.data.clone().unwrap_or_default(), limit, ..data.clone() };
        let usual = FieldNames::default().read_options(PlainText::Structured, false);
        let needs_usual = part.answer.is_none() || task.variants.iter().any(|variant| variant.template.is_none());
        let options = ReadOptions {
            wanted: [templates.variables(), if needs_usual { usual.wanted } else { Vec::new() }].concat(),
            ..ReadOptions::default()
        };
        let mut read = |data: &Data| {
            let (mut items, mut left_out) = (Vec::new(), HashSet::new());
            data.read(
                options.clone(),
                evaluation,
                |row| Item::of(row, part, &task.variants, templates),
                |origin, item| {
                    match item {
                        Some(item) => items.push((origin, item)),
                        None => drop(left_out.insert(origin.place)),
                    }
                    Ok(())
                },
            )?;
            Ok::<_, Error>((items, left_out))
        };
        let (mut items, left_out) = read(&data)?;
        let mut examples = match part.examples.clone().filter(|_| shots > 0) {
            Some(path) => read(&Data { path, skips_bad_rows: data.skips_bad_rows, ..Data::default() })?.0,
            None => items.drain(..shots.min(items.len())).collect(),
        };
        // An example that is also a question would give its answer away.
        let asked = |item: &Item| id_of(&(item.forms[0].question(), &item.choices));
        let scored: HashSet<_> = items.iter().filter(|_| shots > 0).map(|(_, item)| asked(item)).collect();
        examples.retain(|(_, example)| !scored.contains(&asked(example)));
        let name = part.name.as_ref().map_or("the task".into(), |name| format!("section {name}"));
        if items.is_empty() {
            return Err(Error::Invalid(format!(
                "{name} has no rows left to score, after any --limit, then its filter and its examples"
            )));
        }
        if examples.len() < shots {
            return Err(Error::Invalid(format!(
                "{name} needs {shots} examples that are not among its questions, and has {}",
                examples.len()
            )));
        }
        evaluation.note_if(
            held_out > 0,
            format!("The first {shots} rows of {name} served as examples, and no prompt was scored on them."),
        );
        Ok(Self {
            part,
            data,
            items,
            left_out,
            examples: examples.into_iter().take(shots).map(|(_, example)| example).collect(),
        })
    }

    /// With the number of replies that were cut off.
    fn sit(
        &self,
        subject: &Subject<'_>,
        (index, variant): (usize, &Variant),
        pattern: Option<&Regex>,
        bench: Bench<'_>,
        seed: u64,
    ) -> Result<(Vec<Mark>, Cost, usize)> {
        let examples: Vec<_> = self.examples[..variant.shots].iter().map(|example| &example.forms[index]).collect();
        let phase = self
            .part
            .name
            .iter()
            .fold(format!("{}, {}", subject.name, variant.label()), |phase, name| format!("{phase}, {name}"));
        let items = || self.items.iter().map(|(_, item)| item);
        if variant.method_for(self.part) == Method::Generation {
            let samples = variant.samples.unwrap_or(1);
            let questions: Vec<_> =
                items().flat_map(|item| item.forms[index].questions(&examples, variant, seed)).collect();
            let (answers, cost) = subject.answer_all(
                &questions,
                &|_| Ok(()),
                &|at| self.data.name_row(&self.items[at / samples].0),
                &phase,
                bench,
            )?;
            let marks = items()
                .zip(answers.chunks(samples))
                .map(|(item, replies)| item.mark_replies(replies, self.part, pattern));
            return Ok((marks.collect(), cost, answers.iter().filter(|answer| answer.was_cut_off).count()));
        }
        let options = items().enumerate().flat_map(|(row, item)| {
            item.forms[index].options(&item.choices, &examples, variant).into_iter().map(move |options| (row, options))
        });
        let (owners, options): (Vec<_>, Vec<_>) = options.unzip();
        let (found, cost) =
            subject.score_all(&options, &|at| self.data.name_row(&self.items[owners[at]].0), &phase, bench)?;
        let mut rest = &found[..];
        let marks = items()
            .zip(owners.chunk_by(|a, b| a == b))
            .map(|(item, own)| item.mark_likelihoods(rest.split_off(..own.len()).unwrap_or_default()));
        Ok((marks.collect(), cost, 0))
    }
}

impl<'a> Exam<'a> {
    /// The task names its own files; `data` gives the other settings.
    pub fn read(task: &'a Task, data: &Data, seed: u64) -> Result<Self> {
        let refuse = |problem: String| Error::Invalid(format!("{}: {problem}", task.record.name));
        let usual = USUAL_OPTION_TEMPLATE.to_owned();
        let sources = task
            .variants
            .iter()
            .flat_map(|one| [&one.template, &one.system, &one.example_answer, &one.option_template]);
        let expressions =
            task.sections.iter().flat_map(|part| [&part.filter, &part.choices, &part.answer, &part.select]);
        let templates = Templates::new(sources.flatten().chain([&usual]), expressions.flatten()).map_err(refuse)?;
        let patterns = task.variants.iter().map(|variant| variant.extract.as_deref().map(Regex::new).transpose());
        let patterns = patterns.collect::<Result<_, _>>().map_err(|error| refuse(format!("extract: {error}")))?;
        let mut evaluation = Evaluation::new("eval task", format!("The task {}", task.name), seed);
        evaluation.add_input(task.record.clone());
        let sections = task.sections.iter().map(|part| Section::read(part, task, &templates, data, &mut evaluation));
        let sections: Vec<_> = sections.collect::<Result<_>>()?;
        for Section { data, left_out, .. } in &sections {
            let is_unused = |place: &&String| {
                sections.iter().all(|other| other.data.path != data.path || other.left_out.contains(*place))
            };
            let (unused, name) =
                (left_out.iter().filter(is_unused).count(), hone_report::FileRecord::name_of(&data.path));
            evaluation.note_if(unused > 0, format!("{unused} rows of {name} pass no filter, and were not scored."));
        }
        Ok(Self { task, sections, patterns, evaluation })
    }

    fn metrics(&self, variant: &Variant) -> Vec<Metric> {
        let sections = &self.task.sections;
        let weighs = |part: &Part| variant.method_for(part) == Method::Likelihood;
        let weights: Vec<_> = sections.iter().map(|part| part.weight.unwrap_or(1.0)).collect();
        let basis = format!("the weights {weights:?}");
        let all = [
            (
                sections[0].name.is_some(),
                Metric::higher("score", Formula::Weighted { value: IS_RIGHT, section: SECTION, weights }).on(basis),
            ),
            (true, Metric::higher("accuracy", Formula::Share(IS_RIGHT))),
            (
                sections.iter().all(|part| weighs(part) && !part.asks_about_each_choice()),
                Metric::higher("accuracy_norm", Formula::Share(IS_RIGHT_BY_LENGTH)),
            ),
            (sections.iter().any(Part::is_multi_select), Metric::higher("f1", Formula::Mean(F1))),
            (!sections.iter().all(weighs), Metric::higher("answered", Formula::Share(IS_ANSWERED))),
        ];
        all.into_iter().filter(|(applies, _)| *applies).map(|(_, metric)| metric).collect()
    }

    /// Gives the evaluation, and a row for each question with every run's output.
    pub fn sit(mut self, subjects: &[Subject<'_>], bench: Bench<'_>) -> Result<(Evaluation, Vec<Value>)> {
        let task = self.task;
        if let Some((subject, variant)) = subjects
            .iter()
            .find(|subject| !subject.can_chat())
            .zip(task.variants.iter().find(|variant| variant.is_chat()))
        {
            return Err(Error::Usage(format!(
                "the prompt {} is a chat, but {} has no chat template; use one with chat = false",
                variant.name, subject.name
            )));
        }
        let items = self.sections.iter().flat_map(|section| &section.items);
        let mut outputs: Vec<_> = items.map(|(origin, item)| json!({"place": origin.place, "prompt": item.forms[0].question(), "reference": item.expected()})).collect();
        for subject in subjects {
            subject.record_in(&mut self.evaluation);
            for (index, variant) in task.variants.iter().enumerate() {
                let mut run = self.run(subject, (index, variant), bench, &mut outputs)?;
                self.add_sections(&mut run)?;
                self.evaluation.add_run(run);
                let run = self.evaluation.runs.last().expect("it was just added");
                if let Some(mark) = task.pass_mark {
                    let gate = Gate::at_least(format!("the pass mark of {mark}"), &run.metrics[0].name, mark);
                    self.evaluation.verdicts.push(gate.on_figures(&run.name, &run.figures())?);
                }
            }
        }
        self.evaluation.method.extend([
            "By likelihood, the choice with the highest log-probability after the prompt is taken; for accuracy_norm that \
             is divided by the choice's length in characters. Its tokens count the prompt once for each choice."
                .into(),
            "By generation, a reply in which no answer is found counts as wrong, and lowers `answered`.".into(),
        ]);
        Ok((self.evaluation, outputs))
    }

    fn run(
        &mut self,
        subject: &Subject<'_>,
        (index, variant): (usize, &Variant),
        bench: Bench<'_>,
        outputs: &mut [Value],
    ) -> Result<Run> {
        let (mut run, mut outputs) =
            (Run::new(format!("{} · {}", subject.name, variant.label()), self.metrics(variant)), outputs.iter_mut());
        let (column, mut cut_off) = (format!("output{}", self.evaluation.runs.len() + 1), 0);
        for (number, section) in self.sections.iter().enumerate() {
            let (marks, cost, cut) =
                section.sit(subject, (index, variant), self.patterns[index].as_ref(), bench, self.evaluation.seed)?;
            (run.cost, cut_off) =
                (Some(run.cost.take().map_or(cost.clone(), |before| before.and(cost))), cut_off + cut);
            for (((origin, item), mark), output) in section.items.iter().zip(marks).zip(outputs.by_ref()) {
                let place =
                    section.part.name.iter().fold(origin.place.clone(), |place, name| format!("{name}, {place}"));
                let origin = Origin { place, group: origin.group.clone() };
                if !mark.is_right {
                    run.note_failure(&origin, mark.badness, || {
                        [item.forms[index].question().into(), item.expected(), mark.output.clone()]
                    });
                }
                let values = vec![
                    mark.is_right.into(),
                    mark.is_right_by_length.into(),
                    mark.f1,
                    mark.is_answered.into(),
                    number as f64,
                ];
                run.outcomes.push(Outcome { id: item.id.clone(), origin, values });
                output[&column] = mark.output.into();
            }
        }
        let mut prompt = json!(variant);
        // So that a prompt that was edited under its old version shows.
        prompt["hash"] = id_of(variant).into();
        run.details.extend([("model".into(), subject.name.clone().into()), ("prompt".into(), prompt)]);
        self.evaluation.note_if(cut_off > 0, format!("{cut_off} replies of {} were cut off at max_tokens.", run.name));
        Ok(run)
    }

    fn add_sections(&mut self, run: &mut Run) -> Result<()> {
        let (metrics, mut entries, mut rows) =
            ([Metric::higher("accuracy", Formula::Share(IS_RIGHT))], Vec::new(), Vec::new());
        for (part, own) in
            self.task.sections.iter().zip(run.outcomes.chunk_by(|a, b| a.values[SECTION] == b.values[SECTION]))
        {
            let Some(name) = &part.name else { return Ok(()) };
            let (scores, weight) =
                (Scores::of(&metrics, &Vec::from_iter(own), self.evaluation.seed), part.weight.unwrap_or(1.0));
            let gate = part
                .pass_mark
                .map(|mark| Gate::at_least(format!("the pass mark of {mark} in {name}"), "accuracy", mark));
            let verdict =
                gate.map(|gate| gate.on_figures(&run.name, &[("accuracy", scores.get("accuracy"))])).transpose()?;
            let mut entry = json!(scores);
            (entry["name"], entry["weight"]) = (name.clone().into(), weight.into());
            (entry["pass_mark"], entry["passed"]) =
                (part.pass_mark.into(), verdict.as_ref().map(|verdict| verdict.passed).into());
            entries.push(entry);
            rows.push(
                [name.clone(), own.len().to_string(), weight.to_string()]
                    .into_iter()
                    .chain(scores.cells("accuracy"))
                    .collect(),
            );
            self.evaluation.verdicts.extend(verdict);
        }
        run.details.insert("sections".into(), entries.into());
        run.tables.push(Table {
            title: "By section".into(),
            headings: texts(["", "rows", "weight", "accuracy", "95% interval"]),
            rows,
        });
        Ok(())
    }
}
