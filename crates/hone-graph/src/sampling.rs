//! What a device can be asked about a row of logits.

/// How a token is chosen from logits. The limits apply in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that hold this share of the probability.
    pub top_p: f32,
    /// Keeps the tokens that have at least this share of the likeliest one's probability.
    pub min_p: f32,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };
}

/// A change to one token's score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nudge {
    pub token: u32,
    /// Added first.
    pub bias: f32,
    /// Then a positive score is divided by this, and a negative one multiplied.
    pub factor: f32,
    /// Taken off last.
    pub penalty: f32,
}

impl Nudge {
    pub fn apply(&self, score: f32) -> f32 {
        let biased = score + self.bias;
        let scaled = if biased > 0.0 { biased / self.factor } else { biased * self.factor };
        (scaled - self.penalty).clamp(-f32::MAX, f32::MAX)
    }
}

/// What is done to a row before any token is chosen from it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    /// At most one for a token.
    pub nudges: Vec<Nudge>,
    /// A bit for each token, lowest first. At least one is set.
    pub allowed: Option<Vec<u32>>,
}

/// One token to choose.
#[derive(Clone, Debug)]
pub struct Draw {
    pub row: usize,
    pub sampling: Sampling,
    /// Where in its sequence the token will stand.
    pub position: usize,
    pub steering: Steering,
}

impl Draw {
    /// A number in [0, 1) that depends on the seed and the position alone, so no other request can disturb it.
    pub fn uniform(&self) -> f64 {
        let mix = |mut x: u64| {
            x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ (x >> 31)
        };
        let step = (self.position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mix(mix(self.sampling.seed).wrapping_add(step)) >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// Asks for the log-probabilities of one token and of the likeliest few.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub row: usize,
    pub token: u32,
    pub top: usize,
    /// Applied to the log-probabilities, which are not normalized again.
    pub steering: Steering,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub token: u32,
    pub logprob: f32,
    /// One more than the number of likelier tokens.
    pub rank: usize,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}
