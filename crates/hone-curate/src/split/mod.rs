//! Train, validation and test parts that share no near-duplicates.

mod deal;
mod layout;
mod leaks;

use std::path::Path;

use hone_engine::Resources;
use hone_io::IoContext;
use hone_io::rows::{PlainText, Row, Unparsed};
use hone_report::{FileRecord, Output, Unit};
use serde::Serialize;
use serde_json::{Value, json};

use self::deal::{Copies, Counts, Member, deal};
pub use self::layout::{Layout, convert};
pub use self::leaks::check_leaks;
use crate::curate::{BATCH_ROWS, content_of};
use crate::duplicates::{Groups, Printer};
use crate::job::{Dropped, Entry, Input, Job, Sink, Spool, Terms, counted, share_text};
use crate::texts::Content;
use crate::words::Map;
use crate::{Destination, Error, Findings, MinHash, Result, Source};

const PARTS: [&str; 3] = ["train", "validation", "test"];
const DROPPED: &str = "dropped.jsonl";
const MAX_CLASSES: usize = 100_000;
const SHOWN_CLASSES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Balance {
    /// Rows of the smaller classes are repeated.
    Up,
    /// Rows of the larger classes are dropped.
    Down,
}

#[derive(Default)]
pub struct Splitting {
    pub source: Source,
    /// A folder.
    pub destination: Destination,
    /// They sum to one.
    pub shares: [f64; 3],
    pub class_field: Option<String>,
    pub group_field: Option<String>,
    pub balance: Option<Balance>,
    pub layout: Option<Layout>,
    /// The parts' ending, such as `jsonl`.
    pub ending: String,
    pub minhash: MinHash,
    pub seed: u64,
}

/// A row of no known shape is compared by all its values.
fn compared(row: &Row, source: &Source) -> Result<Content, String> {
    content_of(row, source).or_else(|problem| {
        match source.fields == Default::default() && row.first_of(&hone_io::rows::FieldNames::usual()).is_none() {
            true => {
                let texts = row.fields.values().filter_map(Value::as_str).filter(|text| text.contains(' '));
                Ok(Content::of(hone_io::rows::Example::Text(Vec::from_iter(texts).join("\n\n"))))
            }
            false => Err(problem),
        }
    })
}

/// What puts a row with others. A row without a text or a group stands alone.
fn print_of(row: &Row, source: &Source, group_field: Option<&String>, printer: &Printer) -> Result<Vec<u8>, String> {
    let (mut content, group) = (compared(row, source)?, group_field.map(|name| row.label(name)).transpose()?);
    if content.text.trim().is_empty() {
        content.system = format!("{:?}", row.fields);
    }
    Ok(printer.print(&content, group.as_deref().filter(|own| !own.is_empty())))
}

fn open(source: &Source, columns: &[&String]) -> Result<Input> {
    let input = Input::open(source, PlainText::Lines, columns)?;
    input.sample(|row| compared(row, source))?;
    columns.iter().try_for_each(|name| input.sample(|row| row.label(name)).map(drop))?;
    if input.sample(|row| content_of(row, source)).is_err() {
        tracing::warn!("the rows have no known shape, so they are compared by all their texts; --text-field names one");
    }
    Ok(input)
}

/// Where the rows go.
struct Dealt {
    parts: Vec<u8>,
    classes: Map<String, u32>,
    counts: Counts,
    /// Rows that share a group with an earlier one, and the size of the largest group.
    tied: usize,
    largest: usize,
}

impl Splitting {
    fn entry(&self, row: Unparsed, printer: &Printer) -> Entry {
        let record = match row.parse() {
            Ok(record) => record,
            Err(spoilt) => return Entry::spoilt(spoilt),
        };
        let label = self.class_field.as_ref().map_or(Ok(String::new()), |name| record.row().label(name));
        match label
            .and_then(|label| Ok((label, print_of(record.row(), &self.source, self.group_field.as_ref(), printer)?)))
        {
            Ok((label, print)) => Entry { label, print, ..Layout::entry(self.layout, record, &self.source.fields) },
            Err(problem) => Entry::unusable(problem, record),
        }
    }

