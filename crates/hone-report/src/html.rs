//! The report as one page with no scripts and no outside resources.

use hone_io::bytes_text;

use crate::text::METRIC_HEADINGS;
use crate::{FileRecord, Metric, Plot, Provenance, Report};

const STYLE: &str = include_str!("report.css");

pub(crate) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

fn each_in(tag: &str, texts: &[impl AsRef<str>]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", escape(text.as_ref()))).collect()
}

fn table<const N: usize>(class: &str, headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: String = rows.map(|row| format!("<tr>{}</tr>\n", each_in("td", &row))).collect();
    format!("<table class=\"{class}\">\n<tr>{}</tr>\n{rows}</table>\n", each_in("th", &headings))
}

fn list(heading: &str, items: &[String]) -> String {
    if items.is_empty() { String::new() } else { format!("<h2>{heading}</h2>\n<ul>{}</ul>\n", each_in("li", items)) }
}

fn provenance(provenance: &Provenance) -> String {
    let Provenance { hone_version, created, machine, parent_model, parent_revision, seed, seconds, .. } = provenance;
    let facts = [
        (
            "parent model",
            parent_revision.iter().fold(parent_model.clone(), |name, commit| format!("{name} at {commit}")),
        ),
        ("made", format!("{created}, by hone {hone_version}, in {seconds:.0} s")),
        ("machine", machine.clone()),
        ("seed", seed.to_string()),
    ];
    let settings = provenance.settings.iter().filter(|(_, value)| !value.is_null());
    let settings =
        settings.map(|(key, value)| [key.replace('_', " "), value.as_str().map_or(value.to_string(), Into::into)]);
    let file =
        |role: &str, file: &FileRecord| [role.into(), file.name.clone(), bytes_text(file.bytes), file.sha256.clone()];
    let files = provenance.inputs.iter().map(|input| file("input", input)).chain([file("output", &provenance.output)]);
    let facts =
        table("facts", ["setting", "value"], facts.into_iter().map(|(key, value)| [key.into(), value]).chain(settings));
    format!("<h2>Provenance</h2>\n{facts}{}", table("files", ["", "file", "size", "SHA-256"], files))
}

impl Report {
    pub fn to_html(&self) -> String {
        let title = escape(&self.title);
        let body = [
            table("metrics", METRIC_HEADINGS, self.metrics.values().map(Metric::cells)),
            list("Notes", &self.notes),
            self.plots.iter().map(Plot::to_html).collect(),
            list("Method", &self.method),
            provenance(&self.provenance),
        ];
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<style>\n{STYLE}</style>\n<h1>{title}</h1>\n{}</html>\n",
            body.concat()
        )
    }
}
