//! Whether passages say what a sentence says: by its words, or by a model of entailment.

use std::collections::HashSet;
use std::ops::Range;

use hone_engine::TextModel;
use hone_models::Task;
use serde::Serialize;

use crate::amounts::{Amount, amounts, is_number};
use crate::words::{sentences, term};
use crate::{Error, Passage, Result};

/// Of a sentence's words, the share that must be found.
const LEAST_SHARE: f64 = 0.75;
const LEAST_ENTAILMENT: f64 = 0.5;
/// A claim may draw on so many sentences in a row.
const WINDOW: usize = 2;
const NEGATIONS: &str = "not no never cannot neither nor without t";
/// Grammar, and the words with which a model speaks of its sources.
const FILLERS: &str = "a an the this that these those it its they them their he him his she her we our you your i s is \
    are was were be been being has have had do does did of in on at to for from by with as and or but so than then \
    there which who whom whose what when where why how also into about can will would yes don doesn didn isn aren wasn \
    weren according passage passages answer question text context states stated says mentioned provided based \
    however additionally therefore furthermore moreover overall finally currently";

fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|own| own == word)
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Sentence {
    pub text: String,
    pub supported: bool,
    /// From 0 to 1, for the passage that comes nearest.
    pub score: f64,
    /// The number of the passage that supports it, from 1.
    pub citation: Option<usize>,
    #[serde(skip)]
    pub bytes: Range<usize>,
}

/// The default goes by words.
#[derive(Default)]
pub struct Checker {
    /// With the place of its label for entailment.
    model: Option<(TextModel, usize)>,
}

/// What a text says, as far as its words tell.
#[derive(Default)]
struct Words {
    terms: HashSet<String>,
    /// Those that a negation comes just before, and nowhere else.
    denied: HashSet<String>,
    numbers: Vec<Amount>,
    /// Those with a capital, which the first has too: it is mostly the subject.
    names: HashSet<String>,
    has_negation: bool,
}

impl Words {
    fn of(text: &str) -> Self {
        let (mut this, mut affirmed, mut follows_negation) = (Self::default(), HashSet::new(), false);
        hone_curate::each_word(text, |word| match word {
            _ if is_among(word, NEGATIONS) => (this.has_negation, follows_negation) = (true, true),
            _ if is_among(word, FILLERS) || is_number(word) => {}
            _ => {
                if std::mem::take(&mut follows_negation) { &mut this.denied } else { &mut affirmed }.insert(term(word));
                this.terms.insert(term(word));
            }
        });
        this.denied.retain(|own| !affirmed.contains(own));
        this.numbers = amounts(text);
        let words = text.split(|own: char| !own.is_alphanumeric()).filter(|own| !own.is_empty());
        let capitalized = words.filter(|own| own.starts_with(char::is_uppercase));
        this.names = capitalized.flat_map(crate::words::terms).filter(|own| this.terms.contains(own)).collect();
        this
    }

    /// The share of this claim that `window` has. A name may stand anywhere in the `whole` passage.
    fn share_in(&self, window: &Self, whole: &Self) -> f64 {
        let is_contradicted = (self.has_negation && !window.has_negation)
            || (!self.has_negation && !window.denied.is_disjoint(&self.terms));
        let has_numbers = self.numbers.iter().all(|own| own.is_among(&window.numbers));
        if is_contradicted || !has_numbers || !self.names.is_subset(&whole.terms) {
            return 0.0;
        }
        let found = self.terms.iter().filter(|own| window.terms.contains(*own) || self.names.contains(*own)).count();
        (found + self.numbers.len()) as f64 / (self.terms.len() + self.numbers.len()).max(1) as f64
    }
}

/// For each claim, its score against one passage.
fn by_words(claims: &[Words], passage: &Passage) -> Vec<f64> {
    let (heading, text) = (passage.heading.as_deref().unwrap_or_default(), &passage.text);
    let (whole, all) = (Words::of(&passage.with_heading()), sentences(text));
    let runs = (1..=WINDOW).flat_map(|count| all.windows(count)).map(|run| run[0].start..run[run.len() - 1].end);
    let windows = Vec::from_iter(runs.map(|run| Words::of(&format!("{heading}\n{}", &text[run]))));
    claims.iter().map(|claim| windows.iter().map(|own| claim.share_in(own, &whole)).fold(0.0, f64::max)).collect()
}

