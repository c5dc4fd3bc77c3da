//! Whether current traffic has moved from a reference: in its inputs, or in its scores while they are steady.

mod meanings;
mod sample;
mod shuffling;
mod signals;
mod watch;

use hone_engine::{Resources, TextModel};
use hone_report::{FORMAT_VERSION, FileRecord, Sheet};
use serde::Serialize;
use serde_json::json;

use self::meanings::Meanings;
pub use self::sample::{Observation, Scored};
use self::sample::{Reservoir, Sample};
use self::signals::{MIX, OF_INPUTS, SCORE, Signal, UNFAMILIAR};
pub use self::watch::{Reference, Watch};
use crate::evaluation::show::{add_provenance, add_verdicts, figure, texts};
use crate::scores::descending;
use crate::{Data, Evaluation, Gate, Result, Verdict};

pub const FEWEST_ROWS: usize = 20;
/// Time and memory grow with its square.
pub const MOST_ROWS: usize = 3000;
const EXAMPLES: usize = 10;

#[derive(Clone, Debug, Serialize)]
pub struct Settings {
    pub text_field: Option<String>,
    /// Higher is better.
    pub score_field: Option<String>,
    /// Of each side.
    pub most_rows: usize,
    /// Of all signals together.
    pub false_alarm_rate: f64,
    /// A signal that moves less of the traffic is no drift, however certain.
    pub least_share: f64,
    #[serde(skip)]
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            text_field: None,
            score_field: None,
            most_rows: 1000,
            false_alarm_rate: 0.002,
            least_share: 0.05,
            seed: 0,
        }
    }
}

/// Both sides, read and checked before any model is loaded.
pub struct Samples {
    sides: [Reservoir<Observation>; 2],
    /// By the name of their signal.
    scores: Vec<(&'static str, [Vec<Scored>; 2])>,
    settings: Settings,
    record: Evaluation,
}

pub struct Drift {
    signals: Vec<Signal>,
    /// The current rows that moved most, by the signal that is named.
    examples: (&'static str, Vec<Scored>),
    /// Of the reference and of the current file: in all, and in the sample.
    rows: [[usize; 2]; 2],
    record: Evaluation,
}

impl Samples {
    pub fn read(reference: &Data, current: &Data, settings: Settings, gates: &[Gate]) -> Result<Self> {
        let figures = ["drifted"].into_iter().chain(OF_INPUTS).chain(settings.score_field.as_ref().map(|_| SCORE));
        let figures = Vec::from_iter(figures.map(|name| (name, None)));
        gates.iter().try_for_each(|gate| gate.on_figures("", &figures).map(drop))?;
        let [before, now] = [reference, current].map(|own| FileRecord::name_of(&own.path));
        let mut record = Evaluation::new("drift", format!("Drift from {before} to {now}"), settings.seed);
        record.settings = json!(settings).as_object().cloned().unwrap_or_default();
        let reference = Sample::read(reference, &settings, settings.seed, &mut record)?;
        let current = Sample::read(current, &settings, !settings.seed, &mut record)?;
        let scores = Vec::from_iter(
            settings.score_field.as_ref().map(|_| (SCORE, [reference.scores.kept, current.scores.kept])),
        );
        Ok(Self { sides: [reference.texts, current.texts], scores, settings, record })
    }

