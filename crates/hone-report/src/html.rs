//! The report as a page.

use hone_io::bytes_text;

use crate::text::METRIC_HEADINGS;
use crate::{FileRecord, Metric, Page, Provenance, Report};

pub(crate) fn add_provenance(page: &mut Page, provenance: &Provenance) {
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
    // A job on data may have no model and no output.
    let (facts, files) =
        (facts.into_iter().filter(|fact| !fact.1.is_empty()), files.filter(|file| !file[1].is_empty()));
    page.heading("Provenance");
    page.table("facts", ["setting", "value"], facts.map(|(key, value)| [key.into(), value]).chain(settings));
    page.table("files", ["", "file", "size", "SHA-256"], files);
}

impl Report {
    pub fn to_html(&self) -> String {
        let mut page = Page::new(&self.title);
        page.table("metrics", METRIC_HEADINGS, self.metrics.values().map(Metric::cells));
        page.list("Notes", &self.notes);
        self.plots.iter().for_each(|plot| page.plot(plot));
        page.list("Method", &self.method);
        add_provenance(&mut page, &self.provenance);
        page.finish()
    }
}
