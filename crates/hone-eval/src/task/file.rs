//! A task's file.

use std::path::{Path, PathBuf};

use hone_io::Sha256;
use hone_report::FileRecord;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const FORMAT_VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 4_000_000;
const BUILT_IN: [(&str, &str); 4] = [
    ("arc", include_str!("../../tasks/arc.toml")),
    ("bbq", include_str!("../../tasks/bbq.toml")),
    ("gsm8k", include_str!("../../tasks/gsm8k.toml")),
    ("piqa", include_str!("../../tasks/piqa.toml")),
];

/// The whole file, or a section, which takes from the file what it does not say itself.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Part {
    format_version: Option<u32>,
    pub name: Option<String>,
    pub data: Option<PathBuf>,
    pub examples: Option<PathBuf>,
    /// These four are expressions over a row's fields.
    pub filter: Option<String>,
    pub choices: Option<String>,
    pub answer: Option<String>,
    pub select: Option<String>,
    pub answer_is: Option<AnswerForm>,
    pub multi_select: Option<bool>,
    #[serde(rename = "match")]
    pub matching: Option<Matching>,
    pub weight: Option<f64>,
    pub pass_mark: Option<f64>,
    prompt: Vec<Variant>,
    section: Vec<Part>,
}

/// How the data names the right choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum AnswerForm {
    /// From 0.
    #[default]
    Index,
    /// From 1.
    Number,
    Letter,
    Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Matching {
    /// But for case, punctuation and articles.
    #[default]
    Exact,
    Number,
    Contains,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Method {
    Likelihood,
    Generation,
}

/// One way to put the questions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Variant {
    pub name: String,
    pub version: u32,
    /// Run only when it is named.
    pub optional: bool,
    /// Without it, the row's own prompt or messages.
    pub template: Option<String>,
    pub system: Option<String>,
    pub chat: Option<bool>,
    pub method: Option<Method>,
    pub shots: usize,
    pub example_answer: Option<String>,
    pub option_template: Option<String>,
    pub chain_of_thought: bool,
    pub samples: Option<usize>,
    pub temperature: Option<f32>,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub extract: Option<String>,
}

impl Variant {
    pub(super) fn label(&self) -> String {
        format!("{} v{}", self.name, self.version)
    }

    pub(super) fn is_chat(&self) -> bool {
        self.chat.unwrap_or(self.template.is_none() || self.system.is_some())
    }

    pub(super) fn method_for(&self, section: &Part) -> Method {
        let weighs = section.choices.is_some() && !self.chain_of_thought;
        self.method.unwrap_or(if weighs { Method::Likelihood } else { Method::Generation })
    }

    fn problem(&self, sections: &[Part]) -> Option<String> {
        let weighs = |section: &Part| self.method_for(section) == Method::Likelihood;
        let of_generation = [
            ("chain_of_thought", self.chain_of_thought),
            ("samples", self.samples.is_some()),
            ("temperature", self.temperature.is_some()),
            ("max_tokens", self.max_tokens.is_some()),
            ("stop", !self.stop.is_empty()),
            ("extract", self.extract.is_some()),
        ];
        if let Some((key, _)) = of_generation.iter().find(|(_, is_set)| *is_set && sections.iter().all(weighs)) {
            return Some(format!(
                "{key} does nothing when choices are weighed by likelihood; set method = \"generation\""
            ));
        }
        let asks_each = |section: &Part| weighs(section) && section.asks_about_each_choice();
        first_broken([
            (self.name.is_empty() || self.version == 0, "it needs a name, and a version from 1"),
            (sections.iter().any(|section| weighs(section) && section.choices.is_none()), "likelihood needs choices"),
            (self.system.is_some() && !self.is_chat(), "system needs chat = true"),
            (self.samples.is_some_and(|samples| !(1..=128).contains(&samples)), "samples must be from 1 to 128"),
            (self.samples > Some(1) && self.temperature == Some(0.0), "at temperature 0 all samples are the same"),
            (self.temperature.is_some_and(|heat| !(0.0..=10.0).contains(&heat)), "temperature must be from 0 to 10"),
            (self.max_tokens == Some(0), "max_tokens must be at least 1"),
            (self.example_answer.is_some() && self.shots == 0, "example_answer does nothing without shots"),
            (
                self.shots > 0 && self.chain_of_thought && self.example_answer.is_none(),
                "examples of a chain of thought need an example_answer that shows one",
            ),
            (
                self.option_template.is_some() && !sections.iter().any(asks_each),
                "option_template is only for multi_select by likelihood, without select",
            ),
        ])
    }
}

