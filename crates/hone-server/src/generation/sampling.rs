//! The fields that say how tokens are chosen.

use std::collections::BTreeMap;

use hone_engine::{Beams, Penalties, Request};
use hone_graph::Sampling;
use hone_models::Generation;

use crate::error::ApiError;
use crate::fields::Fields;

const NUMBER: &str = "a number";
const COUNT: &str = "a positive whole number";

impl Fields {
    /// A request without its prompt, and the number of replies. What is not given comes from the model, or else OpenAI.
    pub(crate) fn sampling(&mut self, model: &Generation, wants_logprobs: bool) -> Result<(Request, usize), ApiError> {
        let seed = self.take::<serde_json::Number>("seed", "a whole number")?.map(|seed| {
            let whole = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            whole.ok_or_else(|| ApiError::invalid("seed", "seed must be a whole number"))
        });
        let seed = seed.transpose()?.unwrap_or_else(|| fastrand::u64(..));
        let top_k = match self.take::<i64>("top_k", "a whole number")? {
            Some(..-1) => return Err(ApiError::invalid("top_k", "top_k must be positive, or 0 or -1 for no limit")),
            top_k => top_k.map(|top_k| top_k.max(0) as usize),
        };
        let (temperature, top_p, min_p) =
            (self.take("temperature", NUMBER)?, self.take("top_p", NUMBER)?, self.take("min_p", NUMBER)?);
        let given = Generation {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty: self.take("repetition_penalty", NUMBER)?,
            ..Generation::default()
        };
        let request = Request::with_defaults(&given.or(model), Sampling { temperature: 1.0, seed, ..Sampling::GREEDY });
        let penalties = Penalties {
            presence: self.take("presence_penalty", NUMBER)?.unwrap_or(0.0),
            frequency: self.take("frequency_penalty", NUMBER)?.unwrap_or(0.0),
            ..request.penalties
        };
        let biases: BTreeMap<u32, f32> =
            self.take("logit_bias", "an object of token ids and numbers")?.unwrap_or_default();
        let replies = self.take("n", COUNT)?.unwrap_or(1);
        let usual_width =
            model.beams.filter(|&width| given.sampling_option().is_none() && !wants_logprobs && replies <= width);
        let beams = self.beams(&given, replies, usual_width, model)?;
        Ok((Request { penalties, logit_bias: biases.into_iter().collect(), beams, ..request }, replies))
    }

    /// As in vLLM, the width is `best_of`, or else `n`.
    fn beams(
        &mut self,
        given: &Generation,
        replies: usize,
        usual_width: Option<usize>,
        model: &Generation,
    ) -> Result<Option<Beams>, ApiError> {
        let (best_of, length_penalty) =
            (self.take::<usize>("best_of", COUNT)?, self.take::<f32>("length_penalty", NUMBER)?);
        if !self.take("use_beam_search", "true or false")?.unwrap_or(usual_width.is_some()) {
            let idle = [
                ("best_of", best_of.is_some_and(|count| count != replies)),
                ("length_penalty", length_penalty.is_some_and(|power| power != 1.0)),
            ];
            return match idle.into_iter().find(|(_, is_set)| *is_set) {
                Some((name, _)) => Err(ApiError::invalid(name, format!("{name} needs use_beam_search"))),
                None => Ok(None),
            };
        }
        if let Some(name) = given.sampling_option() {
            return Err(ApiError::invalid(name, format!("{name} does nothing in a beam search")));
        }
        let width = best_of.or(usual_width).unwrap_or(replies);
        if !(1..=Beams::MOST).contains(&width) {
            return Err(ApiError::invalid(
                best_of.map_or("n", |_| "best_of"),
                format!("a search has from 1 to {} beams", Beams::MOST),
            ));
        }
        Ok(Some(Beams { width, length_penalty: length_penalty.or(model.length_penalty).unwrap_or(1.0) }))
    }
}
