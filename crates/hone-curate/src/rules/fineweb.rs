//! FineWeb's rules on a page's lines.

use super::{Verdict, ends_sentence, letters, repeats, share, tokens, unless};

pub(crate) fn quality(text: &str) -> Verdict {
    let lines: Vec<_> = text.split('\n').filter(|line| !line.trim().is_empty()).collect();
    let of_lines =
        |is_counted: fn(&str) -> bool| share(lines.iter().filter(|line| is_counted(line)).count(), lines.len());
    unless(of_lines(|line| line.ends_with(ends_sentence)) < 0.12, "few_punctuated_lines")?;
    unless(of_lines(|line| letters(line) <= 30) > 0.67, "short_lines")?;
    let breaks = text.matches('\n').count();
    unless(share(repeats(lines.iter().copied())[2], letters(text) - breaks) > 0.01, "repeated_line_letters")?;
    // There are never fewer tokens than words, so most texts need not be cut.
    let has_enough_words = text.split_whitespace().nth(4 * breaks).is_some();
    unless(!has_enough_words && share(breaks, tokens(text).len()) > 0.3, "many_line_breaks")
}