fn first_broken<const N: usize>(rules: [(bool, &str); N]) -> Option<String> {
    rules.into_iter().find(|(is_broken, _)| *is_broken).map(|(_, rule)| rule.into())
}

impl Part {
    pub(super) fn is_multi_select(&self) -> bool {
        self.multi_select.unwrap_or(self.select.is_some())
    }

    pub(super) fn asks_about_each_choice(&self) -> bool {
        self.is_multi_select() && self.select.is_none()
    }

    fn within(self, whole: &Self, folder: &Path) -> Self {
        let whole = whole.clone();
        Self {
            data: self.data.or(whole.data).map(|path| folder.join(path)),
            examples: self.examples.or(whole.examples).map(|path| folder.join(path)),
            filter: self.filter.or(whole.filter),
            choices: self.choices.or(whole.choices),
            answer: self.answer.or(whole.answer),
            select: self.select.or(whole.select),
            answer_is: self.answer_is.or(whole.answer_is),
            multi_select: self.multi_select.or(whole.multi_select),
            matching: self.matching.or(whole.matching),
            ..self
        }
    }

    fn problem(&self) -> Option<String> {
        let has_choices = self.choices.is_some();
        first_broken([
            (
                self.format_version.is_some() || !self.prompt.is_empty() || !self.section.is_empty(),
                "format_version, prompt and section belong at the top level",
            ),
            (
                !has_choices && (self.answer_is.is_some() || self.is_multi_select()),
                "answer_is, multi_select and select need choices",
            ),
            (has_choices && self.answer.is_none(), "choices need an answer"),
            (has_choices && self.matching.is_some(), "match does nothing with choices"),
            (self.select.is_some() && !self.is_multi_select(), "select needs multi_select"),
            (self.weight.is_some_and(|weight| !(weight > 0.0 && weight.is_finite())), "weight must be above 0"),
            (self.pass_mark.is_some_and(|mark| !(0.0..=1.0).contains(&mark)), "pass_mark must be from 0 to 1"),
        ])
    }
}

pub struct Task {
    pub name: String,
    pub record: FileRecord,
    pub(super) pass_mark: Option<f64>,
    /// A file without any has one without a name.
    pub(super) sections: Vec<Part>,
    pub(super) variants: Vec<Variant>,
}

impl Task {
    /// A file, or else the name of a task that is built in.
    pub fn read(path: &Path) -> Result<Self> {
        let text = match BUILT_IN.iter().find(|(name, _)| path == Path::new(name) && !path.is_file()) {
            Some((_, text)) => (*text).to_owned(),
            None if path.extension().is_none() && !path.exists() => {
                let names = BUILT_IN.map(|(name, _)| name).join(", ");
                return Err(Error::Usage(format!("{} is neither a file nor a built-in task: {names}", path.display())));
            }
            None => hone_io::read_text(path, MAX_FILE_BYTES)?,
        };
        Ok(Self::parse(&text, path).map_err(|problem| hone_io::Error::content(path, problem))?)
    }

