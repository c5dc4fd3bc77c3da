//! Pretraining: predicting each next token of a text, or for an encoder some that are hidden.

use hone_io::rows::PlainText;
use hone_models::{Checkpoint, Codec, Task};
use hone_report::{Unit, number};

use super::{Lesson, Objective, Pupil};
use crate::data::{Census, Chat, Key, Split, Unusable};
use crate::figures::{Figure, Validation};
use crate::{Error, Method, Result, Sequence, Settings};

const USUAL_LENGTH: usize = 512;
/// A document of more windows than this is split between training and validation by the window.
const WINDOWS_KEPT_TOGETHER: usize = 16;
const RUN_BYTES: usize = 64 << 10;
/// Training tokens for each weight that give the least loss for their compute, by Hoffmann and others (2022).
const TOKENS_PER_WEIGHT: f64 = 20.0;

/// Hides tokens as BERT's pretraining does.
#[derive(Clone, Copy)]
pub(crate) struct Masking {
    mask: u32,
    share: f32,
    vocabulary: u32,
    /// How many marks stand before a text, and how many after it.
    marks: [usize; 2],
}

impl Masking {
    pub(crate) fn of(model: &Checkpoint, share: Option<f32>) -> Result<Self> {
        let mask = ["[MASK]", "<mask>"].into_iter().find_map(|name| model.codec.tokenizer.token_id(name));
        let mask = mask
            .ok_or_else(|| Error::Invalid(format!("the tokenizer of {} has no [MASK] or <mask> token", model.name)))?;
        let marks = model.codec.encode_whole("", None, model.context, false)?.ids.len();
        Ok(Self {
            mask,
            share: share.unwrap_or(0.15),
            vocabulary: model.vocabulary() as u32,
            marks: [marks.div_ceil(2), marks / 2],
        })
    }

    /// Of the hidden tokens, a tenth stay as they are and a tenth become random ones.
    pub(crate) fn hide(&self, tokens: &[u32], rng: &mut fastrand::Rng) -> Sequence {
        let (mut sequence, mut places) = (
            Sequence { tokens: tokens.to_vec(), ..Sequence::default() },
            Vec::from_iter(self.marks[0]..tokens.len() - self.marks[1]),
        );
        rng.shuffle(&mut places);
        places.truncate(((places.len() as f32 * self.share).round() as usize).max(1));
        places.sort_unstable();
        for at in places {
            sequence.scored.push((at as u32, tokens[at]));
            sequence.tokens[at] = match rng.u8(..10) {
                0 => tokens[at],
                1 => rng.u32(..self.vocabulary),
                _ => self.mask,
            };
        }
        sequence
    }
}

pub(super) struct Corpus {
    pub split: Split<Vec<u32>>,
    masking: Option<Masking>,
    weights: f64,
    tokens_read: f64,
}

/// Tokenizing takes far more memory than its text, so a long one is taken in runs that end with a line or a word.
fn encode_long(codec: &Codec, mut text: &str) -> Result<Vec<u32>, hone_models::Error> {
    let mut tokens = Vec::new();
    while !text.is_empty() {
        let most = &text[..text.floor_char_boundary(RUN_BYTES)];
        let cut = most.rfind('\n').map(|at| at + 1).or(most.rfind(' ')).filter(|&at| at > 0 && most.len() < text.len());
        let run;
        (run, text) = text.split_at(cut.unwrap_or(most.len()));
        tokens.extend(codec.tokenizer.encode(run)?);
    }
    Ok(tokens)
}

