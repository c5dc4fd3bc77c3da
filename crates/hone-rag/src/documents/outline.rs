//! Gathers a document's text into sections, whatever its format.

use unicode_normalization::UnicodeNormalization;

use super::Section;
use crate::passage::HEADING_JOINT;

const MAX_HEADING_BYTES: usize = 1000;

#[derive(Default)]
pub(super) struct Outline {
    /// With their levels, from the outermost.
    headings: Vec<(usize, String)>,
    /// The level of the heading that is being read.
    open_level: Option<usize>,
    /// Whether the innermost heading has nothing under it so far.
    is_bare: bool,
    is_in_row: bool,
    page: Option<u32>,
    text: String,
    sections: Vec<Section>,
}

/// One spelling of accents, and nothing invisible that would part a word.
pub(super) fn tidy(text: &str) -> String {
    let is_seen = |letter: &char| !matches!(letter, '\u{ad}' | '\u{200b}' | '\u{feff}');
    let is_blank = |letter: char| letter == '\u{a0}' || (letter.is_control() && !"\n\t".contains(letter));
    let plain = |letter: char| if is_blank(letter) { ' ' } else { letter };
    text.trim().replace("\r\n", "\n").chars().filter(is_seen).map(plain).nfc().collect()
}

impl Outline {
    pub(super) fn verbatim(&mut self, text: &str) {
        self.text += text;
    }

    /// Any run of blanks is one space.
    pub(super) fn flowing(&mut self, text: &str) {
        for letter in text.chars() {
            match letter.is_whitespace() {
                true if self.text.ends_with(char::is_whitespace) => {}
                true => self.text.push(' '),
                false => self.text.push(letter),
            }
        }
    }

    /// Makes the text end with at least so many line breaks.
    pub(super) fn end_lines(&mut self, count: usize) {
        if self.is_in_row {
            return self.flowing(" ");
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        let present = self.text.len() - self.text.trim_end_matches('\n').len();
        self.text.extend(std::iter::repeat_n('\n', count.saturating_sub(present)));
    }

    /// Until the row ends, its text stays on one line.
    pub(super) fn begin_cell(&mut self) {
        if std::mem::replace(&mut self.is_in_row, true) {
            self.flowing(" | ");
        }
    }

    pub(super) fn end_row(&mut self) {
        self.is_in_row = false;
        self.end_lines(1);
    }

    pub(super) fn begin_heading(&mut self, level: usize) {
        self.end_heading();
        self.end_section(level);
        // A table with headings in it lays out a page.
        self.is_in_row = false;
        self.open_level = Some(level);
    }

    pub(super) fn end_heading(&mut self) {
        let Some(level) = self.open_level.take() else { return };
        let heading = Vec::from_iter(tidy(&self.text).split_whitespace()).join(" ");
        // One that was never closed is the section's text.
        if heading.len() <= MAX_HEADING_BYTES {
            self.text.clear();
            self.headings.retain(|(own, above)| *own < level && *above != heading);
            self.is_bare = !heading.is_empty();
            self.headings.extend(self.is_bare.then_some((level, heading)));
        }
    }

    pub(super) fn heading(&mut self, level: usize, text: &str) {
        self.begin_heading(level);
        self.flowing(text);
        self.end_heading();
    }

    pub(super) fn begin_page(&mut self, page: u32) {
        if self.open_level.is_none() {
            self.end_section(usize::MAX);
        }
        self.page = Some(page);
    }

    /// Before a heading of `next_level`. A heading that would vanish with nothing under it becomes a text.
    fn end_section(&mut self, next_level: usize) {
        let mut text = tidy(&std::mem::take(&mut self.text));
        if text.is_empty() && self.is_bare {
            text = self.headings.pop_if(|(level, _)| *level >= next_level).unwrap_or_default().1;
        }
        if !text.is_empty() {
            let path = Vec::from_iter(self.headings.iter().map(|(_, heading)| &heading[..])).join(HEADING_JOINT);
            self.sections.push(Section { heading: Some(path).filter(|path| !path.is_empty()), page: self.page, text });
            self.is_bare = false;
        }
    }

    pub(super) fn finish(mut self) -> Vec<Section> {
        self.end_heading();
        self.end_section(0);
        self.sections
    }
}
