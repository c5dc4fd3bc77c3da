//! The numbers in an English text, in digits or in words, each with its unit.

const SMALL: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen \
    sixteen seventeen eighteen nineteen";
const TENS: &str = "twenty thirty forty fifty sixty seventy eighty ninety";
/// Each with its other spellings. A plural's `s` is left off.
const UNITS: &str = "second|sec minute|min hour|hr day week month year decade percent|% dollar|$|usd euro|€|eur \
    pound|£|gbp|lb yen|¥ cent hundred thousand million billion mm cm metre|meter|m kilometre|kilometer|km mile foot|feet|ft \
    inch|inche gram|g kilogram|kg ton|tonne litre|liter mg ml kb mb gb tb";
/// As in "25 working days".
const UNIT_WITHIN: usize = 2;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Amount {
    /// In digits, without commas.
    pub number: String,
    pub unit: Option<&'static str>,
}

fn value_of(word: &str) -> Option<usize> {
    let place = |list: &str| list.split_whitespace().position(|own| own == word);
    place(SMALL).or_else(|| Some(20 + 10 * place(TENS)?))
}

pub(crate) fn is_number(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit()) || value_of(word).is_some()
}

fn unit_of(word: &str) -> Option<&'static str> {
    let is_it = |own: &str| own == word || (own.len() > 1 && Some(own) == word.strip_suffix('s'));
    UNITS.split_whitespace().find(|spellings| spellings.split('|').any(is_it))
}

/// Runs of digits with their points and commas, runs of letters, and every other mark but a hyphen.
fn tokens(text: &str) -> Vec<&str> {
    let (mut all, mut rest) = (Vec::new(), text);
    while let Some(first) = rest.chars().next() {
        let run = |goes_on: fn(char) -> bool| &rest[..rest.find(|own| !goes_on(own)).unwrap_or(rest.len())];
        let token = match first {
            '0'..='9' => run(|own| own.is_ascii_digit() || ".,".contains(own)).trim_end_matches(['.', ',']),
            _ if first.is_alphabetic() => run(char::is_alphabetic),
            _ => &rest[..first.len_utf8()],
        };
        all.extend((!first.is_whitespace() && first != '-').then_some(token));
        rest = &rest[token.len()..];
    }
    all
}

pub(crate) fn amounts(text: &str) -> Vec<Amount> {
    let text = text.to_lowercase();
    let (tokens, mut all, mut at) = (tokens(&text), Vec::new(), 0_usize);
    let is_word = |token: &&&str| token.starts_with(|own: char| own.is_alphabetic() || "%$€£¥".contains(own));
    while let Some(&token) = tokens.get(at) {
        let sign = at.checked_sub(1).map(|before| tokens[before]).filter(|own| "$€£¥".contains(own));
        at += 1;
        let number = match value_of(token) {
            Some(value) => {
                let ones = tokens.get(at).and_then(|own| value_of(own)).filter(|own| value >= 20 && *own < 10);
                at += usize::from(ones.is_some());
                (value + ones.unwrap_or(0)).to_string()
            }
            None if token.starts_with(|own: char| own.is_ascii_digit()) => token.replace(',', ""),
            None => continue,
        };
        let after = tokens[at..].iter().take(UNIT_WITHIN).take_while(is_word).take_while(|own| !is_number(own));
        let units = Vec::from_iter(sign.and_then(unit_of).into_iter().chain(after.copied().find_map(unit_of)));
        // "One" is as often a pronoun.
        if units.is_empty() && token != "one" {
            all.push(Amount { number: number.clone(), unit: None });
        }
        all.extend(units.into_iter().map(|unit| Amount { number: number.clone(), unit: Some(unit) }));
    }
    all
}

impl Amount {
    /// A number without a unit stands for any.
    pub(crate) fn is_among(&self, others: &[Self]) -> bool {
        let mut units = others.iter().filter(|own| own.number == self.number).map(|own| own.unit);
        units.any(|unit| unit == self.unit || unit.is_none() || self.unit.is_none())
    }
}
