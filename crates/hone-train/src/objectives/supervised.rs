//! Supervised fine-tuning: predicting given replies.

use hone_eval::task::Matching;
use hone_io::rows::PlainText;
use hone_models::Checkpoint;
use hone_report::Unit;

use super::{Lesson, Objective, Pupil};
use crate::data::{Census, Chat, Key, Split, Unusable};
use crate::figures::{Figure, Validation};
use crate::rollouts::{Sampler, sample};
use crate::{Error, Result, Sequence, Settings};

/// The held-out prompts that replies are generated for, and the most tokens in one.
const GENERATED: usize = 64;
const MOST_TOKENS: usize = 256;

struct Example {
    sequences: Vec<Sequence>,
    /// The tokens that its last reply follows, and that reply.
    question: Option<(usize, String)>,
}

/// A prompt, with all the replies that the data has to it.
type Question<'a> = (&'a [u32], Vec<String>);

pub(super) struct Supervised {
    chat: Chat,
    split: Split<Example>,
    has_system: bool,
}

impl Supervised {
    pub(super) fn read(model: &Checkpoint, settings: &Settings) -> Result<Self> {
        let chat = Chat::new(model, &settings.data, model.context)?;
        let split = Split::read(settings, &chat.read_options(PlainText::Structured), chat.max_length, |row| {
            let exchange = match chat.example(row)? {
                Ok(exchange) => exchange,
                Err(_) if chat.codec.reply_start.is_some() => {
                    return Err("has only a text, and an encoder-decoder needs a prompt and a response"
                        .to_owned()
                        .into());
                }
                Err(text) => {
                    let tokens = chat.ended(chat.codec.encode_prompt(&text, chat.max_length)?);
                    let (first, rest) =
                        tokens.split_at_checked(1).filter(|(_, rest)| !rest.is_empty()).ok_or(Unusable::Empty)?;
                    let sequences = vec![chat.fitting(Sequence::replying(first, rest, None))?];
                    return Ok(vec![(Key::of(&text), Example { sequences, question: None })]);
                }
            };
            let has_reply =
                exchange.response.is_some() || exchange.prompt.iter().any(|message| message["role"] == "assistant");
            if !has_reply
                && exchange.prompt.len() <= 2
                && row.first_of(&["messages", "conversations", "conversation"]).is_none()
                && !row.fields.values().any(|value| value.is_null())
            {
                return Err(format!("has no response; name one of these with --response-field: {}", row.names()).into());
            }
            let sequences = chat.every_reply(&exchange)?;
            let question =
                exchange.response.clone().map(|reply| chat.prompt(&exchange).map(|prompt| (prompt.len(), reply)));
            Ok(vec![(exchange.key(), Example { sequences, question: question.transpose()? })])
        })?;
        if settings.data.system.is_some()
            && split.all().all(|example| example.question.is_none() && example.sequences[0].scored[0].0 == 0)
        {
            return Err(Error::Usage("--system does nothing for rows that are plain texts".into()));
        }
        Ok(Self { chat, split, has_system: settings.data.system.is_some() })
    }

    /// From the held-out rows, with the most tokens that a reply may have.
    fn questions(&self) -> (Vec<Question<'_>>, usize) {
        let (mut questions, mut longest) = (Vec::<Question<'_>>::new(), 0);
        for Example { sequences, question } in &self.split.held_out {
            let (Some((len, reply)), Some(last)) = (question, sequences.last()) else { continue };
            let prompt = &last.tokens[..*len];
            match questions.iter().position(|(known, _)| *known == prompt) {
                Some(at) => questions[at].1.push(reply.clone()),
                None if questions.len() < GENERATED => questions.push((prompt, vec![reply.clone()])),
                None => continue,
            }
            longest = longest.max(last.tokens.len() - len);
        }
        (questions, (longest + longest / 2).min(MOST_TOKENS))
    }
}

impl Objective for Supervised {
    fn census(&self) -> &Census {
        &self.split.census
    }

    fn sequences(&self, example: usize) -> Vec<Sequence> {
        self.split.training[example].sequences.clone()
    }

    fn lesson(&self, _: &mut Pupil, examples: &[usize], _: u64) -> Result<Lesson<'_>> {
        Ok(Lesson::of_likelihood(examples.iter().flat_map(|&example| self.sequences(example)).collect()))
    }

    fn validate(&self, pupil: &mut Pupil, is_thorough: bool) -> Result<Validation> {
        let all = self.split.held_out.iter().flat_map(|example| example.sequences.clone()).collect();
        let (loss, (questions, max_tokens)) =
            (Lesson::of_likelihood(all).measure(&mut pupil.learner)?, self.questions());
        if !is_thorough || questions.is_empty() {
            return Ok(Validation::by_loss(loss, []));
        }
        let sampler = Sampler {
            codec: &self.chat.codec,
            context: self.chat.max_length,
            is_new_text: self.chat.uses_template,
            max_tokens,
            temperature: 0.0,
            samples: 1,
            seed: 0,
        };
        let replies = sample(&pupil.learner, sampler, questions.iter().map(|(prompt, _)| *prompt))?;
        let rows = || replies.iter().zip(&questions).map(|(reply, (_, references))| (&reply.text[..], &references[..]));
        let is_exact = |(reply, references): (&str, &[String])| {
            references.iter().any(|right| Matching::Exact.accepts(reply, right))
        };
        let (exact, stopped): (Vec<_>, Vec<_>) =
            rows().zip(&replies).map(|(row, reply)| (f64::from(is_exact(row)), f64::from(reply.has_stopped))).unzip();
        let figures = [
            Figure::new("bleu", "BLEU", Unit::Number, hone_eval::text::bleu(rows())),
            Figure::mean("exact_match", "Exact match", Unit::Share, &exact),
            Figure::mean("stopped", "Replies that end by themselves", Unit::Share, &stopped),
        ];
        Ok(Validation::by_loss(loss, figures))
    }

    fn method(&self) -> Vec<String> {
        let (questions, most) = self.questions();
        let generated = format!(
            "BLEU and exact match are of greedy replies of at most {most} tokens to {} held-out prompts, against every reply \
             that the data has to each.",
            questions.len()
        );
        let loss = "The loss is the mean over the tokens of all replies, with those that end them.".to_owned();
        std::iter::once(loss).chain((!questions.is_empty()).then_some(generated)).collect()
    }

    fn notes(&self) -> Vec<String> {
        let system = "Send the same system message when you serve the result; it is not stored with it.";
        let plain = "Prompts were plain text, so use the result through /v1/completions, or `hone chat --raw`.";
        [(self.has_system, system), (!self.chat.uses_template, plain)]
            .iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, note)| (*note).into())
            .collect()
    }
}
