//! Postal addresses, put together from the places and numbers that stand side by side.

use std::ops::Range;

use super::Span;
use super::names::{NATIONALITY, OTHER_NAME};

/// How many words an address takes in after the last thing that is known to belong to it.
const MOST_LOOSE_WORDS: usize = 3;

/// The word that starts at or soon after `at`, if only what parts the lines of an address stands before it.
fn word_after(text: &str, at: usize) -> Option<Range<usize>> {
    let gap = text[at..].char_indices().take(6).find(|own| !own.1.is_whitespace() && !",.".contains(own.1))?.0;
    let (start, rest) = (at + gap, &text[at + gap..]);
    let len = rest.find(|own: char| !own.is_alphanumeric() && own != '-').unwrap_or(rest.len());
    let last_word = text[..at].chars().rev().take(5).take_while(|own| own.is_alphabetic()).count();
    let ends_sentence = text[at..start].contains('.') && !(1..5).contains(&last_word);
    (len > 0 && !ends_sentence).then_some(start..start + len)
}

/// A house number or a postcode, and not a year.
fn is_number(word: &str) -> bool {
    let is_year = word.len() == 4 && word.parse().is_ok_and(|year: u32| (1000..2100).contains(&year));
    word.starts_with(|own: char| own.is_ascii_digit())
        && word.len() <= 10
        && word.chars().filter(|own| own.is_alphabetic()).count() <= 1
        && !is_year
}

fn number_before(text: &str, at: usize) -> Option<usize> {
    let before = text[..at].strip_suffix(' ')?;
    let rest = before.trim_end_matches(|own: char| own.is_ascii_digit());
    (is_number(&before[rest.len()..]) && !rest.ends_with(|own: char| !own.is_whitespace() && !":(\"".contains(own)))
        .then_some(rest.len())
}

/// Whether a number is followed by what it counts, as in `Paris 3 times`. One as long as a postcode would have a comma.
fn counts_something(text: &str, number: &Range<usize>) -> bool {
    let rest = &text[number.end..];
    (number.len() < 5 && rest.strip_prefix(' ').is_some_and(|rest| rest.starts_with(char::is_lowercase)))
        || rest.starts_with(['%', ':'])
}

/// Where a street and its numbers start, if they stand right before `at`, and not before `floor`.
fn street_before(text: &str, floor: usize, at: usize) -> Option<usize> {
    let before =
        text[floor.max(text.floor_char_boundary(at.saturating_sub(80)))..at].trim_end_matches([' ', ',', '\n']);
    let words = Vec::from_iter(before.rsplit([' ', '\n']).take(MOST_LOOSE_WORDS + 2));
    let is_name = |word: &&&str| word.starts_with(char::is_uppercase) && word.ends_with(char::is_alphabetic);
    let is_digits = |word: &&str| !word.is_empty() && word.len() < 6 && word.bytes().all(|byte| byte.is_ascii_digit());
    let names = words.iter().skip(1).take_while(is_name).count();
    let start = |word: &str| word.as_ptr().addr() - text.as_ptr().addr();
    (names > 0 && is_digits(&words[0]))
        .then(|| start(words.get(names + 1).filter(|word| is_digits(word)).unwrap_or(&words[names])))
}

/// `spans` are in order and apart, and so is the result.
pub(super) fn joined(text: &str, spans: Vec<Span>) -> Vec<Span> {
    let (mut all, mut rest) = (Vec::<Span>::new(), spans.into_iter().peekable());
    let is_place = |span: &Span| ["ADDRESS", "LOCATION", "POSTCODE"].contains(&&span.kind[..]);
    let is_name = |span: &Span| ["PERSON", "ORGANIZATION", OTHER_NAME, NATIONALITY].contains(&&span.kind[..]);
    while let Some(mut span) = rest.next() {
        let floor = all.last().map_or(0, |last| last.bytes.end);
        let number = number_before(text, span.bytes.start).filter(|&start| start >= floor);
        let next =
            word_after(text, span.bytes.end).filter(|word| rest.peek().is_none_or(|next| next.bytes.start >= word.end));
        let is_numbered = next.is_some_and(|word| is_number(&text[word.clone()]) && !counts_something(text, &word));
        // Streets are named for people and things too, so any name between two numbers is one.
        let is_street = match &span.kind[..] {
            "LOCATION" => number.is_some() || is_numbered,
            kind => kind == "ADDRESS" || (is_name(&span) && number.is_some() && is_numbered),
        };
        if is_street {
            let own_start = number.unwrap_or(span.bytes.start);
            let after_name = all.len().checked_sub(1).filter(|&last| is_name(&all[last]));
            let floor = after_name.map_or(floor, |last| all[..last].last().map_or(0, |own| own.bytes.end));
            let start = street_before(text, floor, span.bytes.start).map_or(own_start, |start| start.min(own_start));
            let street = all.pop_if(|last| last.bytes.end > start);
            (span.kind, span.bytes.start) = ("ADDRESS".into(), street.map_or(start, |own| own.bytes.start.min(start)));
            let (mut at, mut loose) = (span.bytes.end, 0);
            while let Some(word) = word_after(text, at).filter(|_| loose <= MOST_LOOSE_WORDS) {
                let (own, is_near) = (&text[word.clone()], !text[at..word.start].contains("\n\n"));
                match rest.next_if(|next| next.bytes.start < word.end && (is_place(next) || (is_near && is_name(next))))
                {
                    Some(next) => (at, span.bytes.end, loose) = (next.bytes.end, next.bytes.end, 0),
                    None if rest.peek().is_some_and(|next| next.bytes.start < word.end) => break,
                    None if own.contains(|own: char| own.is_ascii_digit()) && !counts_something(text, &word) => {
                        (at, span.bytes.end, loose) = (word.end, word.end, 0);
                    }
                    None if own.starts_with(char::is_uppercase) || is_number(own) => {
                        (at, loose) = (word.end, loose + 1)
                    }
                    None => break,
                }
            }
        }
        all.push(span);
    }
    all
}
