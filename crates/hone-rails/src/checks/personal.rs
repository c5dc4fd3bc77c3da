//! Personal data, by Presidio's names for it.

use std::sync::{Arc, Mutex};

use fancy_regex::Regex;
use hone_cpu::Cpu;
use hone_curate::pii::{Detector, Plain, Span};

use super::deny::{any_word, compile};
use super::{Check, Finding, Text};
use crate::folder::Keys;
use crate::rails::Library;
use crate::{Error, Result, Stage, Turn, lock};

const SECTION: &str = "sensitive_data_detection";
const USUAL_MODEL: &str = "dslim/bert-base-NER";
const USUAL_SCORE: f64 = 0.2;
const SYNONYMS: [(&str, &str); 7] = [
    ("US_SSN", "NATIONAL_ID"),
    ("UK_NINO", "NATIONAL_ID"),
    ("US_PASSPORT", "ID_NUMBER"),
    ("US_DRIVER_LICENSE", "ID_NUMBER"),
    ("US_BANK_NUMBER", "ID_NUMBER"),
    ("DATE_TIME", "DATE"),
    ("NRP", "NATIONALITY"),
];
const NAMED_TYPES: [&str; 4] = ["PERSON", "LOCATION", "ORGANIZATION", "NATIONALITY"];

/// What all stages share.
pub(crate) struct PersonalData {
    /// Only where names are looked for.
    names: Option<Mutex<Detector>>,
    /// The configuration's own types.
    recognizers: Vec<(String, Regex)>,
    host: Arc<Cpu>,
}

pub(super) struct Finder {
    shared: Arc<PersonalData>,
    /// As the configuration names them, and as the detector does.
    entities: Vec<(String, String)>,
}

fn own_name(entity: &str) -> &str {
    SYNONYMS.iter().find(|own| own.0 == entity).map_or(entity, |own| own.1)
}

fn recognizers(entries: Vec<Keys>) -> Result<Vec<(String, Regex)>> {
    let mut all = Vec::new();
    for mut keys in entries {
        let (entity, words) = (keys.required_text("supported_entity")?, keys.texts("deny_list")?);
        keys.text("name")?;
        keys.only("supported_language", "en")?;
        all.extend(any_word(&keys, "deny_list", &words)?.map(|own| (entity.clone(), own)));
        for mut pattern in keys.list("patterns")? {
            let source = pattern.required_text("regex")?;
            pattern.text("name")?;
            pattern.pass_over("score", "every match counts");
            all.push((entity.clone(), compile(&pattern, "regex", &format!("(?ims){source}"))?));
            pattern.finish()?;
        }
        keys.finish()?;
    }
    Ok(all)
}

impl PersonalData {
    fn read(library: &mut Library<'_>) -> Result<Self> {
        let section = library.section(SECTION)?;
        let (model, recognizers, mut scores) =
            (section.text("model")?, recognizers(section.list("recognizers")?)?, Vec::new());
        for stage in [Stage::Input, Stage::Retrieval, Stage::Output] {
            let mut own = section.clone().part(stage.name())?;
            if model.is_some() || own.texts("entities")?.iter().any(|own| NAMED_TYPES.contains(&own_name(own))) {
                scores.push(own.number("score_threshold", 0.0..=1.0)?.unwrap_or(USUAL_SCORE));
            }
        }
        // One model serves all stages, so the most careful threshold does.
        let names = match scores.into_iter().reduce(f64::min) {
            Some(score) => {
                let model = library.open(model.as_deref().unwrap_or(USUAL_MODEL))?;
                Some(Mutex::new(Detector::with_model(&model, score as f32, library.loading.resources())?))
            }
            None => None,
        };
        Ok(Self { names, recognizers, host: Arc::clone(library.loading.host) })
    }

