//! The report of `optimize`: what was asked, what was chosen, and what that cost.

use std::collections::BTreeMap;

use hone_eval::task::Change;
use hone_graph::{Graph, WeightInfo};
use hone_models::{head_of, stays_float};
use hone_report::{FileRecord, Plot, Report, Series, Unit, number};
use hone_train::metric;
use serde_json::{Value, json};

use super::attempt::{Attempt, Ground, Training};
use super::{CHECKS, Goal, Job};
use crate::Result;
use crate::budget::{Choice, Planner};

fn matrices(graph: &Graph) -> impl Iterator<Item = &WeightInfo> {
    graph.weights.iter().filter(|weight| !stays_float(weight))
}

/// The values and the bytes of each kind of matrix.
fn tally<'a>(graph: &'a Graph, kind: impl Fn(&'a WeightInfo) -> &'a str) -> Vec<(&'a str, [f64; 2])> {
    let mut sums = BTreeMap::<_, [f64; 2]>::new();
    for weight in matrices(graph) {
        let [values, bytes] = sums.entry(kind(weight)).or_default();
        (*values, *bytes) = (*values + weight.shape.values() as f64, *bytes + weight.bytes() as f64);
    }
    sums.into_iter().collect()
}

fn bits([values, bytes]: [f64; 2]) -> f64 {
    8.0 * bytes / values
}

fn describe_types(graph: &Graph) -> String {
    let (mut formats, whole) = (tally(graph, |weight| weight.format.name()), tally(graph, |_| "")[0].1);
    formats.sort_by(|a, b| b.1[0].total_cmp(&a.1[0]));
    let shares = formats.iter().map(|(name, [values, _])| format!("{}% {name}", number(100.0 * values / whole[0], 2)));
    let mut roles = tally(graph, |weight| weight.name.rsplit('.').nth(1).unwrap_or_default());
    roles.sort_by(|a, b| bits(a.1).total_cmp(&bits(b.1)));
    let [fewest, most] = [roles[0], roles[roles.len() - 1]].map(|(role, sums)| format!("{role} ({:.1})", bits(sums)));
    let shares = Vec::from_iter(shares).join(", ");
    format!("It has {:.2} bits a weight: {shares}. The most went to {most}, and the fewest to {fewest}.", bits(whole))
}

fn add_training(
    report: &mut Report,
    Training { kl: [before, after], losses, share, seconds }: &Training,
    [tokens, distinct]: [usize; 2],
) {
    let outcome = if after < before { "so it was kept" } else { "so it was dropped" };
    report.method.push(format!(
        "Quantization-aware training read {tokens} tokens of a text of {distinct}, and took {seconds:.0} s. {:.0}% of its move took the held-out KL from {} to {}, {outcome}.",
        100.0 * share,
        number(*before, 3),
        number(*after, 3)
    ));
    report
        .metrics
        .insert("qat_kl_divergence".into(), metric("KL, before and after training", Unit::Nats, Some(*before), *after));
    let points = (1..).map(f64::from).zip(losses.iter().copied()).collect();
    let (series, title) =
        (vec![Series { name: "on its training text".into(), points }], "Quantization-aware training".into());
    report.plots.push(Plot { title, x_label: "step".into(), y_label: "KL divergence (nats)".into(), series });
}

