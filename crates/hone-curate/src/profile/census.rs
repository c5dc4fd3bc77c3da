//! Adds up what the rows have, and lays it out.

use hone_report::{Plot, Series, Unit, preview};
use serde_json::{Value, json};

use super::Seen;
use super::map::Sampled;
use super::spread::{Lengths, Vocabulary};
use crate::duplicates::Groups;
use crate::job::{Spool, Stored, Tally, counted, share_text};
use crate::pii;
use crate::words::{Grams, Map};
use crate::{Findings, MinHash};

const MOST_LABELS: usize = 10_000;
const SHOWN: usize = 20;
/// A model reads no more of a row for the map.
const SAMPLED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Census {
    characters: Lengths,
    words: Lengths,
    tokens: Lengths,
    vocabulary: Vocabulary,
    labels: Tally,
    /// How each label is shown.
    label_names: Map<String, String>,
    faults: Tally,
    bad_rows: Vec<String>,
    pub sampled: Vec<Sampled>,
    sample_size: usize,
    distinct: usize,
    rng: Option<fastrand::Rng>,
}

impl Census {
    pub(super) fn new(sample_size: usize, seed: u64) -> Self {
        Self { sample_size, rng: (sample_size > 0).then(|| fastrand::Rng::with_seed(seed)), ..Self::default() }
    }

    pub(super) fn add(&mut self, spool: &Spool<'_>, row: &Stored<'_>, groups: &mut Groups) -> serde_json::Result<()> {
        if let Some(reason) = row.reason {
            self.faults.add(reason, 1);
            if reason != "empty" && self.bad_rows.len() < SHOWN / 4 {
                self.bad_rows.push(format!("{} {}", spool.source_of(row), serde_json::from_str::<String>(row.json)?));
            }
            return Ok(());
        }
        let Seen { text, public, tokens, label } = serde_json::from_str(row.json)?;
        self.characters.add(text.chars().count() as u64);
        let words = self.vocabulary.add(public.as_ref().unwrap_or(&text));
        self.words.add(public.map_or(words, |_| Grams::of(&text).words() as u64));
        tokens.into_iter().for_each(|count| self.tokens.add(count as u64));
        label.into_iter().for_each(|label| self.add_label(&label));
        if groups.first_of(row.number) != row.number {
            self.faults.add(if groups.is_exact(row.number) { "exact_duplicates" } else { "near_duplicates" }, 1);
        } else if let Some(rng) = &mut self.rng {
            self.distinct += 1;
            let sampled = || Sampled {
                source: spool.source_of(row),
                text: text[..text.floor_char_boundary(SAMPLED_BYTES)].into(),
            };
            match self.sampled.len() < self.sample_size {
                true => self.sampled.push(sampled()),
                false => self.sampled.get_mut(rng.usize(..self.distinct)).into_iter().for_each(|own| *own = sampled()),
            }
        }
        Ok(())
    }

    fn add_label(&mut self, label: &str) {
        let (key, known) = (preview(label), self.label_names.len());
        if known == MOST_LABELS && !self.label_names.contains_key(&key) {
            return self.labels.add("(others)", 1);
        }
        // Labels that are masked alike are told apart by a number.
        let name = self.label_names.entry(key).or_insert_with_key(|key| match pii::preview(label) {
            _ if key.is_empty() => "(none)".into(),
            masked if masked != *key => format!("{masked} {}", known + 1),
            plain => plain,
        });
        self.labels.add(name, 1);
    }

    pub(super) fn describe(
        &self,
        spool: &Spool<'_>,
        most_tokens: Option<usize>,
        label_field: Option<&str>,
        findings: &mut Findings,
    ) {
        let (rows, chats) = (spool.rows as u64, spool.marks.get("chat"));
        findings.metric("rows", "Rows", Unit::Number, None, rows as f64);
        findings.facts(json!({"rows": rows, "conversations": chats}));
        findings.sheet.sentence(format!(
            "{}: {} and {} can be used.",
            counted(rows, "row"),
            counted(self.words.rows() - chats, "text"),
            counted(chats, "conversation")
        ));
        self.describe_lengths(most_tokens, findings);
        self.describe_vocabulary(findings);
        if let Some(name) = label_field {
            let all = self.labels.largest_first();
            let ends = all.first().zip(all.last());
            let ratio = ends.map_or(1.0, |(most, least)| most.1 as f64 / least.1 as f64);
            findings.facts(json!({"labels": {"field": name, "counts": self.labels, "imbalance": ratio}}));
            findings.sheet.heading("Labels");
            findings.sheet.sentence(format!(
                "{name:?} has {} labels, and the commonest has {ratio:.1} times the rows of the rarest.",
                all.len()
            ));
            let is_at_end = |(at, _): &(usize, _)| *at < SHOWN / 2 || at + SHOWN / 2 >= all.len();
            let heading = if all.len() > SHOWN { "Commonest and rarest" } else { "Label" };
            findings.counts(
                heading,
                all.iter().cloned().enumerate().filter(is_at_end).map(|own| own.1).collect(),
                self.labels.total(),
            );
        }
        self.describe_quality(spool, findings);
    }

