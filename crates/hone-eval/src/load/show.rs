//! A load test as JSON, as a page with plots, and as terminal text.

use hone_report::{Page, Plot, Series, number, table};
use serde::Serialize;

use super::{Level, Percentiles, Target, Targets};

/// Raised when a field changes its meaning or goes.
const FORMAT_VERSION: u32 = 1;
const HEADINGS: [&str; 9] =
    ["load", "done", "failed", "requests/s", "good/s", "tokens/s", "first token, ms", "each token, ms", "whole, ms"];
/// With fewer, the 99th percentile is simply the slowest.
const ENOUGH_REQUESTS: usize = 100;

#[derive(Serialize)]
pub struct LoadReport {
    format_version: u32,
    hone_version: &'static str,
    created: String,
    url: String,
    model: String,
    targets: Targets,
    pub levels: Vec<Level>,
    notes: Vec<String>,
}

fn row(level: &Level) -> [String; 9] {
    let times = |times: Option<Percentiles>| {
        times.map_or("–".into(), |times| {
            [times.p50, times.p95, times.p99].map(|time| number(1e3 * time, 3)).join(" / ")
        })
    };
    [
        level.arrivals.to_string(),
        level.succeeded.to_string(),
        level.failed.to_string(),
        number(level.requests_per_second, 3),
        level.goodput.map_or("–".into(), |rate| number(rate, 3)),
        number(level.output_tokens_per_second, 3),
        times(level.time_to_first_token),
        times(level.time_per_output_token),
        times(level.latency),
    ]
}

impl LoadReport {
    pub fn new(target: &Target, targets: Targets, levels: Vec<Level>, mut notes: Vec<String>) -> Self {
        notes.insert(
            0,
            "Times are p50 / p95 / p99 of the requests that succeeded; tokens/s counts output tokens.".into(),
        );
        if let Some((level, output)) = levels.iter().find_map(|level| Some((level, level.mean_output_tokens?))) {
            let prompt =
                level.mean_prompt_tokens.map_or("an unknown number of".into(), |tokens| format!("{tokens:.0}"));
            notes.push(format!("A request had {prompt} prompt tokens and {output:.0} output tokens, on average."));
        }
        if levels.iter().any(|level| level.succeeded < ENOUGH_REQUESTS) {
            notes.push(format!("With under {ENOUGH_REQUESTS} requests in a row, p99 is simply the slowest."));
        }
        for level in &levels {
            notes.extend(
                level
                    .errors
                    .iter()
                    .take(5)
                    .map(|(reason, count)| format!("At {}, {count} failed: {reason}", level.arrivals)),
            );
        }
        // A password in the address must not end up in a report.
        let url = target.client.url();
        let (hone_version, created, model) = (hone_report::HONE_VERSION, hone_report::now(), target.model.clone());
        Self { format_version: FORMAT_VERSION, hone_version, created, url, model, targets, levels, notes }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("plain data") + "\n"
    }

    pub fn to_text(&self) -> String {
        let rows: Vec<_> = self.levels.iter().map(row).collect();
        format!("{} at {}\n\n{}\n{}\n", self.model, self.url, table(HEADINGS, 1, &rows), self.notes.join("\n"))
    }

    fn plot(&self, what: &str, times: fn(&Level) -> Option<Percentiles>) -> Plot {
        let series = |name: &str, pick: fn(Percentiles) -> f64| {
            let points = self
                .levels
                .iter()
                .filter_map(|level| Some((level.output_tokens_per_second, 1e3 * pick(times(level)?))));
            Series { name: name.into(), points: points.collect() }
        };
        Plot {
            title: format!("{what} against throughput"),
            x_label: "Output tokens a second".into(),
            y_label: "Milliseconds".into(),
            series: vec![
                series("p50", |times| times.p50),
                series("p95", |times| times.p95),
                series("p99", |times| times.p99),
            ],
        }
    }

    pub fn to_html(&self) -> String {
        let mut page = Page::new(&format!("{} under load, at {}", self.model, self.url));
        page.table("figures", HEADINGS, self.levels.iter().map(row));
        page.plot(&self.plot("Latency", |level| level.latency));
        page.plot(&self.plot("Time to first token", |level| level.time_to_first_token));
        page.plot(&self.plot("Time for each token", |level| level.time_per_output_token));
        page.list("Notes", &self.notes);
        page.finish()
    }
}
