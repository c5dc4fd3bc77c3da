//! How far training has moved a model on general text, as a check on forgetting.

use hone_engine::{TextReader, cosine};
use hone_models::Checkpoint;
use hone_report::Unit;

use crate::figures::Figure;
use crate::losses::sum;
use crate::objectives::Masking;
use crate::{Error, Outputs, Reading, Result, Sequence};

/// Paragraphs in English on a dozen subjects.
pub(crate) const GENERAL_TEXT: &str = include_str!("general.txt");
const PARAGRAPH_TOKENS: usize = 256;
const MOST_TOKENS: usize = 16_384;
pub(crate) const PERPLEXITY: &str = "general_perplexity";

/// The first paragraphs of `text`, each as a model with these outputs reads it.
pub(crate) fn sequences(model: &Checkpoint, outputs: Outputs, text: &str) -> Result<Vec<Sequence>> {
    let (reader, codec, most) = (TextReader::of(model), &model.codec, PARAGRAPH_TOKENS.min(model.context));
    let (mut sequences, mut tokens, mut rng) = (Vec::new(), 0, fastrand::Rng::with_seed(0));
    for paragraph in text.replace('\r', "").split("\n\n").map(str::trim).filter(|paragraph| !paragraph.is_empty()) {
        let paragraph = &paragraph[..paragraph.floor_char_boundary(8 * most)];
        let sequence = match outputs {
            Outputs::Pooled => reader.tokenize(paragraph, None, true)?.into(),
            // Hiding more of so short a text measures it better.
            _ if model.is_encoder() => {
                Masking::of(model, Some(0.3))?.hide(&reader.tokenize(paragraph, None, true)?.ids, &mut rng)
            }
            _ => {
                let mut ids = codec.encode_prompt(paragraph, 16 * most)?;
                ids.truncate(most - 1);
                let (prompt, reply) =
                    ids.split_at(if codec.reply_start.is_some() { ids.len() / 2 } else { ids.len().min(1) });
                if prompt.is_empty() || reply.is_empty() {
                    continue;
                }
                Sequence::replying(prompt, reply, codec.reply_start)
            }
        };
        tokens += sequence.tokens.len();
        sequences.push(sequence);
        if tokens > MOST_TOKENS {
            break;
        }
    }
    if sequences.is_empty() {
        Err(Error::Usage("--drift-text has too little text to measure on".into()))
    } else {
        Ok(sequences)
    }
}

/// For a model that predicts tokens, their perplexity. For any other, how like its vectors are to those at the `start`.
pub(crate) fn figure(now: &[Reading], start: &[Reading]) -> Figure {
    let tokens: usize = now.iter().map(|own| own.logprobs.len()).sum();
    if tokens > 0 {
        let surprise = -now.iter().map(|own| sum(&own.logprobs)).sum::<f64>() / tokens as f64;
        return Figure::new(PERPLEXITY, "Perplexity on general text", Unit::Number, surprise.exp().min(f64::MAX));
    }
    let cosines: Vec<_> = now.iter().zip(start).map(|(now, start)| cosine(&now.pooled, &start.pooled)).collect();
    Figure::new(
        "general_similarity",
        "Cosine with the start on general text",
        Unit::Number,
        sum(&cosines) / cosines.len() as f64,
    )
}
