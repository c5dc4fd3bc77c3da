//! Guesses that a text goes on as it did when its last tokens came before.

use std::collections::HashMap;

use super::odds::Odds;

/// Earlier places of the last two tokens to compare, newest first, and how far back to compare each.
const CANDIDATES: usize = 32;
const LONGEST_COMPARISON: usize = 32;
/// Matches are judged by their length: each class starts at this one, and is first trusted this much.
const CLASSES: [(usize, f64); 5] = [(2, 0.15), (3, 0.3), (5, 0.5), (8, 0.7), (16, 0.9)];

#[derive(Clone, Copy)]
struct Match {
    /// Where the guessed token stands.
    next: usize,
    len: usize,
}

/// Every guess is scored against the token that really came, whether or not it was tried, so learning that guesses
/// are wrong costs the model nothing.
pub(super) struct Lookup {
    /// For each pair of tokens, the position after its newest place.
    newest: HashMap<[u32; 2], u32>,
    /// For each position, the one before it that follows the same pair, or zero.
    earlier: Vec<u32>,
    best: Option<Match>,
    odds: [Odds; CLASSES.len()],
}

impl Default for Lookup {
    fn default() -> Self {
        Self {
            newest: HashMap::new(),
            earlier: vec![0; 2],
            best: None,
            odds: CLASSES.map(|(_, first)| Odds::new(first)),
        }
    }
}

fn class(len: usize) -> usize {
    CLASSES.iter().rposition(|&(shortest, _)| len >= shortest).unwrap_or(0)
}

impl Lookup {
    /// Reads the tokens that are new since the last call. The first `prompt_len` are only indexed.
    pub(super) fn follow(&mut self, tokens: &[u32], prompt_len: usize) {
        for end in self.earlier.len()..=tokens.len() {
            self.earlier.push(self.newest.insert([tokens[end - 2], tokens[end - 1]], end as u32).unwrap_or(0));
            let continued = self.best.and_then(|Match { next, len }| {
                let was_right = tokens[next] == tokens[end - 1];
                self.odds[class(len)].note(was_right);
                was_right.then_some(Match { next: next + 1, len: len + 1 })
            });
            self.best = continued.or_else(|| (end >= prompt_len).then(|| self.search(&tokens[..end]))?);
        }
    }

    fn search(&self, tokens: &[u32]) -> Option<Match> {
        let places =
            std::iter::successors(Some(tokens.len()), |&at| Some(self.earlier[at] as usize).filter(|&at| at > 0));
        let matches = places.skip(1).take(CANDIDATES).map(|next| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_COMPARISON);
            Match { next, len: pairs.take_while(|(a, b)| a == b).count() }
        });
        matches.max_by_key(|found| (found.len, found.next))
    }

    /// The chance that the guess `ahead` after the next is right, if those before it are.
    pub(super) fn chance(&self, ahead: usize) -> Option<f64> {
        self.best.map(|best| self.odds[class(best.len + ahead)].chance())
    }

    /// A match that runs into the end of the text is a loop, and goes round again.
    pub(super) fn guesses(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        self.best.map_or(Vec::new(), |best| tokens[best.next..].iter().cycle().take(count).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_continued_and_wrong_guesses_lose_trust() {
        let (mut lookup, text) = (Lookup::default(), [1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3]);
        lookup.follow(&text, text.len());
        assert_eq!(lookup.guesses(&text, 11), [4, 5, 9, 2, 3, 6, 1, 2, 3, 4, 5]);

        let mut text: Vec<_> = (10..60).flat_map(|different| [1, 2, different]).collect();
        text.extend([1, 2]);
        let mut lookup = Lookup::default();
        lookup.follow(&text, 2);
        assert!(lookup.chance(0).unwrap() < CLASSES[0].1 / 10.0);
        text.push(0);
        lookup.follow(&text, 2);
        assert_eq!((lookup.chance(0), lookup.guesses(&text, 3)), (None, vec![]));
    }
}
