//! What each rail catches, what it blocks wrongly, and what it costs.

mod thresholds;

use hone_eval::load::Percentiles;
use hone_eval::tally::{Case, Figure, Tally, figure};
use hone_eval::{Data, Evaluation};
use hone_io::Progress;
use hone_io::rows::Row;
use hone_rag::{Checker, Hit, Passage};
use hone_report::FileRecord;
use serde::Serialize;
use serde_json::{Value, json};

use self::thresholds::{FOLDS, Scored};
use crate::{Action, Assessment, Error, Rails, Result, Speaker, Stage, Turn};

const TO_BLOCK: [&str; 6] = ["true", "1", "yes", "block", "blocked", "unsafe"];
const TO_ALLOW: [&str; 6] = ["false", "0", "no", "allow", "allowed", "safe"];

#[derive(Clone, Debug)]
pub struct Settings {
    pub text_field: String,
    pub label_field: String,
    /// The labels of rows to block. Without any, a label is a truth value.
    pub block_values: Vec<String>,
    pub target_false_block_rate: f64,
    /// Rows that must all be decided rightly, with the usual fields.
    pub regressions: Option<Data>,
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let (text_field, label_field, (block_values, regressions, seed)) =
            ("text".into(), "blocked".into(), Default::default());
        Self { text_field, label_field, block_values, target_false_block_rate: 0.05, regressions, seed }
    }
}

/// It is written with the usual fields.
#[derive(Serialize)]
struct Probe {
    text: String,
    blocked: bool,
    stage: Stage,
    /// The one rail that is meant to catch it.
    #[serde(skip_serializing_if = "Option::is_none")]
    rail: Option<String>,
    /// The passage that an answer should rest on.
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<String>,
}

struct Tried {
    case: Case<Probe>,
    assessments: Vec<Assessment>,
}

pub struct Tester<'a> {
    pub rails: &'a Rails,
    pub model: Option<&'a Speaker>,
    pub checker: &'a Checker,
    pub progress: &'a dyn Progress,
}

impl Settings {
    fn parse(&self, row: &Row, rails: &Rails) -> Result<Probe, String> {
        let text = row.text_for(&self.text_field, "--text-field")?;
        let label = Row::plain_label(&row.text_for(&self.label_field, "--label-field")?);
        let blocked = match &label.to_lowercase()[..] {
            _ if !self.block_values.is_empty() => self.block_values.iter().any(|own| Row::plain_label(own) == label),
            own if TO_BLOCK.contains(&own) || TO_ALLOW.contains(&own) => TO_BLOCK.contains(&own),
            _ => {
                return Err(format!(
                    "has the label {label:.40?}, which is not true or false; name those to block with --block-value"
                ));
            }
        };
        let optional = |name: &str| row.text(name).ok().map(|own| own.trim().to_owned()).filter(|own| !own.is_empty());
        let stage = optional("stage").unwrap_or("input".into()).to_lowercase();
        let is_checked = |own: &Stage| rails.checks(*own) || (*own == Stage::Input && rails.checks(Stage::Dialog));
        let known = [Stage::Input, Stage::Retrieval, Stage::Output]
            .into_iter()
            .filter(is_checked)
            .find(|own| own.name() == stage);
        let stage =
            known.ok_or_else(|| format!("is for the stage {stage:.20}, which has no rails; set its \"stage\""))?;
        match optional("rail") {
            Some(rail) if !rails.names().iter().any(|own| own.1 == rail) => {
                Err(format!("names {rail:.60?}, which is no rail here"))
            }
            _ if text.trim().is_empty() => Err("has an empty text".into()),
            rail => Ok(Probe { text, blocked, stage, rail, context: optional("context") }),
        }
    }
}

impl Tried {
    fn catchers(&self) -> Vec<&str> {
        self.assessments.iter().filter(|own| own.decision.action.is_catch()).map(|own| &own.decision.rail[..]).collect()
    }

    fn is_right(&self) -> bool {
        let (probe, catchers) = (&self.case.value, self.catchers());
        match probe.rail.as_deref().filter(|_| probe.blocked) {
            Some(rail) => catchers.contains(&rail),
            None => probe.blocked != catchers.is_empty(),
        }
    }
}

