//! Finds stop strings in text that arrives in pieces.

/// Holds back whatever could still turn out to be the start of a stop string.
pub(crate) struct StopFilter {
    stops: Vec<String>,
    held: String,
}

impl StopFilter {
    pub(crate) fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// The text that is now safe to show, and any stop string that came after it.
    pub(crate) fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held += text;
        let matches = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at)));
        // The one that ends first wins, so that the result does not depend on where tokens cut the text.
        if let Some((end, at)) = matches.min() {
            let stop = self.held[at..end].to_owned();
            self.held.truncate(at);
            return (self.finish(), Some(stop));
        }
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let undecided = starts.find(|&at| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..])));
        (self.held.drain(..undecided.unwrap_or(self.held.len())).collect(), None)
    }

    pub(crate) fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_gives_the_text_before_the_first_completed_stop() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut word = |len: std::ops::Range<usize>| -> String {
                (0..rng.usize(len)).map(|_| ['a', 'b', 'é', '語'][rng.usize(..4)]).collect()
            };
            let (text, stops) = (word(0..24), vec![word(2..5), word(3..7)]);
            let mut ends = text.char_indices().map(|(at, c)| &text[..at + c.len_utf8()]);
            let cut = ends.find_map(|seen| stops.iter().filter_map(|stop| seen.strip_suffix(stop)).min());

            let (mut filter, mut shown, mut stopped) = (StopFilter::new(stops.clone()), String::new(), false);
            let mut characters = text.chars().peekable();
            while !stopped && characters.peek().is_some() {
                let (safe, found) = filter.push(&characters.by_ref().take(rng.usize(0..6)).collect::<String>());
                (shown, stopped) = (shown + &safe, found.is_some());
            }
            assert_eq!((&(shown + &filter.finish())[..], stopped), (cut.unwrap_or(&text), cut.is_some()), "{stops:?}");
        }
    }
}
