//! Porter's stemmer of 1980, with NLTK's changes to it. The stemming crates have only its successor, Snowball.

/// Each rule is `ending>replacement`. Only the first whose ending fits is considered.
const IRREGULAR: &str = "sky>sky skies>sky dying>die lying>lie tying>tie news>news innings>inning inning>inning \
                         outings>outing outing>outing cannings>canning canning>canning howe>howe proceed>proceed \
                         exceed>exceed succeed>succeed";
const PLURALS: &str = "sses>ss ies>i ss>ss s>";
const DOUBLE_SUFFIXES: &str = "ational>ate tional>tion enci>ence anci>ance izer>ize bli>ble entli>ent eli>e ousli>ous \
                               ization>ize ation>ate ator>ate alism>al iveness>ive fulness>ful ousness>ous aliti>al \
                               iviti>ive biliti>ble fulli>ful";
const SUFFIXES: &str = "icate>ic ative> alize>al iciti>ic ical>ic ful> ness>";
const LAST_SUFFIXES: &str =
    "al> ance> ence> er> ic> able> ible> ant> ement> ment> ent> ou> ism> ate> iti> ous> ive> ize>";

type Rules = std::sync::LazyLock<Vec<(&'static str, &'static str)>>;

fn parse(rules: &'static str) -> Vec<(&'static str, &'static str)> {
    rules.split(' ').filter_map(|rule| rule.split_once('>')).collect()
}

static RULES: [Rules; 5] = [
    Rules::new(|| parse(IRREGULAR)),
    Rules::new(|| parse(PLURALS)),
    Rules::new(|| parse(DOUBLE_SUFFIXES)),
    Rules::new(|| parse(SUFFIXES)),
    Rules::new(|| parse(LAST_SUFFIXES)),
];

/// For each letter, whether it is a vowel. A `y` is one after a consonant.
fn vowels(word: &str) -> Vec<bool> {
    let step = |follows_consonant: &mut bool, letter| {
        let is_vowel = "aeiou".contains(letter) || (letter == 'y' && *follows_consonant);
        *follows_consonant = !is_vowel;
        Some(is_vowel)
    };
    word.chars().scan(false, step).collect()
}

/// How often a consonant follows a vowel.
fn measure(word: &str) -> usize {
    vowels(word).windows(2).filter(|pair| pair[0] && !pair[1]).count()
}

fn ends_short(word: &str) -> bool {
    let vowels = vowels(word);
    vowels == [true, false] || (vowels.ends_with(&[false, true, false]) && !word.ends_with(['w', 'x', 'y']))
}

fn replace(word: &mut String, rules: &[(&str, &str)], least_measure: usize) {
    if let Some((stem, ending)) = rules.iter().find_map(|(old, new)| Some((word.strip_suffix(old)?, new)))
        && (least_measure == 0 || measure(stem) >= least_measure)
    {
        *word = format!("{stem}{ending}");
    }
}

fn drop_tense(word: &mut String) {
    if word.ends_with("ied") {
        let ending = if word.chars().count() == 4 { "ie" } else { "i" };
        return replace(word, &[("ied", ending)], 0);
    }
    if word.ends_with("eed") {
        return replace(word, &[("eed", "ee")], 1);
    }
    let stem = word.strip_suffix("ed").or(word.strip_suffix("ing")).filter(|stem| vowels(stem).contains(&true));
    let Some(len) = stem.map(str::len) else { return };
    word.truncate(len);
    let is_doubled = word.chars().next_back() == word.chars().nth_back(1) && vowels(word).ends_with(&[false]);
    if is_doubled && !word.ends_with(['l', 's', 'z']) {
        word.pop();
    } else if ["at", "bl", "iz"].iter().any(|ending| word.ends_with(ending))
        || (!is_doubled && measure(word) == 1 && ends_short(word))
    {
        word.push('e');
    }
}

/// `word` is in lower case. Search indexes store these stems.
pub fn stem(word: &str) -> String {
    let ([irregular, plurals, double_suffixes, suffixes, last_suffixes], letters) = (&RULES, word.chars().count());
    if let Some(stem) =
        irregular.iter().find(|rule| rule.0 == word).map(|rule| rule.1).or((letters <= 2).then_some(word))
    {
        return stem.into();
    }
    let (is_like_ties, mut word) = (letters == 4 && word.ends_with("ies"), word.to_owned());
    replace(&mut word, if is_like_ties { &[("s", "")] } else { plurals }, 0);
    drop_tense(&mut word);
    if word.strip_suffix('y').is_some_and(|stem| matches!(vowels(stem)[..], [_, .., false])) {
        replace(&mut word, &[("y", "i")], 0);
    }
    replace(&mut word, &[("alli", "al")], 1);
    let is_study = word.ends_with("logi");
    replace(&mut word, if is_study { &[("ogi", "og")] } else { double_suffixes }, 1);
    replace(&mut word, suffixes, 1);
    let is_action = word.ends_with("sion") || word.ends_with("tion");
    replace(&mut word, if is_action { &[("ion", "")] } else { last_suffixes }, 2);
    let loses_e = word.strip_suffix('e').is_some_and(|stem| measure(stem) > usize::from(ends_short(stem)));
    if loses_e {
        word.pop();
    }
    if word.ends_with("ll") {
        replace(&mut word, &[("l", "")], 2);
    }
    word
}
