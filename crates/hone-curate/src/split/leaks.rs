//! Whether existing parts share rows.

use std::path::Path;

use hone_engine::Resources;
use hone_io::rows::Unparsed;
use hone_report::{Output, Unit};
use serde_json::json;

use super::{DROPPED, PARTS, open, print_of};
use crate::curate::BATCH_ROWS;
use crate::duplicates::{Groups, Printer};
use crate::job::{Entry, Job, Spool, Terms, share_text};
use crate::words::Map;
use crate::{Error, Findings, MinHash, Result, Source};

const MOST_LISTED: usize = 1000;
const MOST_SHOWN: usize = 5;

/// Each path is a part, as is each file of a lone folder. A row leaks if an earlier part has one like it.
/// The work is kept beside `near`.
pub fn check_leaks(
    source: &Source,
    group_field: Option<&String>,
    minhash: MinHash,
    near: &Path,
    resources: Resources<'_>,
) -> Result<Findings> {
    let (mut source, columns) = (source.clone(), Vec::from_iter(group_field));
    if source.paths.len() == 1 {
        source.paths =
            open(&source, &columns)?.files().filter(|file| !file.ends_with(DROPPED)).map(Into::into).collect();
        let rank = |file: &Path| {
            PARTS
                .iter()
                .position(|part| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&part[..3])))
        };
        source.paths.sort_by_key(|file| rank(file).unwrap_or(PARTS.len()));
    }
    if source.paths.len() < 2 {
        return Err(Error::Usage(
            "--check compares parts: give two or more, the training part first, or their folder".into(),
        ));
    }
    let mut input = open(&source, &columns)?;
    let (mut part_of, mut part) = (Vec::new(), 0);
    for file in input.files() {
        // A folder's files follow each other, and a file that is given twice is two parts.
        part += usize::from(
            !part_of.is_empty() && (!source.paths[part].is_dir() || !file.starts_with(&source.paths[part])),
        );
        part_of.push(part);
    }
    let terms = Terms::new("data split --check", json!({"group_by": group_field, "minhash": minhash}));
    let (job, printer) =
        (Job::start(Some(&input), terms, &Output::file(near, &[], true)?, resources)?, Printer::for_parts(minhash));
    let entry = |row: Unparsed| match row
        .parse()
        .ok()
        .and_then(|record| print_of(record.row(), &source, group_field, &printer).ok())
    {
        Some(print) => Entry { print, ..Entry::default() },
        None => Entry { reason: "malformed".into(), ..Entry::default() },
    };
    let spool = Spool::fill(&job, &mut input, [BATCH_ROWS, printer.bytes()], |batch| Ok(job.map(batch, entry)))?;
    let mut groups = Groups::find(&job, &spool, &printer)?;
    // For each part: its rows, those that leak, and of those the exact copies.
    let (mut counts, mut start, mut listed, mut bad) = (vec![[0u64; 3]; source.paths.len()], 0, Vec::new(), 0);
    spool.each("Comparing the parts", |row| {
        let (own, first) = (&mut counts[part_of[row.file]], groups.first_of(row.number));
        start = if own[0] == 0 { row.number } else { start };
        let leaks = first < start;
        *own = [own[0] + 1, own[1] + u64::from(leaks), own[2] + u64::from(leaks && groups.is_exact(row.number))];
        bad += usize::from(row.reason.is_some());
        listed.extend((leaks && listed.len() < MOST_LISTED).then(|| (spool.source_of(&row), first)));
        Ok(())
    })?;
    let mut originals = Map::from_iter(listed.iter().map(|own| (own.1, String::new())));
    if !listed.is_empty() {
        spool.each("Naming the leaks", |row| {
            originals.get_mut(&row.number).into_iter().for_each(|own| *own = spool.source_of(&row));
            Ok(())
        })?;
    }
    let name = |part: usize| {
        part_of.iter().position(|&own| own == part).map_or(String::new(), |file| match source.paths[part].is_dir() {
            true => hone_report::FileRecord::name_of(&source.paths[part]),
            false => spool.file_names()[file].clone(),
        })
    };
    let (mut findings, leaks) =
        (job.findings("Leaks between parts".into()), counts.iter().map(|own| own[1]).sum::<u64>());
    findings.metric("leaks", "Rows that an earlier part has too", Unit::Number, None, leaks as f64);
    findings.facts(json!({
        "parts": Vec::from_iter(counts.iter().enumerate().map(|(part, [rows, leaks, exact])| json!({"name": name(part), "rows": rows, "leaks": leaks, "exact": exact}))),
        "leaks": Vec::from_iter(listed.iter().map(|(row, first)| json!({"source": row, "like": originals[first]}))),
    }));
    let row = |(part, &[rows, leaks, exact]): (usize, &[u64; 3])| {
        vec![name(part), rows.to_string(), leaks.to_string(), share_text(leaks, rows), exact.to_string()]
    };
    findings.table(&["Part", "rows", "leaks", "share", "exact"], counts.iter().enumerate().map(row));
    let pairs = Vec::from_iter(listed.iter().map(|(row, first)| format!("{row} goes with {}", originals[first])));
    findings.sheet.list("The first leaks", &pairs[..pairs.len().min(MOST_SHOWN)]);
    findings.sheet.page_only(|sheet| sheet.list("More", &pairs[pairs.len().min(MOST_SHOWN)..]));
    findings.method(format!("{minhash} Conversations with alike prompts count too."));
    if bad > 0 {
        findings.note(format!("{bad} rows could not be read, and were not compared."));
    }
    job.work.discard();
    Ok(findings)
}
