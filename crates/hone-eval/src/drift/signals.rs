//! The ways in which two sets of texts may differ, each put to the same test.

use hone_curate::Language;
use hone_report::number;
use serde::Serialize;

use super::Settings;
use super::meanings::Meanings;
use super::sample::{Observation, Scored};
use super::shuffling::{Excess, test};

pub(super) const UNFAMILIAR: &str = "unfamiliar";
pub(super) const MIX: &str = "mix";
pub(super) const SCORE: &str = "score";
pub(super) const GOLDEN: &str = "golden";
pub(super) const OF_INPUTS: [&str; 4] = [UNFAMILIAR, MIX, "length", "language"];

#[derive(Serialize)]
pub(super) struct Signal {
    pub name: &'static str,
    pub drifted: bool,
    pub p_value: f64,
    /// The least share of the current rows that has moved.
    pub share: f64,
    pub summary: String,
}

/// Of the reference's values and the current ones.
fn means(values: &[f64], is_current: &[bool]) -> [f64; 2] {
    [false, true].map(|side| {
        let own = values.iter().zip(is_current).filter(|own| *own.1 == side).map(|own| *own.0);
        own.clone().sum::<f64>() / own.count() as f64
    })
}

fn change(what: &str, values: &[f64], is_current: &[bool]) -> String {
    let [before, now] = means(values, is_current).map(|mean| number(mean, 3));
    format!("{what}: {before}, now {now}")
}

fn higher(values: &[f64], is_current: &[bool]) -> Excess {
    Excess::of(values.iter().copied(), is_current)
}

fn lower(values: &[f64], is_current: &[bool]) -> Excess {
    Excess::of(values.iter().map(|value| -value), is_current)
}

/// Each language that is found, with a 1 for each text in it.
fn languages(all: &[Observation]) -> Vec<(Language, Vec<f64>)> {
    let mut found = Vec::from_iter(all.iter().filter_map(|own| own.language));
    found.sort_by_key(|own| own.name());
    found.dedup();
    found
        .into_iter()
        .map(|kind| (kind, all.iter().map(|own| f64::from(own.language == Some(kind))).collect()))
        .collect()
}

pub(super) fn measure(
    all: &[Observation],
    is_current: &[bool],
    meanings: &Meanings<'_>,
    scores: &[(&'static str, [Vec<Scored>; 2])],
    settings: &Settings,
) -> Vec<Signal> {
    let level = settings.false_alarm_rate / (OF_INPUTS.len() + scores.len()) as f64;
    let signal = |name, is_current: &[bool], summary, excess: &dyn Fn(&[bool]) -> Excess| {
        let (Excess { least_share: share, .. }, p_value) = test(is_current, level, settings.seed, excess);
        Signal { name, drifted: p_value <= level && share >= settings.least_share, p_value, share, summary }
    };
    let strangeness = change("mean distance from the reference", &meanings.strangeness(is_current), is_current);
    let crowding = change("share of current texts around a text", &meanings.crowding(is_current), is_current);
    let (lengths, languages) = (Vec::from_iter(all.iter().map(|own| own.characters as f64)), languages(all));
    let gain = |marks: &[f64]| means(marks, is_current).into_iter().reduce(|before, now| now - before).unwrap_or(0.0);
    let language = languages.iter().max_by(|a, b| gain(&a.1).total_cmp(&gain(&b.1))).map_or_else(
        || "no text is long enough to tell".into(),
        |(language, marks)| change(&format!("share clearly in {}", language.name()), marks, is_current),
    );
    let mut signals = vec![
        signal(UNFAMILIAR, is_current, strangeness, &|dealt| higher(&meanings.strangeness(dealt), dealt)),
        signal(MIX, is_current, crowding, &|dealt| higher(&meanings.crowding(dealt), dealt)),
        signal(OF_INPUTS[2], is_current, change("mean characters", &lengths, is_current), &|dealt| {
            higher(&lengths, dealt).or(lower(&lengths, dealt))
        }),
        signal(OF_INPUTS[3], is_current, language, &|dealt| {
            languages.iter().map(|own| higher(&own.1, dealt)).fold(Excess::default(), Excess::or)
        }),
    ];
    for (name, [before, now]) in scores {
        let values = Vec::from_iter(before.iter().chain(now).map(|own| own.value));
        let sides = Vec::from_iter((0..values.len()).map(|at| at >= before.len()));
        signals.push(signal(name, &sides, change("mean score", &values, &sides), &|dealt| lower(&values, dealt)));
    }
    signals
}
