//! The stages that judge a row by itself.

use hone_engine::Resources;
use hone_io::bytes_text;
use hone_io::rows::{Record, Unparsed};

use super::contamination::Passages;
use super::settings::Plan;
use super::{Curation, Kind, Scoring, Stage};
use crate::job::Entry;
use crate::models::{Predictor, Reader};
use crate::repair::repaired;
use crate::rules::{c4, fineweb, gopher, tokens};
use crate::texts::{self, Content};
use crate::{Language, Result};

pub(super) struct Survivor {
    pub record: Record,
    pub content: Content,
    pub marks: Vec<String>,
    pub vector: Vec<f32>,
}

/// A row that is still in, or the entry of one that is dropped.
pub(super) type Fate = Result<Survivor, Box<Entry>>;

/// A reason, and what more there is to say.
type Objection = (String, Option<String>);

pub(super) struct Screen<'a> {
    pub curation: &'a Curation,
    pub plan: &'a Plan,
    pub passages: &'a Passages,
}

impl Screen<'_> {
    /// Gives the text without its boilerplate, if it had any.
    fn web_rules(
        &self,
        content: &Content,
        language: impl Fn() -> Option<Language>,
    ) -> Result<Option<String>, Objection> {
        let (plan, text) = (self.plan, &content.text);
        let under = |stage: Stage| move |rule: &str| (format!("{}_{rule}", stage.name()), None);
        if plan.has(Stage::Gopher) {
            let tokens = tokens(text);
            // The language is worth finding only if the rules for English alone object.
            let may_be_foreign = plan.languages != [Language::ENGLISH];
            let quality =
                gopher::quality(text, &tokens, true).or_else(|rule| match gopher::quality(text, &tokens, false) {
                    other
                        if may_be_foreign
                            && other != Err(rule)
                            && language().is_some_and(|own| own != Language::ENGLISH) =>
                    {
                        other
                    }
                    _ => Err(rule),
                });
            // Repetition in a text of any size would take too much memory to count.
            let repetition = if quality == Err("too_many_words") { Ok(()) } else { gopher::repetition(text, &tokens) };
            repetition.and(quality).map_err(under(Stage::Gopher))?;
        }
        // FineWeb's rule on punctuation was made to replace C4's.
        let cleaned = plan
            .has(Stage::C4)
            .then(|| c4::cleaned(text, !plan.has(Stage::Fineweb)))
            .transpose()
            .map_err(under(Stage::C4))?;
        if plan.has(Stage::Fineweb) {
            fineweb::quality(cleaned.as_ref().unwrap_or(text)).map_err(under(Stage::Fineweb))?;
        }
        Ok(cleaned.filter(|cleaned| cleaned != text && !content.is_chat()))
    }

    fn objection(&self, content: &Content) -> Result<Option<String>, Objection> {
        let (plan, language) = (self.plan, std::cell::LazyCell::new(|| Language::of(&content.text)));
        let is_page = plan.is_insistent || !content.is_chat();
        if content.is_blank() {
            return Err(("empty".into(), None));
        }
        if plan.has(Stage::Language)
            && (is_page || !self.curation.languages.is_empty())
            && let Some(other) = language.filter(|own| !plan.languages.contains(own))
        {
            return Err(("language".into(), Some(other.name().into())));
        }
        let cleaned = if is_page { self.web_rules(content, || *language)? } else { None };
        match plan.has(Stage::Decontaminate).then(|| self.passages.item_in(content)).flatten() {
            Some(item) => Err(("contaminated".into(), Some(item.into()))),
            None => Ok(cleaned),
        }
    }

    pub(super) fn judge(&self, row: Unparsed) -> Fate {
        let (names, bytes, most) = (&self.curation.source.fields, row.bytes(), self.curation.max_row_bytes);
        let record = row.parse().map_err(Entry::spoilt)?;
        if bytes > most {
            let detail =
                format!("it has {}, and --max-row-size is {}", bytes_text(bytes as u64), bytes_text(most as u64));
            return Err(Entry::dropped("too_large", Some(detail), record).into());
        }
        let example = match record.row().whole_example(names) {
            Ok(example) => example,
            Err(problem) => return Err(Entry::unusable(problem, record).into()),
        };
        let (fields, mut content, mut marks) =
            (record.row().fields_of(&example, names), Content::of(example), Vec::new());
        let (unescapes, mut mended) = (self.plan.kind == Kind::Web && !content.is_chat(), None);
        if self.plan.has(Stage::Repair)
            && [&content.text, &content.system].iter().any(|text| repaired(text, unescapes).is_some())
        {
            let mended = mended.insert(record.clone());
            for name in &fields {
                texts::edit(mended, name, |_, text| repaired(text, unescapes));
            }
            content = mended.row().whole_example(names).map(Content::of).unwrap_or_default();
            marks.push("repaired".into());
        }
        let cleaned = match self.objection(&content) {
            Ok(cleaned) => cleaned,
            Err((reason, detail)) => return Err(Entry::dropped(&reason, detail, record).into()),
        };
        let mut record = mended.unwrap_or(record);
        if let Some(cleaned) = cleaned {
            texts::edit(&mut record, fields[0], |_, _| Some(cleaned.clone()));
            content.text = cleaned;
            marks.push("trimmed".into());
        }
        Ok(Survivor { record, content, marks, vector: Vec::new() })
    }
}

