//! Finds the answer in a reply.

use std::sync::LazyLock;

use regex::Regex;

use crate::text::words::for_squad;

fn compiled(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is valid")
}

static MARKED: LazyLock<Regex> = LazyLock::new(|| {
    compiled(r"(?i)(?:####|\banswers?\**\s*(?::|(?:is|are)\b:?))[\s*]*(.*[^\s*])|\\boxed\{([^{}]+)\}")
});
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    compiled(r"(?:(?:^|[^0-9A-Za-z)])([-−])\$?)?((?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)")
});
/// Letters that the text starts with, and that no word follows as one would the article "A".
static LEADING_LETTERS: LazyLock<Regex> = LazyLock::new(|| {
    compiled(
        r"^[\s*(]*(?:(?i:option|choice)s? )?([A-Z](?:\)?(?:,? and | & |, ?| )\(?[A-Z]\b)*)(?:[).:,*\n]|\s*$| [-(]| is\b)",
    )
});
static LABELS: LazyLock<Regex> = LazyLock::new(|| compiled(r"(?m)(?:^|[\s(*])([A-Z])[).]"));

pub(super) fn letter(index: usize) -> String {
    char::from(b'A' + index as u8).into()
}

/// The last match's first group that matched, or else all of it.
fn last_match<'a>(pattern: &Regex, text: &'a str) -> Option<&'a str> {
    let groups = pattern.captures_iter(text).last()?;
    groups.iter().skip(1).flatten().next().or(groups.get(0)).map(|found| found.as_str())
}

/// The part of a reply that answers, with whether anything marked it as that. A `pattern` must match.
pub(super) fn answer_in<'a>(reply: &'a str, pattern: Option<&Regex>) -> Option<(&'a str, bool)> {
    let marked = last_match(pattern.unwrap_or(&MARKED), reply).map(|text| (text.trim(), true));
    marked.or(pattern.is_none().then(|| (reply.trim(), false))).filter(|(text, _)| !text.is_empty())
}

/// Each in one spelling, so that equal numbers are equal texts.
pub(super) fn numbers(text: &str) -> impl Iterator<Item = String> {
    NUMBER.captures_iter(text).filter_map(|found| {
        let size: f64 = found[2].replace(',', "").parse().ok()?;
        Some(if found.get(1).is_some() { 0.0 - size } else { size }.to_string())
    })
}

pub(super) fn is_number(text: &str) -> bool {
    numbers(text).count() == 1
}

/// Without case, punctuation and articles, unless that is all that it has or would change a number.
pub(super) fn plain(text: &str) -> String {
    let bare = text.trim().trim_end_matches('.');
    let words = Some(for_squad(text).join(" ")).filter(|words| !words.is_empty() && bare.parse::<f64>().is_err());
    words.unwrap_or_else(|| bare.to_lowercase())
}

pub(super) fn contains(text: &str, part: &str) -> bool {
    format!(" {} ", plain(text)).contains(&format!(" {} ", plain(part)))
}

/// By their letters or their texts, in rising order. Unless `takes_many`, an answer that names several names none.
pub(super) fn choices(text: &str, choices: &[String], takes_many: bool) -> Option<Vec<usize>> {
    let of_letters = |letters: &str| {
        let capitals = letters.bytes().filter(u8::is_ascii_uppercase);
        capitals.map(|letter| usize::from(letter - b'A')).filter(|&index| index < choices.len()).collect::<Vec<_>>()
    };
    let those = |fits: &dyn Fn(&str) -> bool| (0..choices.len()).filter(|&index| fits(&choices[index])).collect();
    let leading = LEADING_LETTERS.captures(text).map_or(Vec::new(), |found| of_letters(&found[1]));
    let labelled: Vec<_> = LABELS.captures_iter(text).flat_map(|found| of_letters(&found[1])).collect();
    let readings = [
        if takes_many && !leading.is_empty() { [&leading[..], &labelled].concat() } else { leading },
        those(&|choice| plain(choice) == plain(text)),
        labelled,
        those(&|choice| contains(text, choice)),
    ];
    let mut found = readings.into_iter().find(|found| !found.is_empty())?;
    found.sort_unstable();
    found.dedup();
    (takes_many || found.len() == 1).then_some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_marked_answer_counts() {
        for (reply, found) in [
            ("So 2 + 3 = 5.\n**Answer:** 5 apples", ("5 apples", true)),
            ("The answer is 3? No.\n#### 1,250", ("1,250", true)),
            ("We get \\boxed{7}.", ("7", true)),
            (" I answered twice ", ("I answered twice", false)),
        ] {
            assert_eq!(answer_in(reply, None), Some(found));
        }
        assert_eq!(answer_in("nothing", Some(&compiled("=(.)"))), None);
        assert_eq!(Vec::from_iter(numbers("$1,250.00, 10-3 and -$4.5 or .5.")), ["1250", "10", "3", "-4.5", "0.5"]);
        assert!(plain("-1.5") != plain("15") && plain("A") != plain("the") && plain("The cat.") == plain("cat"));
    }

    #[test]
    fn choices_are_found_by_letter_or_text_and_an_article_is_no_letter() {
        let all = ["red fox", "lion", "grey owl"].map(str::to_owned);
        for (text, one, many) in [
            ("B", Some(vec![1]), Some(vec![1])),
            ("(C) grey owl", Some(vec![2]), Some(vec![2])),
            ("A lion", Some(vec![1]), Some(vec![1])),
            ("I think C. is right", Some(vec![2]), Some(vec![2])),
            ("A, C", None, Some(vec![0, 2])),
            ("A and B.", None, Some(vec![0, 1])),
            ("A. red fox\nC. grey owl", Some(vec![0]), Some(vec![0, 2])),
            ("D", None, None),
        ] {
            assert_eq!((choices(text, &all, false), choices(text, &all, true)), (one, many), "{text}");
        }
    }
}
