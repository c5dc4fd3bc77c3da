//! What stands beside a find may show it to be something else.

use std::ops::Range;

/// Whether one of `words` and a space end `before`, in any case.
pub(super) fn follows(before: &str, words: &[&str]) -> bool {
    let ends = |word: &&str| {
        let (rest, last) = before.strip_suffix(' ')?.split_at_checked(before.len().checked_sub(word.len() + 1)?)?;
        Some(last.eq_ignore_ascii_case(word) && !rest.ends_with(char::is_alphanumeric))
    };
    words.iter().any(|word| ends(word) == Some(true))
}

pub(super) fn is_something_else(kind: &str, text: &str, found: &Range<usize>) -> bool {
    let (before, own, after) = (&text[..found.start], &text[found.clone()], &text[found.end..]);
    // As in `1.2.3.4.5`.
    let goes_on = |joints: &[u8]| {
        matches!(before.as_bytes(), [.., b'0'..=b'9', joint] if joints.contains(joint))
            || matches!(after.as_bytes(), [joint, b'0'..=b'9', ..] if joints.contains(joint))
    };
    let is_version = before.ends_with("==") || follows(before, &["version", "version:"]);
    let is_amount = || {
        own.bytes().all(|byte| byte.is_ascii_digit())
            && follows(before, &["returned", "returns", "has", "had", "have", "took", "cost", "costs", "contains"])
    };
    let is_year =
        || own.split(' ').next().is_some_and(|word| word.parse().is_ok_and(|year| (1800..2100).contains(&year)));
    match kind {
        // A dash makes a range of addresses, or goes before a card's code.
        "IP_ADDRESS" => is_version || goes_on(b"."),
        "CREDIT_CARD" if !own.contains('-') => is_version || goes_on(b"."),
        "CREDIT_CARD" | "NATIONAL_ID" => is_version || goes_on(b".-"),
        "PHONE_NUMBER" => is_version || goes_on(b".-") || is_amount(),
        "ADDRESS" => is_year() && follows(before, &["in", "the", "a", "since", "until", "by"]),
        "AGE" => [" degrees", "°", "%", " percent"].iter().any(|unit| after.starts_with(unit)),
        _ => false,
    }
}