pub(super) struct Models<'a> {
    predictor: Option<(Predictor<'a>, &'a Scoring)>,
    classifier: Option<(Reader<'a>, &'a Scoring)>,
    pub embedder: Option<Reader<'a>>,
}

fn texts_of(fates: &[Fate]) -> Vec<&str> {
    fates.iter().flatten().map(|own| &own.content.text[..]).collect()
}

/// Gives each survivor its score as `field`, and drops those out of bounds.
fn apply(fates: &mut [Fate], scores: impl Iterator<Item = f64>, scoring: &Scoring, [reason, field]: [&str; 2]) {
    for (fate, score) in fates.iter_mut().filter(|fate| fate.is_ok()).zip(scores) {
        let Ok(Survivor { record, .. }) = fate else { continue };
        record.set(field, hone_report::number(score, 5).parse::<f64>().ok().into());
        if scoring.least.is_some_and(|least| score < least) || scoring.most.is_some_and(|most| score > most) {
            *fate = Err(Entry::dropped(reason, None, record.clone()).into());
        }
    }
}

impl<'a> Models<'a> {
    pub(super) fn load(curation: &'a Curation, resources: Resources<'_>) -> Result<Self> {
        let Curation { perplexity, classifier, embedder, .. } = curation;
        Ok(Self {
            predictor: perplexity
                .as_ref()
                .map(|own| Predictor::load(&own.model, resources).map(|model| (model, own)))
                .transpose()?,
            classifier: classifier
                .as_ref()
                .map(|own| Reader::load(&own.model, resources).map(|model| (model, own)))
                .transpose()?,
            embedder: embedder.as_ref().map(|model| Reader::load(model, resources)).transpose()?,
        })
    }

    pub(super) fn judge(&mut self, fates: &mut [Fate], label: usize) -> Result<()> {
        if let Some((model, scoring)) = &mut self.predictor {
            let scores = model.read(&texts_of(fates))?.into_iter().map(|own| own.perplexity());
            apply(fates, scores, scoring, ["perplexity", "hone_perplexity"]);
        }
        if let Some((model, scoring)) = &mut self.classifier {
            let scores = model.read(&texts_of(fates))?.into_iter().map(|own| f64::from(own[label]));
            apply(fates, scores, scoring, ["classifier", "hone_score"]);
        }
        if let Some(model) = &mut self.embedder {
            let vectors = model.read(&texts_of(fates))?;
            fates.iter_mut().flatten().zip(vectors).for_each(|(own, vector)| own.vector = vector);
        }
        Ok(())
    }
}
