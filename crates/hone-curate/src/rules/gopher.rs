//! Gopher's rules on repetition and on quality.

use super::{Verdict, ends_sentence, letters, repeats, share, unless};
use crate::words::{Grams, Map, Set};

const STOP_WORDS: [&str; 8] = ["the", "be", "to", "of", "and", "that", "have", "with"];
/// The share of a text's letters that its commonest run of so many tokens may have.
const TOP_RUNS: [(usize, f64, &str); 3] = [(2, 0.20, "top_2_gram"), (3, 0.18, "top_3_gram"), (4, 0.16, "top_4_gram")];
/// And that all repeated runs may have.
const REPEATED_RUNS: [(usize, f64, &str); 6] = [
    (5, 0.15, "repeated_5_grams"),
    (6, 0.14, "repeated_6_grams"),
    (7, 0.13, "repeated_7_grams"),
    (8, 0.12, "repeated_8_grams"),
    (9, 0.11, "repeated_9_grams"),
    (10, 0.10, "repeated_10_grams"),
];

pub(super) fn is_punctuation(token: &str) -> bool {
    token.chars().all(|own| {
        own.is_ascii_punctuation()
            || ends_sentence(own)
            || (!own.is_ascii() && "—–“”’„«»…、，：；（）《》「」【】´►".contains(own))
    })
}

fn repeated_parts(text: &str, len: usize) -> Verdict {
    let paragraphs = text.trim().split("\n\n").map(|own| own.trim_start_matches('\n')).filter(|own| !own.is_empty());
    let [all, again, again_len] = repeats(paragraphs);
    unless(share(again, all) > 0.3, "repeated_paragraphs")?;
    unless(share(again_len, len) > 0.2, "repeated_paragraph_letters")?;
    // A line break at either end makes an empty line.
    let ends = [text.starts_with('\n'), text.ends_with('\n')].into_iter().filter_map(|is_there| is_there.then_some(""));
    let [all, again, again_len] = repeats(text.split('\n').filter(|line| !line.is_empty()).chain(ends));
    unless(share(again, all) > 0.3, "repeated_lines")?;
    unless(share(again_len, len) > 0.2, "repeated_line_letters")
}

pub(crate) fn repetition(text: &str, tokens: &[&str]) -> Verdict {
    let (len, mut grams) = (letters(text), Grams::new());
    repeated_parts(text, len)?;
    tokens.iter().for_each(|token| grams.push(token));
    let letters_in = |start: usize, run: usize| tokens[start..start + run].iter().copied().map(letters).sum::<usize>();
    let mut counts = Map::with_capacity_and_hasher(tokens.len(), Default::default());
    for (run, most, rule) in TOP_RUNS {
        counts.clear();
        let mut top = None;
        for (start, hash) in grams.hashes(run).enumerate() {
            let (count, first) = counts.entry(hash).or_insert((0, start));
            *count += 1;
            top = top.max(Some((*count, std::cmp::Reverse(*first))));
        }
        unless(
            top.is_some_and(|(count, first)| share(count * (letters_in(first.0, run) + run - 1), len) > most),
            rule,
        )?;
    }
    let mut seen = Set::with_capacity_and_hasher(tokens.len(), Default::default());
    for (run, most, rule) in REPEATED_RUNS {
        seen.clear();
        let (mut repeated, mut next) = (0, 0);
        for (start, hash) in grams.hashes(run).enumerate() {
            if start >= next && !seen.insert(hash) {
                (repeated, next) = (repeated + letters_in(start, run), start + run);
            }
        }
        unless(share(repeated, len) > most, rule)?;
        // Then no longer run repeats either.
        if repeated == 0 {
            break;
        }
    }
    Ok(())
}

/// The length of words and the stop words are judged only if it `is_english`.
pub(crate) fn quality(text: &str, tokens: &[&str], is_english: bool) -> Verdict {
    let words = tokens.iter().filter(|token| !is_punctuation(token));
    let (words, len) = words.fold((0, 0), |(words, len), word| (words + 1, len + letters(word)));
    unless(words < 50, "too_few_words")?;
    unless(words > 100_000, "too_many_words")?;
    unless(is_english && share(len, words) < 3.0, "short_words")?;
    unless(is_english && share(len, words) > 10.0, "long_words")?;
    unless(share(text.matches('#').count(), tokens.len()) > 0.1, "hashes")?;
    unless(share(text.matches("...").count() + text.matches('…').count(), tokens.len()) > 0.1, "ellipses")?;
    let of_lines = |is_counted: fn(&str) -> bool| {
        share(text.lines().filter(|line| is_counted(line.trim())).count(), text.lines().count())
    };
    unless(of_lines(|line| line.starts_with(['•', '-'])) > 0.9, "bullet_lines")?;
    unless(of_lines(|line| line.ends_with("...") || line.ends_with('…')) > 0.3, "ellipsis_lines")?;
    let alphabetic = tokens.iter().filter(|token| token.contains(char::is_alphabetic)).count();
    unless(share(alphabetic, tokens.len()) < 0.8, "few_alphabetic_words")?;
    unless(is_english && STOP_WORDS.iter().filter(|word| tokens.contains(word)).nth(1).is_none(), "few_stop_words")
}