impl Checker {
    /// `model` classifies pairs of texts, and has a label such as `entailment`.
    pub fn with_model(model: TextModel) -> Result<Self> {
        let label = model.labels.names.iter().position(|name| name.to_lowercase().starts_with("entail"));
        match label.filter(|_| model.task == Task::ClassifyText) {
            Some(label) => Ok(Self { model: Some((model, label)) }),
            None => Err(Error::Usage(format!(
                "{} cannot check sentences, since it has no label for entailment",
                model.name
            ))),
        }
    }

    pub fn name(&self) -> &str {
        self.model.as_ref().map_or("words", |(model, _)| &model.name)
    }

    /// Each sentence of `text` that has a letter or a digit.
    pub fn check(&self, text: &str, passages: &[&Passage]) -> Result<Vec<Sentence>> {
        let mut ranges = sentences(text);
        ranges.retain(|range| text[range.clone()].contains(char::is_alphanumeric));
        let claims = Vec::from_iter(ranges.iter().map(|range| without_list_mark(&text[range.clone()])));
        let (scores, least): (Vec<Vec<f64>>, _) = match &self.model {
            None => {
                let claims = Vec::from_iter(claims.iter().map(|claim| Words::of(claim)));
                (passages.iter().map(|passage| by_words(&claims, passage)).collect(), LEAST_SHARE)
            }
            Some((model, label)) => {
                let against = |passage: &&Passage| {
                    let pairs =
                        claims.iter().map(|claim| model.reader.tokenize(&passage.with_heading(), Some(claim), true));
                    let logits = model.run(&pairs.collect::<Result<Vec<_>, _>>()?)?;
                    Ok(logits.iter().map(|own| model.labels.scores(own)[*label].into()).collect())
                };
                (passages.iter().map(against).collect::<Result<_>>()?, LEAST_ENTAILMENT)
            }
        };
        let sentence = |(at, bytes): (usize, Range<usize>)| {
            let numbered = (1..).zip(scores.iter().map(|own| own[at]));
            let (number, score) = numbered.fold((0, 0.0), |best, own| if own.1 > best.1 { own } else { best });
            let supported = score >= least;
            Sentence {
                text: text[bytes.clone()].to_owned(),
                supported,
                score,
                citation: supported.then_some(number),
                bytes,
            }
        };
        Ok(ranges.into_iter().enumerate().map(sentence).collect())
    }
}

fn without_list_mark(sentence: &str) -> &str {
    let is_mark = |mark: &str| mark.len() < 3 && mark.bytes().all(|byte| byte.is_ascii_digit());
    sentence.split_once(". ").filter(|(mark, _)| is_mark(mark)).map_or(sentence, |(_, rest)| rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentence_needs_its_words_numbers_names_and_negations_in_one_passage() {
        let texts = [
            "Staff get 25 days of leave a year. Unused days are not refundable. Ask Maria Lund about it.",
            "The canteen opens at 7.30 and seats 1,200 people on four floors. Its yearly fee is $50.",
        ];
        let passages = texts.map(|text| Passage { text: text.into(), ..Passage::default() });
        for (claim, citation) in [
            ("According to the passage, staff get 25 days of leave.", Some(1)),
            ("The canteen seats 1200 people on 4 floors.", Some(2)),
            ("2. Unused days aren't refundable.", Some(1)),
            ("Staff get 30 days of leave a year.", None),
            ("However, staff get twenty-five working days of leave a year.", Some(1)),
            ("The yearly fee is 50 dollars.", Some(2)),
            ("The yearly fee is €50.", None),
            ("Staff get thirty days of leave a year.", None),
            ("Staff get one day of leave a year.", None),
            ("Staff get 25 weeks of leave a year.", None),
            ("Interns get 25 days of leave a year.", None),
            ("The canteen opens at 30.7.", None),
            ("Unused days are refundable.", None),
            ("The canteen does not open at 7.30.", None),
            ("Ask Peter Lund about unused days.", None),
            ("Staff eat lobster on the roof.", None),
            ("Yes.", None),
        ] {
            let found = Checker::default().check(claim, &passages.each_ref()).unwrap();
            assert_eq!(Vec::from_iter(found.iter().map(|own| own.citation)), [citation], "{claim}");
        }
    }
}
