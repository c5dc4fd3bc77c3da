//! Beam search, scored and ended as in `transformers`. Beams share the pages of their common past.

use hone_graph::{Logprobs, Query};
use hone_models::Codec;

use crate::pages::{PageList, PagePool};
use crate::sequence::Sequence;
use crate::steering::Steerer;
use crate::{Beams, Error, Finish, Result};

pub(crate) struct Beam {
    /// With the prompt.
    pub tokens: Vec<u32>,
    pub pages: PageList,
    steerer: Steerer,
    logprob: f32,
}

struct Reply {
    tokens: Vec<u32>,
    finish: Finish,
    score: f32,
}

pub(crate) struct Search {
    settings: Beams,
    /// The likeliest first; none until the prompt has been read.
    pub beams: Vec<Beam>,
    /// The best first.
    finished: Vec<Reply>,
}

impl Search {
    pub(crate) fn new(settings: Beams) -> Self {
        Self { settings, beams: Vec::new(), finished: Vec::new() }
    }

    pub(crate) fn width(&self) -> usize {
        self.settings.width
    }

    pub(crate) fn clear(&mut self, pool: &mut PagePool) {
        self.beams.drain(..).for_each(|mut beam| pool.release(&mut beam.pages));
        self.finished.clear();
    }

    /// So many that enough go on even if every beam may stop.
    fn candidates(&self, codec: &Codec) -> usize {
        self.width() * (1 + codec.stop_tokens.len()).max(2)
    }

    fn score(&self, logprob: f32, len: usize) -> f32 {
        logprob / (len as f32).powf(self.settings.length_penalty)
    }
}

impl Sequence {
    /// What to ask of each beam's logits, which start at `first_row`. The prompt is the first beam.
    pub(crate) fn beam_queries(&mut self, first_row: usize, codec: &Codec) -> Result<Vec<Query>> {
        let search = self.search.as_mut().expect("it is a search");
        if search.beams.is_empty() {
            let (tokens, pages, steerer) = (self.tokens.clone(), self.pages.take(), self.steerer.clone());
            search.beams.push(Beam { tokens, pages, steerer, logprob: 0.0 });
        }
        let top = search.candidates(codec);
        (first_row..)
            .zip(&mut search.beams)
            .map(|(row, beam)| Ok(Query { row, token: 0, top, steering: beam.steerer.steering()? }))
            .collect()
    }

    /// Extends the beams by the `answers` to those queries, and gives the replies if no beam can still beat them.
    pub(crate) fn advance_search(
        &mut self,
        answers: Vec<Option<Logprobs>>,
        pool: &mut PagePool,
        codec: &Codec,
    ) -> Result<()> {
        let search = self.search.as_mut().expect("it is a search");
        let mut candidates = Vec::new();
        for (parent, (beam, answer)) in search.beams.iter().zip(answers).enumerate() {
            candidates.extend(
                answer
                    .ok_or(Error::NotFinite)?
                    .top
                    .into_iter()
                    .map(|(id, logprob)| (beam.logprob + logprob, parent, id)),
            );
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (width, len, mut going) = (search.width(), search.beams[0].tokens.len() + 1, Vec::new());
        for (rank, (logprob, parent, id)) in candidates.into_iter().take(search.candidates(codec)).enumerate() {
            let mut steerer = search.beams[parent].steerer.clone();
            let stops = steerer.accept(id)? || self.voices[0].is_stop_token(id);
            match stops.then_some(Finish::Stop).or((len == self.end).then_some(Finish::Length)) {
                Some(finish) if rank < width => {
                    let tokens = [&search.beams[parent].tokens[self.prompt_len..], &[id]].concat();
                    search.finished.push(Reply { score: search.score(logprob, tokens.len()), tokens, finish });
                }
                Some(_) => {}
                None => going.push((parent, id, steerer, logprob)),
            }
            if going.len() == width {
                break;
            }
        }
        let children = going.into_iter().map(|(parent, id, steerer, logprob)| {
            let Beam { tokens, pages, .. } = &search.beams[parent];
            Beam { tokens: [&tokens[..], &[id]].concat(), pages: pool.fork(pages), steerer, logprob }
        });
        let children = children.collect();
        std::mem::replace(&mut search.beams, children)
            .into_iter()
            .for_each(|mut parent| pool.release(&mut parent.pages));
        search.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        search.finished.truncate(width);

        let to_beat = search.finished.get(width - 1).map_or(f32::NEG_INFINITY, |worst| worst.score);
        if search.beams.first().is_some_and(|best| search.score(best.logprob, len - self.prompt_len) > to_beat) {
            return Ok(());
        }
        if search.finished.len() < self.voices.len() {
            return Err(Error::Constraint(format!(
                "it allows only {} different replies; ask for fewer",
                search.finished.len()
            )));
        }
        for (voice, Reply { tokens, finish, .. }) in self.voices.iter_mut().zip(&search.finished) {
            (1..).zip(tokens).for_each(|(count, &id)| {
                voice.say(id, (count == tokens.len()).then_some(*finish), codec, self.savings)
            });
        }
        Ok(())
    }
}
