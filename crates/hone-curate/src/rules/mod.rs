//! The Gopher, C4 and FineWeb rules for web pages, with the thresholds that datatrove gives them.

pub(crate) mod c4;
pub(crate) mod fineweb;
pub(crate) mod gopher;
mod tokens;

use crate::words::Set;
pub(crate) use tokens::tokens;

/// The name of the rule that a text breaks.
pub(crate) type Verdict = Result<(), &'static str>;

fn unless(is_broken: bool, rule: &'static str) -> Verdict {
    if is_broken { Err(rule) } else { Ok(()) }
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole as f64
}

fn letters(text: &str) -> usize {
    text.chars().count()
}

fn ends_sentence(letter: char) -> bool {
    matches!(letter, '.' | '!' | '?') || (!letter.is_ascii() && "。！？．｡।॥؟۔։።፧။៕។‼‽⁇⁈⁉".contains(letter))
}

/// How many parts there are, how many of them repeat an earlier one, and the letters in those.
fn repeats<'a>(parts: impl Iterator<Item = &'a str>) -> [usize; 3] {
    let mut seen = Set::default();
    parts.fold([0; 3], |[all, again, len], part| match seen.insert(part) {
        true => [all + 1, again, len],
        false => [all + 1, again + 1, len + letters(part)],
    })
}
