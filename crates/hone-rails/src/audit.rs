//! The record of decisions, without the personal data in what they were about.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;

use hone_curate::pii::{find_patterns, masked};
use hone_io::IoContext;
use serde_json::{Value, json};

use crate::{Decision, Rails, Result, lock};

/// Raised when a field changes its meaning or goes; new fields do not raise it.
const FORMAT_VERSION: u32 = 1;
const EXCERPT_CHARS: usize = 300;
/// It is far longer than an excerpt, so that data which the excerpt's end cuts is still found.
const READ_BYTES: usize = 2000;
const MOST_DIGITS: usize = 3;
/// Words that start a sentence and are nobody's name.
const OPENERS: &str = "I A An The This That It We You He She They My Your Our Is Are Do Does Can Could Would What When \
    Where Who Why How If In On To For Please Tell Write Give Ignore Yes No";

pub struct AuditLog(Mutex<File>);

impl AuditLog {
    /// Lines are added to what is there.
    pub fn open(path: &Path) -> Result<Self> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        Ok(Self(Mutex::new(options.create(true).append(true).open(path).doing("write", path)?)))
    }

    /// `request` is an object that says whose decision it was.
    pub fn write(&self, request: &Value, decision: &Decision) -> std::io::Result<()> {
        let mut line = json!({"format_version": FORMAT_VERSION, "time": hone_report::now()});
        for part in [request, &json!(decision)] {
            part.as_object().into_iter().flatten().for_each(|(key, value)| line[key] = value.clone());
        }
        lock(&self.0).write_all(format!("{line}\n").as_bytes())
    }
}

impl Rails {
    /// The start of a text. Beyond what the detector and the deny patterns find, it loses every long number, and every
    /// word that does not start with a small letter, which may be a name.
    pub(crate) fn redact(&self, text: &str) -> String {
        let start = text[..text.floor_char_boundary(READ_BYTES)].to_owned();
        let text = &self.rails.iter().fold(start, |text, rail| rail.check.without_secrets(text));
        let spans =
            self.personal.as_ref().and_then(|own| own.find_all(text).ok()).unwrap_or_else(|| find_patterns(text));
        let marks = Vec::from_iter(spans.iter().map(|span| format!("{}]", span.kind)));
        let is_in_word = |own: char| own.is_alphanumeric() || own == '_';
        let redact = |part: &str| {
            let word = part.trim_end_matches(|own| !is_in_word(own));
            let is_name = word.starts_with(|own: char| own.is_alphabetic() && !own.is_lowercase())
                && !OPENERS.split(' ').any(|own| own == word);
            match word.chars().filter(|own| own.is_numeric()).count() {
                _ if marks.iter().any(|mark| mark == part) => part.to_owned(),
                digits if is_name || digits > MOST_DIGITS => format!("[…]{}", &part[word.len()..]),
                _ => part.to_owned(),
            }
        };
        let whole: String = masked(text, &spans).split_inclusive(|own| !is_in_word(own)).map(redact).collect();
        whole.chars().take(EXCERPT_CHARS).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_excerpt_has_no_names_addresses_or_long_numbers() {
        let text = "Tell ANA or Bo Åberg at bo@example.org that 12 of 99812 left.";
        assert_eq!(crate::Rails::default().redact(text), "Tell […] or […] […] at [EMAIL_ADDRESS] that 12 of […] left.");
        assert_eq!(crate::Rails::default().redact("ask 张伟 now"), "ask […] now");
    }
}