    fn describe_lengths(&self, most_tokens: Option<usize>, findings: &mut Findings) {
        let all = [("characters", &self.characters), ("words", &self.words), ("tokens", &self.tokens)];
        let all = &all[..if most_tokens.is_some() { 3 } else { 2 }];
        findings.facts(json!({"lengths": Value::from_iter(all.iter().map(|(name, own)| (*name, own.summary())))}));
        let row = |(name, own): &(&str, &Lengths)| {
            [name.to_string()]
                .into_iter()
                .chain(own.summary().as_object().into_iter().flat_map(|own| own.values()).map(Value::to_string))
                .collect()
        };
        findings.table(&["Length in", "least", "median", "mean", "90%", "99%", "most", "total"], all.iter().map(row));
        for (name, own) in &all[1..] {
            findings.sheet.page_only(|sheet| {
                sheet.heading(format!("Rows by their {name}"));
                sheet.bars(own.histogram());
            });
        }
        if let Some(most) = most_tokens {
            let ([long, lost], rows) = (self.tokens.beyond(most as u64), self.tokens.rows());
            findings.metric("truncated", "Rows that would be cut", Unit::Share, None, long as f64 / rows.max(1) as f64);
            findings.facts(json!({"truncation": {"max_length": most, "rows": long, "tokens_lost": lost}}));
            let [of_rows, of_tokens] = [share_text(long, rows), share_text(lost, self.tokens.total())];
            findings.sheet.sentence(format!(
                "At {most} tokens, {long} rows ({of_rows}) would be truncated, and {of_tokens} of all tokens lost."
            ));
            findings.method("Tokens include the model's own marks, and a conversation's template and system message.");
        }
    }

    fn describe_vocabulary(&self, findings: &mut Findings) {
        let (all, is_whole) = (self.vocabulary.commonest_first(), self.vocabulary.floor == 0);
        let (once, top) = (all.iter().filter(|own| own.1 == 1).count(), &all[..all.len().min(SHOWN)]);
        findings.facts(json!({"vocabulary": {"distinct": all.len(), "is_whole": is_whole, "seen_once": is_whole.then_some(once), "commonest": top}}));
        findings.sheet.heading("Vocabulary");
        findings.sheet.sentence(match is_whole {
            true => format!("{} different words, of which {once} occur once.", all.len()),
            false => format!("Over {} different words; the rarest were not all counted.", all.len()),
        });
        findings
            .sheet
            .terminal_only(format!("The commonest: {}.", Vec::from_iter(top.iter().map(|own| own.0)).join(", ")));
        findings.sheet.bars(top.iter().map(|&(word, count)| (word.into(), count)));
        let ranks =
            std::iter::successors(Some(1), |rank| Some(rank + 1 + rank / 4)).take_while(|&rank| rank <= all.len());
        let series = vec![Series {
            name: "words".into(),
            points: ranks.map(|rank| (rank as f64, all[rank - 1].1 as f64)).collect(),
        }];
        let plot = Plot {
            title: "How often each word occurs".into(),
            x_label: "rank".into(),
            y_label: "count".into(),
            series,
        };
        findings.sheet.logarithmic_plot(plot.clone());
        findings.report.plots.push(plot);
    }

    fn describe_quality(&self, spool: &Spool<'_>, findings: &mut Findings) {
        let (rows, languages, types) = (spool.rows as u64, spool.marks.under("language "), spool.marks.under("type "));
        let found =
            ["malformed", "empty", "exact_duplicates", "near_duplicates"].map(|name| (name, self.faults.get(name)));
        let all = [
            &found[..],
            &[("misencoded", spool.marks.get("misencoded")), ("personal_data", spool.marks.get("personal"))],
        ]
        .concat();
        findings
            .facts(json!({"quality": Value::from_iter(all.clone()), "languages": languages, "personal_data": types}));
        findings.counts(
            "Quality",
            all.into_iter().map(|(name, count)| (name.replace('_', " "), count)).collect(),
            rows,
        );
        findings.counts("Language", languages.largest_first().into_iter().take(SHOWN).collect(), languages.total());
        if types.total() > 0 {
            findings.counts("Rows with", types.largest_first(), rows);
        }
        findings.sheet.list("The first malformed rows", &self.bad_rows);
        findings.method(MinHash::default().to_string());
        findings.note("Personal data was looked for by patterns only. `hone data redact --spans` finds names too.");
    }
}