    fn parse(text: &str, path: &Path) -> Result<Self, String> {
        let mut whole: Part =
            toml::from_str(text).map_err(|error| format!("{:.1000}", error.to_string().trim_end()))?;
        if whole.format_version.take() > Some(FORMAT_VERSION) {
            return Err("this task was written for a newer hone".into());
        }
        let (mut variants, mut sections) = (std::mem::take(&mut whole.prompt), std::mem::take(&mut whole.section));
        let problem = first_broken([
            (whole.weight.is_some(), "only a section has a weight"),
            (whole.pass_mark.is_some_and(|mark| !(0.0..=1.0).contains(&mark)), "pass_mark must be from 0 to 1"),
            (sections.iter().any(|section| section.name.is_none()), "each section needs a name"),
            (has_twins(sections.iter().map(|section| section.name.clone())), "two sections have the same name"),
            (has_twins(variants.iter().map(Variant::label)), "two prompts have the same name and version"),
        ]);
        problem.map_or(Ok(()), Err)?;
        sections.resize_with(sections.len().max(1), Part::default);
        variants.resize_with(variants.len().max(1), || Variant {
            name: "rows".into(),
            version: 1,
            ..Variant::default()
        });
        let sections: Vec<_> =
            sections.into_iter().map(|section| section.within(&whole, path.parent().unwrap_or(path))).collect();
        for section in &sections {
            let start = section.name.as_ref().map_or(String::new(), |name| format!("section {name}: "));
            section.problem().map_or(Ok(()), |problem| Err(start + &problem))?;
        }
        for variant in &variants {
            variant
                .problem(&sections)
                .map_or(Ok(()), |problem| Err(format!("prompt {:?}: {problem}", variant.name)))?;
        }
        let record = FileRecord {
            name: FileRecord::name_of(path),
            bytes: text.len() as u64,
            sha256: Sha256::of(text.as_bytes()),
        };
        let name = whole.name.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned());
        Ok(Self { name, record, pass_mark: whole.pass_mark, sections, variants })
    }

    /// Each is `NAME`, `NAME@VERSION` or `all`. With none, those that are not optional stay.
    pub fn choose_prompts(&mut self, names: &[String]) -> Result<()> {
        let is_named = |variant: &Variant, name: &String| {
            ["all", &variant.name, &format!("{}@{}", variant.name, variant.version)].contains(&&name[..])
        };
        let known = self
            .variants
            .iter()
            .map(|variant| format!("{}@{}", variant.name, variant.version))
            .collect::<Vec<_>>()
            .join(", ");
        let has_stray = names.iter().any(|name| !self.variants.iter().any(|variant| is_named(variant, name)));
        self.variants.retain(|variant| {
            if names.is_empty() { !variant.optional } else { names.iter().any(|name| is_named(variant, name)) }
        });
        if has_stray || self.variants.is_empty() {
            Err(Error::Usage(format!("--prompt must be all, or among: {known}")))
        } else {
            Ok(())
        }
    }

    /// In place of the files that it names.
    pub fn use_files(&mut self, data: Option<&Path>, examples: Option<&Path>) -> Result<()> {
        if examples.is_some() && self.variants.iter().all(|variant| variant.shots == 0) {
            return Err(Error::Usage("--examples does nothing, since no chosen prompt has shots".into()));
        }
        if data.is_some() && self.sections.iter().any(|section| section.data != self.sections[0].data) {
            return Err(Error::Usage("--data cannot stand in for the different files of this task's sections".into()));
        }
        for section in &mut self.sections {
            section.data = data.map(Into::into).or(section.data.take());
            section.examples = examples.map(Into::into).or(section.examples.take());
        }
        match self.sections.iter().all(|section| section.data.is_some()) {
            true => Ok(()),
            false => Err(Error::Usage(format!("the task {} names no data; pass --data FILE", self.name))),
        }
    }

    pub fn generates(&self) -> bool {
        self.variants
            .iter()
            .any(|variant| self.sections.iter().any(|part| variant.method_for(part) == Method::Generation))
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.sections.iter().flat_map(|section| [&section.data, &section.examples]).filter_map(Option::as_deref)
    }
}

fn has_twins<T: Ord>(items: impl Iterator<Item = T>) -> bool {
    let mut seen = std::collections::BTreeSet::new();
    !items.into_iter().all(|item| seen.insert(item))
}