    pub fn compare(self, embedder: &TextModel, resources: Resources<'_>) -> Result<Drift> {
        let Self { sides, scores, settings, mut record } = self;
        let rows = sides.each_ref().map(|own| [own.rows, own.kept.len()]);
        let all = Vec::from_iter(sides.into_iter().flat_map(|own| own.kept));
        let is_current = Vec::from_iter((0..all.len()).map(|at| at >= rows[0][1]));
        let inputs = Vec::from_iter(all.iter().map(|own| &own.text[..]));
        let vectors = embedder.embed_queries(&inputs, "Embedding", resources.progress)?.concat();
        let meanings = Meanings::of(&vectors, all.len(), resources.host);
        let signals = signals::measure(&all, &is_current, &meanings, &scores, &settings);
        let first = signals.iter().find(|own| own.drifted).map(|own| own.name);
        let valued =
            |values: Vec<f64>| Vec::from_iter(all.iter().zip(values).skip(rows[0][1]).map(|own| own.0.scored(own.1)));
        let (by, current, sign) = match scores.into_iter().find(|own| Some(own.0) == first) {
            Some((name, [_, now])) => (name, now, -1.0),
            None if first == Some(MIX) => (MIX, valued(meanings.crowding(&is_current)), 1.0),
            None => (UNFAMILIAR, valued(meanings.strangeness(&is_current)), 1.0),
        };
        let order = descending(current.iter().map(|own| sign * own.value));
        let examples = order.iter().take(EXAMPLES).map(|own| current[own.0].clone());
        record.set("embedder", &embedder.name);
        record.method.push(format!(
            "Each signal is a permutation test. Were both sides drawn independently from one source, at most {} of \
             comparisons would be called drift. A signal must also move {} of the current rows, less two standard errors.",
            settings.false_alarm_rate, settings.least_share
        ));
        let is_small = rows.iter().any(|own| own[1] < 100);
        record.note_if(is_small, "With under 100 rows on a side, only a large shift is found.");
        Ok(Drift { signals, examples: (by, examples.collect()), rows, record })
    }
}

impl Drift {
    /// Scores that fall beside inputs that moved need no other explanation.
    fn kind(&self) -> Option<&'static str> {
        self.signals
            .iter()
            .find(|own| own.drifted)
            .map(|own| if OF_INPUTS.contains(&own.name) { "data" } else { "concept" })
    }

    pub fn require(&mut self, gates: &[Gate]) -> Result<()> {
        let shares = self.signals.iter().map(|own| (own.name, Some(own.share)));
        let figures = Vec::from_iter(shares.chain([("drifted", Some(self.kind().is_some().into()))]));
        self.record.verdicts = gates.iter().map(|gate| gate.on_figures("current", &figures)).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn verdicts(&self) -> &[Verdict] {
        &self.record.verdicts
    }

    pub fn to_json(&self) -> String {
        format!("{:#}\n", self.to_value())
    }

    pub fn to_value(&self) -> serde_json::Value {
        let (record, [reference, current]) =
            (&self.record, self.rows.map(|[rows, sampled]| json!({"rows": rows, "sampled": sampled})));
        json!({
            "format_version": FORMAT_VERSION,
            "command": record.command,
            "title": record.title,
            "drifted": self.kind().is_some(),
            "kind": self.kind(),
            "reference": reference,
            "current": current,
            "skipped_rows": record.skipped_rows,
            "signals": self.signals,
            "examples_by": self.examples.0,
            "examples": self.examples.1,
            "passed": (!record.verdicts.is_empty()).then(|| record.verdicts.iter().all(|own| own.passed)),
            "gates": record.verdicts,
            "notes": record.notes,
            "method": record.method,
            "provenance": record.provenance(),
        })
    }

    pub fn sheet(&self) -> Sheet {
        let (mut sheet, [[all_before, before], [all_now, now]]) = (Sheet::new(&self.record.title), self.rows);
        sheet.heading(match self.kind() {
            Some("concept") => "Concept drift: scores have fallen, and no shift in the inputs was found",
            Some(_) => "Data drift: the inputs have shifted",
            None => "No drift was found",
        });
        sheet.sentence(format!("{now} of {all_now} current rows, against {before} of the reference's {all_before}."));
        let row = |own: &Signal| {
            let (verdict, share) = (if own.drifted { "DRIFTED" } else { "no" }, format!("{:.1}%", 100.0 * own.share));
            texts([own.name, verdict, &share, &figure(Some(own.p_value)), &own.summary])
        };
        sheet.texts(texts(["signal", "drift", "moved, at least", "p", ""]), self.signals.iter().map(row).collect());
        let add_examples = |sheet: &mut Sheet| {
            let row = |own: &Scored| texts([&own.place, &figure(Some(own.value)), &own.text]);
            sheet.heading("The current rows that moved most");
            sheet.texts(texts(["row", self.examples.0, "text"]), self.examples.1.iter().map(row).collect());
        };
        if self.kind().is_some() {
            add_examples(&mut sheet)
        } else {
            sheet.page_only(add_examples)
        }
        add_verdicts(&mut sheet, &self.record.verdicts);
        sheet.list("Notes", &self.record.notes);
        sheet.page_only(|sheet| {
            sheet.list("Method", &self.record.method);
            add_provenance(sheet, &self.record.provenance());
        });
        sheet
    }
}
