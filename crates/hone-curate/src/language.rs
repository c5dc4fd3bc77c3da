//! Which language a text is in.

use whatlang::Lang;

use crate::words::each_word;

/// Taken from each of a text's start, middle and end.
const EXCERPT_BYTES: usize = 300;
/// Common in English, and hardly words in its neighbours.
const ENGLISH: [&str; 24] = [
    "the", "and", "that", "with", "which", "this", "from", "have", "were", "they", "their", "you", "what", "been",
    "would", "there", "your", "it", "of", "to", "his", "not", "how", "about",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Language(Lang);

impl Language {
    pub(crate) const ENGLISH: Self = Self(Lang::Eng);

    /// `None` if the text is too short or too mixed to tell.
    pub fn of(text: &str) -> Option<Self> {
        let excerpt =
            |start: usize| &text[text.floor_char_boundary(start)..text.floor_char_boundary(start + EXCERPT_BYTES)];
        let text = match text.len().checked_sub(3 * EXCERPT_BYTES) {
            Some(spare) => [0, spare / 2 + EXCERPT_BYTES, text.len() - EXCERPT_BYTES].map(excerpt).join(" "),
            None => text.into(),
        };
        // Trigrams take ten times as long as all the other rules, and most English shows without them.
        let (mut words, mut hits, mut kinds) = (0, 0, 0u32);
        each_word(&text, |word| {
            let known = ENGLISH.iter().position(|own| *own == word);
            (words, hits, kinds) =
                (words + 1, hits + usize::from(known.is_some()), kinds | known.map_or(0, |at| 1 << at));
        });
        if kinds.count_ones() >= 3 && 10 * hits >= words {
            return Some(Self::ENGLISH);
        }
        whatlang::detect(&text).filter(whatlang::Info::is_reliable).map(|found| Self(found.lang()))
    }

    pub fn name(self) -> &'static str {
        self.0.eng_name()
    }
}

/// By its name in English, or its ISO 639 code of two or three letters.
impl std::str::FromStr for Language {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        // The short codes of these name a family, of which one member is known.
        let code = match &text[..] {
            "zh" | "chinese" => "cmn",
            "fa" => "pes",
            "no" | "norwegian" => "nob",
            _ => isolang::Language::from_639_1(&text).map_or(&text[..], |known| known.to_639_3()),
        };
        let found = Lang::all().iter().find(|own| own.code() == code || own.eng_name().eq_ignore_ascii_case(&text));
        found.map(|&own| Self(own)).ok_or_else(|| {
            let codes = Vec::from_iter(Lang::all().iter().map(Lang::code)).join(" ");
            format!("write a name such as German, a code such as de, or one of: {codes}")
        })
    }
}
