//! Synonyms from WordNet's own database files, which the user supplies.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use hone_io::{Error, read_text};

const MAX_FILE_BYTES: u64 = 100_000_000;
/// Each part of speech, with the endings that WordNet takes off to find a base form.
const PARTS: [(&str, &str); 4] = [
    ("noun", "s> ses>s ves>f xes>x zes>z ches>ch shes>sh men>man ies>y"),
    ("verb", "s> ies>y es>e es> ed>e ed> ing>e ing>"),
    ("adj", "er> est> er>e est>e"),
    ("adv", ""),
];

pub struct WordNet(Vec<Part>);

#[derive(Default)]
struct Part {
    endings: Vec<(&'static str, &'static str)>,
    exceptions: HashMap<String, Vec<String>>,
    /// The single words of each sense, and the senses of each word in lower case.
    senses: Vec<Vec<String>>,
    index: HashMap<String, Vec<u32>>,
}

impl WordNet {
    /// Where WordNet's own tools, NLTK, Debian or Homebrew have it.
    pub fn find() -> Option<PathBuf> {
        let from = |variable, under| Some(Path::new(&std::env::var_os(variable)?).join(under));
        let own =
            [from("WNSEARCHDIR", ""), from("NLTK_DATA", "corpora/wordnet"), from("HOME", "nltk_data/corpora/wordnet")];
        let shared = ["/usr/share/wordnet", "/usr/local/WordNet-3.0/dict", "/opt/homebrew/opt/wordnet/dict"];
        own.into_iter().flatten().chain(shared.map(PathBuf::from)).find(|folder| folder.join("data.noun").is_file())
    }

    pub fn read(folder: &Path) -> Result<Self, Error> {
        PARTS.into_iter().map(|(name, endings)| Part::read(folder, name, endings)).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn synonyms(&self, word: &str) -> Vec<String> {
        let mut found = Vec::new();
        for Part { endings, exceptions, senses, index } in &self.0 {
            let by_rule =
                || endings.iter().filter_map(|(old, new)| Some(format!("{}{new}", word.strip_suffix(old)?))).collect();
            let bases: Vec<String> = exceptions.get(word).cloned().unwrap_or_else(by_rule);
            let meant = bases.iter().map(String::as_str).chain([word]).filter_map(|form| index.get(form)).flatten();
            found.extend(meant.flat_map(|&sense| &senses[sense as usize]).cloned());
        }
        found
    }
}

impl Part {
    fn read(folder: &Path, name: &str, endings: &'static str) -> Result<Self, Error> {
        let mut part =
            Self { endings: endings.split(' ').filter_map(|rule| rule.split_once('>')).collect(), ..Self::default() };
        let path = folder.join(format!("data.{name}"));
        // The lines of its licence start with blanks.
        for (number, line) in
            (1..).zip(read_text(&path, MAX_FILE_BYTES)?.lines()).filter(|(_, line)| !line.starts_with(' '))
        {
            let mut fields = line.split(' ');
            let count = fields.nth(3).and_then(|count| usize::from_str_radix(count, 16).ok());
            let count = count.ok_or_else(|| Error::content(&path, format!("line {number} is not one of WordNet's")))?;
            // An adjective may say where it stands, as in `galore(ip)`.
            let words: Vec<_> = fields.step_by(2).take(count).filter_map(|word| word.split('(').next()).collect();
            words
                .iter()
                .for_each(|word| part.index.entry(word.to_lowercase()).or_default().push(part.senses.len() as u32));
            part.senses.push(words.into_iter().filter(|word| !word.contains('_')).map(str::to_owned).collect());
        }
        for line in read_text(&folder.join(format!("{name}.exc")), MAX_FILE_BYTES)?.lines() {
            let mut forms = line.split_whitespace().map(str::to_owned);
            part.exceptions.extend(forms.next().map(|form| (form, forms.collect())));
        }
        Ok(part)
    }
}