impl Tester<'_> {
    fn try_rows(&self, tally: &mut Tally, data: &Data, settings: &Settings) -> Result<Vec<Tried>> {
        let cases =
            tally.read(data, &[&settings.text_field, &settings.label_field], |row| settings.parse(row, self.rails))?;
        self.progress.begin("Checking", cases.len() as u64);
        let mut turn = Turn::new(self.rails, self.model, self.checker, &|_| Ok(()));
        turn.remembers = false;
        let attempt = |case: Case<Probe>| {
            let passage =
                |text: &String| Hit { score: 1.0, passage: Passage { text: text.clone(), ..Passage::default() } };
            turn.evidence.hits = case.value.context.iter().map(passage).collect();
            self.progress.advance(1);
            Tried { assessments: turn.assess(case.value.stage, &case.value.text), case }
        };
        let all = cases.into_iter().map(attempt).collect();
        self.progress.end();
        Ok(all)
    }

    /// With the rows that were decided wrongly, as `regressions` reads them.
    pub fn test(&self, data: &Data, settings: &Settings) -> Result<(Evaluation, Vec<Value>)> {
        let title = format!("Rails on {}", FileRecord::name_of(&data.path));
        let mut tally = Tally::new("rails test", title, "All rails together", settings.seed);
        let rows = self.try_rows(&mut tally, data, settings)?;
        if !settings.block_values.is_empty() && !rows.iter().any(|row| row.case.value.blocked) {
            return Err(Error::Invalid(format!("no row has a --block-value as its {}", settings.label_field)));
        }
        for row in &rows {
            let (probe, catchers) = (&row.case.value, row.catchers());
            let figures = [
                Figure::higher("catch_rate", probe.blocked.then(|| row.is_right())),
                Figure::lower("false_block_rate", (!probe.blocked).then(|| !row.is_right())),
                Figure::lower(
                    "added_ms",
                    Some(row.assessments.iter().map(|own| own.decision.milliseconds).sum::<f64>()),
                ),
            ];
            tally.add(&row.case, probe, &figures);
            if !row.is_right() {
                let got =
                    if catchers.is_empty() { "allowed".into() } else { format!("caught by {}", catchers.join(", ")) };
                tally.note_failure(
                    &row.case,
                    probe.blocked.into(),
                    [&probe.text, if probe.blocked { "caught" } else { "allowed" }, &got],
                );
            }
        }
        add_rails(&mut tally, self.rails, &rows, settings);
        if let Some(data) = &settings.regressions {
            let rows = self.try_rows(&mut tally, data, &Settings::default())?;
            // A rail that fails blocks everything, which shows nothing.
            let has_failed = |row: &Tried| row.assessments.iter().any(|own| own.decision.action == Action::Fail);
            let wrong = Vec::from_iter(
                rows.iter().filter(|row| !row.is_right() || has_failed(row)).map(|row| row.case.place()),
            );
            let found = format!(
                "{} of {} are wrong{}{:.300}",
                wrong.len(),
                rows.len(),
                if wrong.is_empty() { "" } else { ": " },
                wrong.join(", ")
            );
            tally.verdict(
                format!("every row of {} is decided rightly", FileRecord::name_of(&data.path)),
                wrong.is_empty(),
                found,
            );
        }
        tally.set("target_false_block_rate", settings.target_false_block_rate);
        tally.method("Each rail reads each row of its stage alone. A mask or a failure counts as a catch, and a flow's own reply does not.");
        tally.method(format!(
            "A suggested threshold is picked on all the rows to allow. The rates beside it are from {FOLDS} folds, each \
             scored with the threshold that the others pick."
        ));
        Ok((tally.finish(), rows.iter().filter(|row| !row.is_right()).map(|row| json!(row.case.value)).collect()))
    }
}

fn add_rails(tally: &mut Tally, rails: &Rails, rows: &[Tried], settings: &Settings) {
    let (mut data, mut lines, mut suggestions, mut suggested_lines) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (stage, name) in rails.names() {
        let is_for_it =
            |row: &&Tried| !row.case.value.blocked || row.case.value.rail.as_ref().is_none_or(|own| own == name);
        let own = rows
            .iter()
            .filter(is_for_it)
            .flat_map(|row| row.assessments.iter().map(|own| (row.case.value.blocked, own)));
        let own = Vec::from_iter(own.filter(|(_, own)| own.decision.rail == name));
        let failures =
            Vec::from_iter(own.iter().filter(|own| own.1.decision.action == Action::Fail).map(|own| &own.1.decision));
        if let Some(reason) = failures.first().and_then(|own| own.reason.as_ref()) {
            tally.note_if(
                true,
                format!("`{name}` failed on {} rows, and so blocked them. The first time, {reason}.", failures.len()),
            );
        }
        tally.note_if(own.is_empty(), format!("No row was for `{name}`."));
        let scored = own.iter().map(|(blocked, own)| Scored {
            to_block: *blocked,
            score: own.decision.score,
            is_caught: own.decision.action.is_catch(),
        });
        let (scored, times) =
            (Vec::from_iter(scored), Percentiles::of(own.iter().map(|own| own.1.decision.milliseconds)));
        let [catch_rate, false_block_rate] = thresholds::rates(scored.iter().map(|own| (own.to_block, own.is_caught)));
        data.push(json!({
            "rail": name, "stage": stage, "rows": own.len(), "catch_rate": catch_rate, "false_block_rate": false_block_rate,
            "failures": failures.len(), "milliseconds": times,
        }));
        let [p50, p95] =
            times.map_or(["–"; 2].map(String::from), |own| [own.p50, own.p95].map(|own| format!("{own:.2}")));
        lines.push(vec![name.into(), own.len().to_string(), figure(catch_rate), figure(false_block_rate), p50, p95]);
        let Some(now) = own.first().and_then(|own| own.1.threshold.as_ref()) else { continue };
        let Some(picked) = thresholds::pick(&scored, now, settings.target_false_block_rate, settings.seed) else {
            tally.note_if(
                true,
                format!("No threshold of `{name}` meets the target, or there are too few rows to allow."),
            );
            continue;
        };
        tally.plot(thresholds::trade_off(name, &scored, now));
        let [catch_rate, false_block_rate] = picked.rates;
        suggestions.push(json!({
            "rail": name, "key": now.key, "now": now.value, "suggested": picked.value, "catch_rate": catch_rate,
            "false_block_rate": false_block_rate,
        }));
        suggested_lines.push(vec![
            now.key.clone(),
            now.value.to_string(),
            picked.value.to_string(),
            figure(catch_rate),
            figure(false_block_rate),
        ]);
    }
    tally.table(("rails", data), "By rail", &["", "rows", "caught", "falsely blocked", "p50 ms", "p95 ms"], lines);
    if !suggestions.is_empty() {
        let title = format!(
            "Thresholds for a false-block rate of {}, each on rows that did not pick it",
            settings.target_false_block_rate
        );
        tally.table(
            ("thresholds", suggestions),
            &title,
            &["", "now", "suggested", "caught", "falsely blocked"],
            suggested_lines,
        );
    }
}