    fn deal(&self, spool: &Spool<'_>, mut groups: Groups) -> Result<Dealt> {
        hone_io::machine::require_memory("splitting", 30 * spool.rows as u64, "take the files in parts")?;
        let (mut members, mut classes) = (Vec::new(), Map::default());
        spool.each("Dealing rows out", |row| {
            if row.reason.is_none() {
                let next = classes.len() as u32;
                let class = *classes.entry(row.label()).or_insert(next);
                members.push(Member { group: groups.first_of(row.number) as u32, class, row: row.number as u32 });
            }
            let too_many = || {
                Error::Usage(format!(
                    "--stratify has over {MAX_CLASSES} classes; to keep rows together, use --group-by"
                ))
            };
            if classes.len() > MAX_CLASSES { Err(too_many()) } else { Ok(()) }
        })?;
        let mut parts = vec![0; spool.rows];
        let counts =
            deal(&mut members, classes.len(), self.shares, self.seed, |row, part| parts[row as usize] = part as u8);
        let sizes = || members.chunk_by(|a, b| a.group == b.group).map(<[_]>::len);
        if let Some(part) = (0..3).find(|&part| self.shares[part] > 0.0 && counts.iter().all(|own| own[part] == 0)) {
            let (rows, groups, part) = (members.len(), sizes().count(), PARTS[part]);
            let remedy = "give more rows or other --shares, or raise --similarity";
            return Err(Error::Invalid(format!(
                "the {part} part would be empty: {rows} usable rows form {groups} groups that must stay whole; {remedy}"
            )));
        }
        Ok(Dealt { parts, classes, counts, tied: members.len() - sizes().count(), largest: sizes().max().unwrap_or(0) })
    }

    fn describe(&self, dealt: &Dealt, written: [u64; 3], findings: &mut Findings) {
        let totals = [0, 1, 2].map(|part| dealt.counts.iter().map(|own| own[part]).sum::<u64>());
        let all = totals.iter().sum();
        let row = |part: usize| {
            vec![PARTS[part].into(), totals[part].to_string(), share_text(totals[part], all), written[part].to_string()]
        };
        findings.table(&["Part", "rows", "share", "written"], (0..3).filter(|&part| totals[part] > 0).map(row));
        for (name, count) in PARTS.into_iter().zip(written) {
            findings.metric(name, &format!("Rows in {name}"), Unit::Number, None, count as f64);
        }
        findings.sheet.sentence(format!(
            "{} stayed with an earlier one that is alike or of the same group.",
            counted(dealt.tied as u64, "row")
        ));
        if (0..3).any(|part| (totals[part] as f64 - self.shares[part] * all as f64).abs() > 0.02 * all as f64 + 1.0) {
            findings.note(format!(
                "The shares are not quite as asked, since groups stay whole. The largest has {} rows.",
                dealt.largest
            ));
        }
        if self.class_field.is_some() {
            let mut classes =
                Vec::from_iter(dealt.classes.iter().map(|(name, &class)| (name, dealt.counts[class as usize])));
            classes.sort();
            findings
                .facts(json!({"classes": Value::from_iter(classes.iter().map(|(name, own)| (&name[..], json!(own))))}));
            let rows = classes
                .iter()
                .take(SHOWN_CLASSES)
                .map(|(name, own)| [name.to_string()].into_iter().chain(own.map(|own| own.to_string())).collect());
            findings.sheet.page_only(|sheet| {
                sheet.figures(["Class"].into_iter().chain(PARTS).map(Into::into).collect(), rows.collect())
            });
            if let lacking @ 1.. =
                classes.iter().filter(|own| (0..3).any(|part| self.shares[part] > 0.0 && own.1[part] == 0)).count()
            {
                findings.note(format!(
                    "{lacking} of {} classes have too few rows or groups to be in every part.",
                    classes.len()
                ));
            }
        }
        if self.balance == Some(Balance::Up) {
            findings
                .note("The training part repeats rows, so validate on the validation part, and not on a share of it.");
        }
        findings.method(format!("{} Conversations with alike prompts stay together too.", self.minhash));
    }
}

