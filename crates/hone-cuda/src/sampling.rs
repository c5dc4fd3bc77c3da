//! Chooses and ranks tokens on the card, so that only the answers cross to the host.

use hone_graph::{Draw, Logprobs, Query, Sampling, Steering};

use crate::Result;
use crate::lane::Lane;
use crate::launch::{fields, launch};
use crate::memory::{Address, Memory};
use crate::nvidia::driver::Grid;

const THREADS: usize = 512;
/// Each takes 12 bytes of spare memory for each token of the vocabulary.
const ROWS_AT_ONCE: usize = 64;
const ASK_WORDS: usize = 10;

struct Ask<'a> {
    row: usize,
    steering: &'a Steering,
    /// The fields of the kernel's structure from `count` on.
    rest: [u64; 6],
}

impl Lane<'_> {
    /// The asks with their steering after them, and spare scores and keys.
    fn upload_asks(&mut self, asks: &[Ask<'_>], width: usize) -> Result<[Memory; 3]> {
        let (mut heads, mut more) = (Vec::new(), Vec::<u32>::new());
        for Ask { row, steering, rest } in asks {
            let nudges = 2 * ASK_WORDS * asks.len() + more.len();
            for nudge in &steering.nudges {
                more.extend([nudge.token, nudge.bias.to_bits(), nudge.factor.to_bits(), nudge.penalty.to_bits()]);
            }
            let allowed = steering.allowed.as_ref().map_or(0, |bits| {
                more.extend(bits.iter().copied().chain(std::iter::repeat(u32::MAX)).take(width.div_ceil(32)));
                nudges + 4 * steering.nudges.len()
            });
            heads.extend(fields![*row, nudges, steering.nudges.len(), allowed].into_iter().chain(*rest));
        }
        let all = self.upload(&[bytemuck::cast_slice(&heads), &more[..]].concat())?;
        Ok([all, self.floats(asks.len() * width)?, self.allocate(8 * asks.len() * width)?])
    }

    pub(crate) fn sample(&mut self, logits: Address, width: usize, draws: &[Draw]) -> Result<Vec<Option<u32>>> {
        let mut tokens = Vec::new();
        for draws in draws.chunks(ROWS_AT_ONCE) {
            let asks = draws.iter().map(|draw| {
                let Sampling { temperature, top_k, top_p, min_p, .. } = draw.sampling;
                let (count, sharpness) =
                    if temperature.recip().is_finite() { (top_k.min(width), temperature.recip()) } else { (1, 1.0) };
                let [sharpness, top_p, min_p] = [sharpness, top_p, min_p].map(f64::from);
                Ask {
                    row: draw.row,
                    steering: &draw.steering,
                    rest: fields![count, 0, draw.uniform(), sharpness, top_p, min_p],
                }
            });
            let ([asks, scores, keys], out) =
                (self.upload_asks(&Vec::from_iter(asks), width)?, self.floats(draws.len())?);
            launch!(self, Sampling::draw, Grid::blocks(draws.len(), THREADS); asks, logits, width, scores, keys, out);
            tokens.extend(self.download::<i32>(out.address, draws.len())?.into_iter().map(|own| own.try_into().ok()));
        }
        Ok(tokens)
    }

    pub(crate) fn logprobs(
        &mut self,
        logits: Address,
        width: usize,
        queries: &[Query],
    ) -> Result<Vec<Option<Logprobs>>> {
        let mut answers = Vec::new();
        for queries in queries.chunks(ROWS_AT_ONCE) {
            let asks = queries.iter().map(|Query { row, token, top, steering }| Ask {
                row: *row,
                steering,
                rest: fields![width.min(*top), *token as usize, 0, 0, 0, 0],
            });
            let stride = 3 + 2 * queries.iter().map(|query| query.top.min(width)).max().unwrap_or(0);
            let ([asks, scores, keys], out) =
                (self.upload_asks(&Vec::from_iter(asks), width)?, self.floats(queries.len() * stride)?);
            launch!(self, Sampling::rank_tokens, Grid::blocks(queries.len(), THREADS); asks, logits, width, scores, keys, out, stride);
            for (query, words) in
                queries.iter().zip(self.download::<u32>(out.address, queries.len() * stride)?.chunks(stride))
            {
                let pairs = words[3..].chunks(2).take(words[2] as usize);
                let mut top: Vec<_> = pairs.map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
                top.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
                let (rank, logprob) = (words[0] as usize, f32::from_bits(words[1]));
                answers.push((rank > 0).then_some(Logprobs { token: query.token, logprob, rank, top }));
            }
        }
        Ok(answers)
    }
}
