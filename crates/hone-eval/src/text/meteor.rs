//! METEOR, with NLTK's weights and its order of matching.

use std::collections::HashMap;

use super::{WordNet, porter};

const WEIGHT_OF_RECALL: f64 = 0.9;
const MOST_PENALTY: f64 = 0.5;

/// Words that have no partner yet, with their places.
type Unmatched = Vec<(usize, String)>;

/// From the last word back, each takes the last word of the reference that is it or one of its `variants`.
fn match_words(
    ours: &mut Unmatched,
    theirs: &mut Unmatched,
    matches: &mut Vec<(usize, usize)>,
    variants: impl Fn(&str) -> Vec<String>,
) {
    let mut places = HashMap::<String, Vec<usize>>::new();
    theirs.drain(..).for_each(|(at, word)| places.entry(word).or_default().push(at));
    ours.reverse();
    ours.retain(|(at, word)| {
        let variants = variants(word);
        let best = variants
            .iter()
            .chain([word])
            .max_by_key(|word| places.get(*word).and_then(|places| places.last()).copied());
        let partner = best.and_then(|word| places.get_mut(word)?.pop());
        matches.extend(partner.map(|partner| (*at, partner)));
        partner.is_none()
    });
    ours.reverse();
    theirs.extend(places.into_iter().flat_map(|(word, places)| places.into_iter().map(move |at| (at, word.clone()))));
    theirs.sort();
}

/// The words are in lower case.
pub(super) fn score(prediction: &[String], reference: &[String], wordnet: Option<&WordNet>) -> f64 {
    let [mut ours, mut theirs] = [prediction, reference].map(|words| Vec::from_iter(words.iter().cloned().enumerate()));
    let mut matches = Vec::new();
    match_words(&mut ours, &mut theirs, &mut matches, |_| Vec::new());
    ours.iter_mut().chain(&mut theirs).for_each(|(_, word)| *word = porter::stem(word));
    match_words(&mut ours, &mut theirs, &mut matches, |_| Vec::new());
    // NLTK looks up the stems, and not the words that they came from.
    if let Some(wordnet) = wordnet {
        match_words(&mut ours, &mut theirs, &mut matches, |stem| wordnet.synonyms(stem));
    }
    matches.sort_unstable();
    let (count, chunks) = (matches.len() as f64, matches.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b).count() as f64);
    let mean = count / (WEIGHT_OF_RECALL * reference.len() as f64 + (1.0 - WEIGHT_OF_RECALL) * prediction.len() as f64);
    if matches.is_empty() { 0.0 } else { mean * (1.0 - MOST_PENALTY * (chunks / count).powi(3)) }
}
