//! Numbers and tables as text.

use hone_io::bytes_text;

use crate::{Metric, Report, Unit};

pub(crate) const METRIC_HEADINGS: [&str; 4] = ["", "before", "after", "change"];

/// `value` to `digits` significant digits, keeping every digit before the point.
pub fn number(value: f64, digits: i32) -> String {
    // The exponent is read after rounding, which may carry into the next power of ten.
    let scientific = format!("{value:.*e}", digits as usize - 1);
    let exponent = scientific.split_once('e').and_then(|(_, exponent)| exponent.parse().ok());
    let magnitude = exponent.filter(|_| value != 0.0).unwrap_or(digits - 1);
    format!("{value:.*}", (digits - 1 - magnitude).clamp(0, 9) as usize)
}

/// The start of a text, on one line.
pub fn preview(text: &str) -> String {
    const MOST: usize = 60;
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    characters.by_ref().take(MOST).collect::<String>() + if characters.next().is_some() { "…" } else { "" }
}

/// Aligned columns: the first `text_columns` to the left, and the rest to the right.
pub fn table<const N: usize>(headings: [&str; N], text_columns: usize, rows: &[[String; N]]) -> String {
    aligned(&headings.map(str::to_owned), text_columns, rows)
}

pub(crate) fn aligned(headings: &[String], text_columns: usize, rows: &[impl AsRef<[String]>]) -> String {
    let lines = || std::iter::once(headings).chain(rows.iter().map(AsRef::as_ref));
    let width = |i: usize| lines().map(|line| line[i].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let cell = |(i, text): (usize, &String)| match i < text_columns {
        true => format!("{text:<0$}", widths[i]),
        false => format!("{text:>0$}", widths[i]),
    };
    lines()
        .map(|line| line.iter().enumerate().map(cell).collect::<Vec<_>>().join("   ").trim_end().to_owned() + "\n")
        .collect()
}

impl Metric {
    /// The label, before, after and change.
    pub(crate) fn cells(&self) -> [String; 4] {
        let show = |value: f64| match self.unit {
            Unit::Number => number(value, 4),
            Unit::Nats | Unit::TokensPerSecond => number(value, 3),
            Unit::Share => format!("{:.1}%", 100.0 * value),
            Unit::Bytes => bytes_text(value as u64),
        };
        let change = match (self.unit, self.before.filter(|&before| before != 0.0)) {
            (Unit::Number | Unit::Bytes, Some(before)) => format!("{:+.1}%", 100.0 * (self.after / before - 1.0)),
            (Unit::TokensPerSecond, Some(before)) => format!("{:.2}×", self.after / before),
            _ => String::new(),
        };
        let after = show(self.after);
        let decimals = after.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let error = self.standard_error.map_or(String::new(), |error| match self.unit {
            Unit::Share => format!(" ± {:.1}", 100.0 * error),
            _ => format!(" ± {error:.decimals$}"),
        });
        [self.label.clone(), self.before.map_or("–".into(), show), after + &error, change]
    }
}

impl Report {
    pub fn to_text(&self) -> String {
        let rows: Vec<_> = self.metrics.values().map(Metric::cells).collect();
        let notes = self.notes.iter().map(|note| format!("Note: {note}"));
        let sentences: Vec<_> = self.method.iter().cloned().chain(notes).collect();
        format!("{}\n\n{}\n{}\n", self.title, table(METRIC_HEADINGS, 1, &rows), sentences.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::number;

    #[test]
    fn numbers_keep_their_significant_digits() {
        let shown = [0.0, 0.038_249, 0.999_99, -19.974, 12_345.6].map(|value| number(value, 3));
        assert_eq!(shown, ["0", "0.0382", "1.00", "-20.0", "12346"]);
    }
}