impl Corpus {
    pub(super) fn read(model: &Checkpoint, settings: &Settings) -> Result<Self> {
        let (masked, mask_share) = match settings.method {
            Method::Pretrain { masked, mask_share, .. } => (masked, mask_share),
            _ => (None, None),
        };
        if !model.is_encoder() {
            model.require(&[Task::Generate], "predict a text's next token")?;
            model.require_decoder("pretraining")?;
        }
        match (model.is_encoder(), masked, mask_share) {
            (true, Some(false), _) => {
                return Err(Error::Usage(format!(
                    "{} is an encoder, which sees the next token, so its objective must be masked",
                    model.name
                )));
            }
            (false, Some(true), _) | (false, _, Some(_)) => {
                return Err(Error::Usage(format!(
                    "masking needs an encoder, and {} sees only earlier tokens",
                    model.name
                )));
            }
            _ => {}
        }
        let (chat, codec) = (Chat::new(model, &settings.data, model.context)?, &model.codec);
        let masking = model.is_encoder().then(|| Masking::of(model, mask_share)).transpose()?;
        let marks = if masking.is_some() {
            codec.encode_whole("", None, model.context, false)?.ids
        } else {
            Vec::from_iter(codec.leading_token)
        };
        let (length, (before, after)) = (
            settings.data.max_length.unwrap_or(USUAL_LENGTH.min(model.context)),
            marks.split_at(marks.len().div_ceil(2)),
        );
        // Without a mark to start from, a window's first token is not predicted, so it is the last of the one before.
        let (room, overlap) =
            (length.saturating_sub(marks.len()).max(2), usize::from(masking.is_none() && marks.is_empty()));
        let split = Split::read(settings, &chat.read_options(PlainText::Document), length, |row| {
            let text = chat.example(row)?.map_or_else(Ok, |exchange| {
                let crate::data::Exchange { prompt, response, rejected, .. } = exchange;
                codec.text_of(hone_io::rows::Example::Exchange { prompt, response, rejected })
            })?;
            let tokens = encode_long(codec, &text)?;
            let tokens = if masking.is_some() { tokens } else { chat.ended(tokens) };
            let (starts, whole) = ((0..tokens.len().saturating_sub(overlap)).step_by(room - overlap), Key::of(&text));
            let is_long = starts.len() > WINDOWS_KEPT_TOGETHER;
            let window = |start: usize| {
                let own = &tokens[start..tokens.len().min(start + room)];
                (if is_long { Key::of(&format!("{own:?}")) } else { whole }, [before, own, after].concat())
            };
            Some(starts.map(window).collect::<Vec<_>>()).filter(|windows| !windows.is_empty()).ok_or(Unusable::Empty)
        })?;
        let (windows, tokens) = (split.training.len(), split.training.iter().map(Vec::len).sum::<usize>() as f64);
        let tokens_read = tokens * settings.steps(windows) as f64 / windows.div_ceil(settings.batch()) as f64;
        let weights = model.graph.values_held() as f64;
        Ok(Self { split, masking, weights, tokens_read })
    }

    fn lesson_of<'a>(&self, windows: impl Iterator<Item = &'a Vec<u32>>, seed: u64) -> Lesson<'static> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sequence = |tokens: &Vec<u32>| match self.masking {
            Some(masking) => masking.hide(tokens, &mut rng),
            None => Sequence::replying(&tokens[..1], &tokens[1..], None),
        };
        Lesson::of_likelihood(windows.map(sequence).collect())
    }
}

fn count(value: f64) -> String {
    let (scale, name) =
        [(1e9, " billion"), (1e6, " million")].into_iter().find(|(scale, _)| value >= *scale).unwrap_or((1.0, ""));
    format!("{}{name}", number(value / scale, 3))
}

impl Objective for Corpus {
    fn census(&self) -> &Census {
        &self.split.census
    }

    fn sequences(&self, example: usize) -> Vec<Sequence> {
        self.lesson_of([&self.split.training[example]].into_iter(), 0).sequences
    }

    fn lesson(&self, _: &mut Pupil, examples: &[usize], seed: u64) -> Result<Lesson<'_>> {
        Ok(self.lesson_of(examples.iter().map(|&example| &self.split.training[example]), seed))
    }

    fn validate(&self, pupil: &mut Pupil, _: bool) -> Result<Validation> {
        let loss = self.lesson_of(self.split.held_out.iter(), 0).measure(&mut pupil.learner)?;
        Ok(Validation::by_loss(loss, [Figure::new("perplexity", "Perplexity", Unit::Number, loss.exp().min(f64::MAX))]))
    }

    fn with_head(&self, model: Checkpoint, seed: u64) -> Result<Checkpoint> {
        Ok(if self.masking.is_some() { model.into_unmasker(seed)? } else { model })
    }

    fn method(&self) -> Vec<String> {
        let tokens = self.masking.map_or("every next token".into(), |masking| {
            format!("the {:.0}% of tokens that are hidden", 100.0 * masking.share)
        });
        vec![format!("An example is a window of one text, and the loss is the mean over {tokens}.")]
    }

    fn notes(&self) -> Vec<String> {
        let (optimal, suited) =
            (TOKENS_PER_WEIGHT * self.weights, (self.weights * self.tokens_read / TOKENS_PER_WEIGHT).sqrt());
        vec![format!(
            "From scratch, {} weights are compute-optimal with about {} tokens, at {TOKENS_PER_WEIGHT} for each. This run reads \
             {}, and its compute would be best spent on a model of {} weights.",
            count(self.weights),
            count(optimal),
            count(self.tokens_read),
            count(suited)
        )]
    }
}
