//! Finds the answer in a reply.

use std::sync::LazyLock;

use regex::Regex;

fn compiled(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is valid")
}

/// What sets an answer off, the surer marks first. `####` before a word is a heading.
static MARKS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        r#"(?im)\banswers?[*"]*\s*:[\s*]*(.*[^\s*])|####\s*([^a-z\n]*[0-9][^a-z\n]*)$|\\boxed\{([^{}]+)\}"#,
        r"(?i)\b(?:answers?|(?:correct|right|best) (?:option|choice)s?) (?:is|are)\b:?[\s*]*(.*[^\s*])",
    ]
    .map(compiled)
});
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    compiled(
        r"(?:(?:^|[^0-9A-Za-z)])([-−])\$?)?((?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)(?:/([1-9][0-9]*))?",
    )
});
/// Letters that the text starts with, and that no word follows as one would the article "A".
static LEADING_LETTERS: LazyLock<Regex> = LazyLock::new(|| {
    let start = r#"^[\s*(\[$'"]*(?:(?i:option|choice)s? )?([A-Z](?:\)?(?:,? and | & |, ?| )\(?[A-Z]\b)*)"#;
    compiled(&format!(r#"{start}(?:[)\].:,*!$"\n]|'?\s*$| [-(]| (?:is|are|because|since|as|which)\b)"#))
});
static LABELS: LazyLock<Regex> = LazyLock::new(|| compiled(r"(?m)(?:^|[\s(*])([A-Z])[).]"));
static LATEX: LazyLock<[(Regex, &str); 3]> = LazyLock::new(|| {
    [
        (r"\{(,)\}|\\([$%])", "$1$2"),
        (r"\\(?:text|math)[a-z]*\{([^{}]*)\}", "$1"),
        (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", "$1/$2"),
    ]
    .map(|(pattern, plain)| (compiled(pattern), plain))
});

pub(super) fn letter(index: usize) -> String {
    char::from(b'A' + index as u8).into()
}

/// Each match's first group that matched, or else all of it, from the last match back.
fn matches(pattern: &Regex, text: &str) -> Vec<String> {
    let found =
        pattern.captures_iter(text).filter_map(|groups| groups.iter().skip(1).flatten().next().or(groups.get(0)));
    let mut found: Vec<_> = found.map(|found| found.as_str().trim().to_owned()).collect();
    found.reverse();
    found
}

/// The parts of a reply that may be its answer, the likeliest first, each with whether anything marked it as that.
/// A `pattern` gives just its last match.
pub(super) fn answers_in(reply: &str, pattern: Option<&Regex>) -> Vec<(String, bool)> {
    let mut found = pattern
        .map_or(Vec::new(), |pattern| matches(pattern, reply).into_iter().take(1).map(|text| (text, true)).collect());
    if pattern.is_none() {
        let reply = LATEX
            .iter()
            .fold(reply.to_owned(), |text, (pattern, plain)| pattern.replace_all(&text, *plain).into_owned());
        found.extend(MARKS.iter().flat_map(|mark| matches(mark, &reply)).map(|text| (text, true)));
        found.push((reply.trim().into(), false));
    }
    found.retain(|(text, _)| !text.is_empty());
    found
}

/// The first number of a marked answer, or of its sum's result. Otherwise the last.
pub(super) fn number(text: &str, is_marked: bool) -> Option<String> {
    if is_marked { numbers(text.rsplit('=').next()?).next() } else { numbers(text).last() }
}

/// Each in one spelling, so that equal numbers are equal texts.
pub(super) fn numbers(text: &str) -> impl Iterator<Item = String> {
    NUMBER.captures_iter(text).filter_map(|found| {
        let divisor = found.get(3).map_or(Ok(1.0), |divisor| divisor.as_str().parse()).ok()?;
        let size = found[2].replace(',', "").parse::<f64>().ok()? / divisor;
        Some(if found.get(1).is_some() { 0.0 - size } else { size }.to_string())
    })
}

pub(super) fn is_number(text: &str) -> bool {
    numbers(text).count() == 1
}

/// Without case, articles, and a sentence's punctuation around its words. Signs, and whatever is inside a word, stay.
pub(super) fn plain(text: &str) -> String {
    let (lowered, is_mark) = (text.to_lowercase(), |mark: char| ",;:!?\"'“”‘’()[]{}*`".contains(mark));
    let bare = lowered
        .split_whitespace()
        .map(|word| word.trim_start_matches(is_mark).trim_end_matches(|mark| mark == '.' || is_mark(mark)));
    let words: Vec<_> = bare.filter(|word| !word.is_empty()).collect();
    let kept = words.iter().filter(|word| words.len() == 1 || !["a", "an", "the"].contains(word));
    let spelt = |word: &&str| match word.split_once('.') {
        Some((whole, zeros)) if whole.parse::<i64>().is_ok() && zeros.bytes().all(|digit| digit == b'0') => {
            whole.to_owned()
        }
        _ => (*word).to_owned(),
    };
    Some(Vec::from_iter(kept.map(spelt)).join(" ")).filter(|plain| !plain.is_empty()).unwrap_or(lowered.trim().into())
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
        Some(plain(text)).filter(|word| word.len() == 1).map_or(Vec::new(), |word| of_letters(&word.to_uppercase())),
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
    fn numbers_are_found_after_their_marks() {
        for (reply, expected) in [
            ("So 2 + 3 = 5.\n**Answer:** 5 apples in 2 bags", "5"),
            ("The answer is 3? No.\n#### 1,250", "1250"),
            ("We get \\boxed{1{,}250} in 2 steps.", "1250"),
            ("\\boxed{\\frac{1}{2}}", "0.5"),
            ("Answer: 9 * 2 = 18", "18"),
            ("Answer: 3/4", "0.75"),
            ("#### Step 2\nIt is 10-3 or -$4.50.", "-4.5"),
        ] {
            let found = answers_in(reply, None).into_iter().find_map(|(text, is_marked)| number(&text, is_marked));
            assert_eq!(found.as_deref(), Some(expected), "{reply}");
        }
        assert!(answers_in("nothing", Some(&compiled("=(.)"))).is_empty());
    }

    #[test]
    fn only_a_sentences_punctuation_is_ignored() {
        for (a, b) in [
            ("1/2", "12"),
            ("$1.50", "$150"),
            ("-5 C", "5 C"),
            ("x-1", "x+1"),
            ("C++", "C#"),
            ("A", "the"),
            (".5", "5"),
        ] {
            assert_ne!(plain(a), plain(b));
        }
        assert_eq!(["**The cat.**", "3.0"].map(plain), ["cat", "3"]);
    }

    #[test]
    fn a_letter_is_found_however_it_is_dressed() {
        let all = ["red fox", "lion", "grey owl"].map(str::to_owned);
        let replies = "The answer is B because it roars.|Answer: B\nThe other answers are wrong.|Answer: b|Answer: (b)|Answer: $B$|\
                       Answer: 'B'|Answer: [B]|Answer: B!|\\boxed{\\text{B}}|The correct option is B|{\"answer\": \"B\"}";
        for reply in replies.split('|') {
            assert_eq!(
                answers_in(reply, None).iter().find_map(|(text, _)| choices(text, &all, false)),
                Some(vec![1]),
                "{reply}"
            );
        }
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