    fn with_detector<T>(&self, work: impl FnOnce(&mut Detector) -> T) -> T {
        match &self.names {
            Some(detector) => work(&mut lock(detector)),
            None => work(&mut Detector::default()),
        }
    }

    /// The `types` that the detector knows, and those of the configuration that `is_wanted`, in order and apart.
    fn find(&self, text: &str, types: Option<&[String]>, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Span>> {
        let (pool, unescaped) = (self.host.kernels().pool(), Plain::unescaping(text));
        let text = unescaped.as_ref().map_or(text, |own| &own.text);
        let found = types.map(|types| self.with_detector(|own| own.find_among(types, &[text], pool))).transpose()?;
        let mut spans = found.into_iter().flatten().flatten().collect::<Vec<_>>();
        for (kind, pattern) in self.recognizers.iter().filter(|own| is_wanted(&own.0)) {
            for found in pattern.find_iter(text) {
                let bytes = found.map_err(|error| Error::Invalid(format!("the pattern for {kind}: {error}")))?.range();
                spans.extend((!bytes.is_empty()).then(|| Span { kind: kind.clone(), bytes }));
            }
        }
        spans.sort_by_key(|span| span.bytes.start);
        spans.dedup_by(|later, earlier| {
            let overlaps = later.bytes.start < earlier.bytes.end;
            earlier.bytes.end = earlier.bytes.end.max(if overlaps { later.bytes.end } else { 0 });
            overlaps
        });
        Ok(match &unescaped {
            Some(plain) => plain.in_original(spans),
            None => spans,
        })
    }

    pub(crate) fn find_all(&self, text: &str) -> Result<Vec<Span>> {
        self.find(text, Some(&[]), |_| true)
    }
}

impl Finder {
    /// With what it masks by, if that is not each find's type.
    pub(super) fn read(library: &mut Library<'_>, stage: Stage) -> Result<(Self, Option<String>)> {
        let shared = match library.personal.clone() {
            Some(shared) => shared,
            None => Arc::new(PersonalData::read(library)?),
        };
        library.personal = Some(Arc::clone(&shared));
        let (mut keys, mut entities) = (library.section(SECTION)?.part(stage.name())?, Vec::new());
        for entity in keys.texts("entities")? {
            let known =
                shared.with_detector(|own| own.types_named(&[own_name(&entity).into()], &keys.name("entities")));
            let is_own = shared.recognizers.iter().any(|own| own.0 == entity);
            let known = known.or_else(|error| if is_own { Ok(Vec::new()) } else { Err(error) })?;
            entities.push((entity, known.concat()));
        }
        match shared.names {
            Some(_) => drop(keys.number("score_threshold", 0.0..=1.0)?),
            None => keys.pass_over("score_threshold", "only names have scores"),
        }
        let (token, missing) = (keys.text("mask_token")?, keys.wrong("entities", "is missing, or serves two flows"));
        keys.finish()?;
        if entities.is_empty() { Err(missing) } else { Ok((Self { shared, entities }, token)) }
    }
}

impl Check for Finder {
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        let types = Vec::from_iter(self.entities.iter().map(|own| own.1.clone()).filter(|own| !own.is_empty()));
        let is_wanted = |kind: &str| self.entities.iter().any(|own| own.0 == kind);
        let mut spans = self.shared.find(text.recent(), Some(&types[..]).filter(|own| !own.is_empty()), is_wanted)?;
        for span in &mut spans {
            span.bytes = text.from + span.bytes.start..text.from + span.bytes.end;
            self.entities
                .iter()
                .find(|own| own.1 == span.kind)
                .into_iter()
                .for_each(|own| span.kind.clone_from(&own.0));
        }
        let kinds = std::collections::BTreeSet::from_iter(spans.iter().map(|span| &span.kind[..]));
        let objection = (!kinds.is_empty()).then(|| format!("it has {}", Vec::from_iter(kinds).join(", ")));
        Ok(Finding { spans, ..Finding::of(objection) })
    }
}