fn add_budget(
    report: &mut Report,
    attempt: &Attempt,
    ground: &Ground<'_>,
    (planner, choice): (&mut Planner<'_>, &Choice),
) -> Result<()> {
    let (found, [context, streams]) = (attempt.found, planner.load);
    planner.learn_kl(choice, attempt.measured.divergence.kl);
    let (plots, nearby) = planner.frontier(&ground.findings, choice, found)?;
    report.plots.extend(plots);
    report.method.push(nearby);
    let place = planner.machine.as_ref().map_or(String::new(), |_| ", estimated there".into());
    let figures = [
        ("memory", format!("Memory for {streams} × {context} tokens"), Unit::Bytes, found.memory.map(|own| own as f64)),
        (
            "latency_ms",
            format!("First token after {} (ms){place}", planner.prompt_tokens),
            Unit::Number,
            found.latency.map(|own| 1e3 * own),
        ),
        (
            "estimated_decode_speed",
            format!("Decode (tokens/s){place}"),
            Unit::TokensPerSecond,
            found.speed.filter(|_| !place.is_empty()),
        ),
    ];
    report.metrics.extend(
        figures
            .into_iter()
            .filter_map(|(key, label, unit, value)| Some((key.into(), metric(&label, unit, None, value?)))),
    );
    report.method.extend(planner.machine.iter().map(|machine| {
        format!("Speeds for {machine} were not measured: they are this machine's, times the ratio of the two machines' kernel rates.")
    }));
    if attempt.number > 0 && planner.limits.kl.is_some() {
        report
            .method
            .push(format!("This is attempt {}; the earlier ones' held-out KL set its size.", attempt.number + 1));
    }
    let is_missed = planner.limits.check(found).iter().any(|check| !check.met);
    let settings = &mut report.provenance.settings;
    settings.insert("nearest".into(), is_missed.then(|| planner.limits.eased_to(found).as_options()).into());
    settings.insert("estimated_kl".into(), choice.kl.into());
    Ok(())
}

impl Job<'_> {
    pub(super) fn report(
        &self,
        attempt: &Attempt,
        ground: &Ground<'_>,
        planned: Option<(&mut Planner<'_>, &Choice)>,
        change: Option<Change>,
    ) -> Result<Report> {
        let Self { source, request, resources, .. } = *self;
        let (graph, mut notes) = (&attempt.model.graph, attempt.notes.clone());
        let goal = match &request.goal {
            Goal::Type(format) => {
                let others = matrices(graph)
                    .filter(|own| own.format != *format && !own.format.is_float() && Some(*own) != head_of(graph));
                let count = others.count();
                let note = format!(
                    "{count} matrices have rows that {format} does not divide, and got a type with shorter blocks."
                );
                notes.extend((count > 0).then_some(note));
                format!("as {format}")
            }
            Goal::Within(budget) if budget.has_limit() => {
                let limits = budget.limits().check(budget.limits()).into_iter().map(|check| check.limit);
                format!("within {}", Vec::from_iter(limits).join(", "))
            }
            Goal::Within(_) => "within the size of a Q4_K_M".into(),
        };
        let slow = matrices(graph).filter(|weight| weight.format.is_decoded_for_products()).count();
        let remedy = request.budget().map_or("", |_| "; a high enough --min-speed rules those out");
        notes.extend(
            (slow > 0).then(|| format!("{slow} matrices have types that are several times slower to run{remedy}.")),
        );
        let is_float = matrices(graph).all(|weight| weight.format.is_float());
        notes.extend(is_float.then(|| "The limits leave room for floats, so nothing is quantized. For a smaller and faster file, give --max-size, or --max-kl alone.".into()));
        let output = FileRecord { name: FileRecord::name_of(&request.output), ..FileRecord::of(&attempt.path)? };
        let title = format!("{} {goal}, by {}", source.name, request.method.name().to_uppercase());
        let mut report = attempt.measured.report(
            "optimize",
            title,
            &ground.texts,
            notes,
            self.record.provenance(source, output, resources),
        );
        report.method.push(describe_types(graph));
        planned.map(|planned| add_budget(&mut report, attempt, ground, planned)).transpose()?;
        let tokens =
            [request.amounts().training, ground.texts.training.as_ref().unwrap_or(&ground.texts.calibration).tokens()];
        attempt.training.iter().for_each(|own| add_training(&mut report, own, tokens));
        if let Some((Change { figure: (name, [before, after]), rows, .. }, gate)) = change.zip(request.task.as_ref()) {
            let label = format!("{name} on {rows} rows of {}", gate.task.name);
            report.metrics.insert(format!("task_{name}"), metric(&label, Unit::Share, Some(before), after));
        }
        for check in &attempt.checks {
            let (list, verdict) = if check.met { (&mut report.method, "Met") } else { (&mut report.notes, "NOT MET") };
            list.push(format!("{verdict}: {}; found {}.", check.limit, check.found));
        }
        let types = Value::from_iter(matrices(graph).map(|weight| (weight.name.clone(), weight.format.name())));
        report.provenance.settings.extend([(CHECKS.into(), json!(attempt.checks)), ("types".into(), types)]);
        Ok(report)
    }
}
