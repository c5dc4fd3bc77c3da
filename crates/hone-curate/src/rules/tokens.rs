//! Words and marks. The rules' thresholds were set with spaCy's English tokens, so these are cut much like them.

use crate::words::is_unspaced;

const ABBREVIATIONS: [&str; 32] = [
    "Mr.", "Mrs.", "Ms.", "Dr.", "Prof.", "St.", "Mt.", "Jr.", "Gen.", "Gov.", "Sen.", "Rep.", "Rev.", "Inc.", "Ltd.",
    "Co.", "Corp.", "Bros.", "vs.", "e.g.", "i.e.", "a.m.", "p.m.", "Jan.", "Feb.", "Aug.", "Sep.", "Sept.", "Oct.",
    "Nov.", "Dec.", "Ph.D.",
];
const CLITICS: [&str; 14] =
    ["'s", "’s", "n't", "n’t", "'re", "’re", "'ve", "’ve", "'ll", "’ll", "'d", "’d", "'m", "’m"];
const UNITS: [&str; 10] = ["km", "cm", "mm", "kg", "mph", "ft", "m", "g", "%", "+"];

/// Whether it is cut off either end of a word.
fn is_mark(letter: char) -> bool {
    match letter {
        _ if letter.is_ascii() => ",:;!?()[]{}<>_#*&'\"`".contains(letter),
        _ => !letter.is_alphanumeric(),
    }
}

fn dots_len(mut bytes: impl Iterator<Item = u8>) -> Option<usize> {
    Some(bytes.by_ref().take_while(|&byte| byte == b'.').count()).filter(|&len| len > 1)
}

fn prefix_len(word: &str) -> Option<usize> {
    let first = word.chars().next()?;
    if is_mark(first) || "%=$".contains(first) { Some(first.len_utf8()) } else { dots_len(word.bytes()) }
}

fn suffix_len(word: &str) -> Option<usize> {
    let mut backwards = word.chars().rev();
    let (last, before) = (backwards.next()?, backwards.next()?);
    if last == '.' && before != '.' {
        let is_initial = before.is_uppercase() && !backwards.next().is_some_and(char::is_uppercase);
        let is_short = is_initial || (word.len() == 2 && before.is_alphabetic()) || ABBREVIATIONS.contains(&word);
        return (!is_short).then_some(1);
    }
    let unit =
        |unit: &&str| word.strip_suffix(unit).is_some_and(|rest| rest.ends_with(|own: char| own.is_ascii_digit()));
    let ending = CLITICS.into_iter().find(|clitic| word.ends_with(clitic)).or_else(|| UNITS.into_iter().find(unit));
    if is_mark(last) { Some(last.len_utf8()) } else { ending.map(str::len).or_else(|| dots_len(word.bytes().rev())) }
}

/// The length of a mark at the start of `rest` that parts two words.
fn infix_len(before: char, rest: &str) -> Option<usize> {
    let first = rest.chars().next().filter(|&first| !first.is_alphanumeric() || is_unspaced(first))?;
    let len =
        if first == '-' { rest.bytes().take(3).take_while(|&byte| byte == b'-').count() } else { first.len_utf8() };
    let after = rest[len..].chars().next().unwrap_or(' ');
    let parts = match first {
        '.' if after == '.' => return dots_len(rest.bytes()),
        '.' => before.is_lowercase() && after.is_uppercase(),
        ',' => before.is_alphabetic() && after.is_alphabetic(),
        '-' | '+' | '*' | '^' if before.is_ascii_digit() && after.is_ascii_digit() => true,
        '-' | '–' | '—' | '~' | ':' | '<' | '>' | '=' | '/' => before.is_alphanumeric() && after.is_alphabetic(),
        _ => is_unspaced(first) || "…。，、！？".contains(first),
    };
    parts.then_some(len)
}

fn cut<'a>(mut word: &'a str, tokens: &mut Vec<&'a str>) {
    while let Some(len) = prefix_len(word).filter(|&len| len < word.len() && !CLITICS.contains(&word)) {
        tokens.push(&word[..len]);
        word = &word[len..];
    }
    let mut suffixes = Vec::new();
    while let Some(len) = suffix_len(word).filter(|&len| len < word.len()) {
        suffixes.push(&word[word.len() - len..]);
        word = &word[..word.len() - len];
    }
    let (mut start, mut before) = (0, ' ');
    let is_address = word.contains("://") || word.starts_with("www.");
    for (at, letter) in word.char_indices().filter(|_| !is_address) {
        if let Some(len) = (at >= start).then(|| infix_len(before, &word[at..])).flatten() {
            tokens.extend([&word[start..at], &word[at..at + len]].into_iter().filter(|part| !part.is_empty()));
            start = at + len;
        }
        before = letter;
    }
    tokens.extend(Some(&word[start..]).filter(|rest| !rest.is_empty()).into_iter().chain(suffixes.into_iter().rev()));
}

pub(crate) fn tokens(text: &str) -> Vec<&str> {
    let mut tokens = Vec::with_capacity(text.len() / 4);
    for word in text.split_whitespace() {
        if word.len() == 1 || word.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            tokens.push(word)
        } else {
            cut(word, &mut tokens)
        }
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::tokens;

    #[test]
    fn tokens_are_spacys() {
        let text =
            "Dr. Ng's (well-known) U.S. trip cost $5.20, didn't it? See https://a.example/x-y... 3-4 km, 10% OK.";
        let expected = "Dr. Ng 's ( well - known ) U.S. trip cost $ 5.20 , did n't it ? See https://a.example/x-y ... \
                        3 - 4 km , 10 % OK .";
        assert_eq!(tokens(text).join(" "), expected);
    }

    #[test]
    fn no_letter_is_lost() {
        let (mut rng, letters) = (fastrand::Rng::with_seed(1), Vec::from_iter("aZ9.-'’s,é東…/ \n(".chars()));
        for _ in 0..5000 {
            let text: String = (0..rng.usize(..12)).map(|_| letters[rng.usize(..letters.len())]).collect();
            assert_eq!(tokens(&text).concat(), text.split_whitespace().collect::<String>());
        }
    }
}