pub fn split(splitting: &Splitting, resources: Resources<'_>) -> Result<Findings> {
    let Splitting { source, destination, shares, class_field, group_field, balance, layout, ending, minhash, seed } =
        splitting;
    let mut input = open(source, &Vec::from_iter(class_field.iter().chain(group_field)))?;
    layout.iter().try_for_each(|layout| layout.check(&input))?;
    let names = PARTS.map(|part| format!("{part}.{ending}"));
    let kind = destination.kind(Path::new(&names[0]), &input)?;
    let output = Output::folder(&destination.path, &Vec::from_iter(input.files()), destination.overwrites)?;
    let settings = json!({"shares": shares, "stratify": class_field, "group_by": group_field, "rebalance": balance, "layout": layout, "minhash": minhash});
    let job =
        Job::start(Some(&input), Terms { seed: *seed, ..Terms::new("data split", settings) }, &output, resources)?;
    let printer = Printer::for_parts(*minhash);
    let spool = Spool::fill(&job, &mut input, [BATCH_ROWS, printer.bytes()], |batch| {
        Ok(job.map(batch, |row| splitting.entry(row, &printer)))
    })?;
    let dealt = match splitting.deal(&spool, Groups::find(&job, &spool, &printer)?) {
        // The same command would only fail again, so there is nothing to resume.
        Err(error @ (Error::Usage(_) | Error::Invalid(_))) => {
            job.work.discard();
            return Err(error);
        }
        dealt => dealt?,
    };

    let draft = output.draft_in(&job.work);
    std::fs::create_dir_all(&draft).doing("create", &draft)?;
    let create =
        |(name, &share): (&String, &f64)| (share > 0.0).then(|| Sink::create(&draft.join(name), kind)).transpose();
    let (mut sinks, mut dropped) =
        (names.iter().zip(shares).map(create).collect::<Result<Vec<_>>>()?, Dropped::create(&draft.join(DROPPED))?);
    let sizes = || dealt.counts.iter().map(|own| own[0]);
    let even =
        balance.and_then(|own| if own == Balance::Up { sizes().max() } else { sizes().filter(|&size| size > 0).min() });
    let mut copies = Vec::from_iter(sizes().map(|have| Copies::new(have, even.unwrap_or(have))));
    let (mut rng, mut repeated) = (fastrand::Rng::with_seed(*seed), 0);
    spool.each("Writing", |row| {
        let part = dealt.parts[row.number] as usize;
        let Some(sink) = sinks[part].as_mut().filter(|_| row.reason.is_none()) else {
            return dropped.write(&spool, &row, None);
        };
        let count = if part == 0 { copies[dealt.classes[&row.label()] as usize].next(&mut rng) } else { 1 };
        repeated += count.saturating_sub(1);
        if count == 0 {
            dropped.write(&spool, &row, Some(("rebalanced", Value::Null)))
        } else {
            (0..count).try_for_each(|_| sink.write(row.json))
        }
    })?;
    let written = [0, 1, 2].map(|part| sinks[part].as_ref().map_or(0, |sink| sink.rows));
    let guarded = sinks.into_iter().flatten().map(|sink| sink.finish(destination, &job)).sum::<Result<u64>>()?;
    let mut findings = job.findings(format!("{}, split", input.name()));
    dropped.finish(&mut findings, spool.rows, Path::new(DROPPED))?;
    if draft.join(DROPPED).metadata().is_ok_and(|facts| facts.len() == 0) {
        std::fs::remove_file(draft.join(DROPPED)).doing("remove", &draft)?;
        findings.facts(json!({"dropped_file": null}));
    }
    let files = names
        .iter()
        .zip(written)
        .filter(|own| own.1 > 0)
        .map(|own| FileRecord::of(&draft.join(own.0)))
        .collect::<Result<Vec<_>, _>>()?;
    findings.facts(json!({"rows_repeated": repeated, "parts": files}));
    findings.report.provenance.output = files[0].clone();
    splitting.describe(&dealt, written, &mut findings);
    findings.note_guarded(guarded);
    job.publish(&output, findings, destination.overwrites)
}
