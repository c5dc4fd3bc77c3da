//! Personal data that shows by its form.

use std::ops::Range;
use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};

use super::checks::{self, has_digits, phone};
use super::context::is_something_else;

/// A type, a pattern and a check. If the pattern has a group, that is the find and the rest is its cue.
type Rule = (&'static str, &'static str, fn(&str) -> bool);

fn any(_: &str) -> bool {
    true
}

/// Where finds overlap, the earlier rule wins.
const RULES: &[Rule] = &[
    (
        "SECRET",
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[A-Za-z0-9+/=:,\s\\]*(?:-?[A-Za-z0-9+/=:,\s\\]+)*(?:-----END [A-Z ]*-----)?",
        any,
    ),
    (
        "SECRET",
        r"\b(?:A[KS]IA[A-Z0-9]{16}\b|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,}|glpat-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|npm_[A-Za-z0-9]{36})",
        any,
    ),
    (
        "SECRET",
        r"\b(?:xox[abprs]-[\w-]{10,}|AIza[\w-]{35}|[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",
        any,
    ),
    ("SECRET", r"\bsk-[\w-]{20,}", checks::secret),
    ("SECRET", r"[a-z]://[^\s:/@]*:([^\s/@]+)@", any),
    ("SECRET", r"\b(?:Bearer|Basic) ([\w.+/=-]{16,})", checks::secret),
    (
        "SECRET",
        r#"(?i-u:passw(?:or)?d|_pass|pwd|secret|token|(?:api|access|secret|private)[ _-]?key)["']?(?:{IS}| is )["']?([^\s"',;]{5,}[^\s"',;.])"#,
        checks::secret,
    ),
    (
        "SECRET",
        r#"(?m)(?:(?i-u:passw(?:or)?d)|_PASS)["']?{IS}["']?([^\s"',;]{3,}[^\s"',;.:])(?:["']|\.?[ \r]*$)"#,
        checks::password,
    ),
    ("EMAIL_ADDRESS", r"[{LETTER}\d_][{LETTER}\w.%+'-]*@(?:[{LETTER}\d-]+\.)+[A-Za-z\p{Cyrillic}]{2,}", checks::email),
    ("IBAN_CODE", r"\b[A-Za-z]{2}\d\d(?:[ -]?[A-Za-z0-9]{4}){2,7}(?:[ -]?[A-Za-z0-9]{1,3})?\b", checks::iban),
    ("CREDIT_CARD", r"\b(?:\d{12,19}|\d{4}(?:[ -]\d{3,6}){2,4})\b", checks::card),
    ("NATIONAL_ID", r"\b\d{3}-\d\d-\d{4}\b", checks::social_security),
    ("NATIONAL_ID", r"(?i-u:\bssn|social security)[^\d\n]{1,20}\b(\d{3} ?\d\d ?\d{4})\b", checks::social_security),
    ("NATIONAL_ID", r"\b[A-CEGHJ-PR-TW-Z][A-CEGHJ-NPR-TW-Z] ?\d\d ?\d\d ?\d\d ?[A-D]\b", checks::national_insurance),
    ("NATIONAL_ID", r"\b[XYZ\d]\d{7}-?[A-Z]\b", checks::spanish),
    ("NATIONAL_ID", r"\b[12] ?\d\d ?[01]\d ?\d\d ?\d{3} ?\d{3} ?\d\d\b", checks::french),
    ("NATIONAL_ID", r"\b\d{3}\.\d{3}\.\d{3}-\d\d\b", checks::brazilian),
    ("NATIONAL_ID", r"\b\d{6}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dX]\b", checks::chinese),
    ("NATIONAL_ID", r"\b(?:[1-79]\d\d-\d{3}-\d{3}|\d\d[01]\d[0-3]\d-\d{4})\b", checks::luhn),
    ("NATIONAL_ID", r"\bSIN\b[^\d\n]{1,20}\b(\d{3} ?\d{3} ?\d{3})\b", checks::luhn),
    ("NATIONAL_ID", r"(?i-u:aadhaa?r)[^\d\n]{1,20}\b([2-9]\d{3} ?\d{4} ?\d{4})\b", checks::verhoeff),
    ("IP_ADDRESS", r"\b\d{1,3}(?:\.\d{1,3}){3}\b", checks::ip_v4),
    ("IP_ADDRESS", r"\b[0-9A-Fa-f]{1,4}(?:::?[0-9A-Fa-f]{1,4}){1,7}\b", checks::ip_v6),
    ("URL", r#"\b(?:https?://|www\.)[^\s<>"]*[^\s<>"'.,;:!?)\]]"#, any),
    (
        "DATE",
        r"\b(?:(?:19|20)\d\d[-/][01]?\d[-/][0-3]?\d(?:[T ][0-2]\d:\d\d(?::\d\d(?:\.\d+)?)?Z?)?|[0-3]?\d[-./][0-3]?\d[-./](?:19|20)\d\d|[0-3]?\d/[0-3]?\d/\d\d)\b",
        any,
    ),
    (
        "DATE",
        r"\b(?:[0-3]?\d(?:st|nd|rd|th)?(?: of)? {MONTH}(?:,? \d{4})?|{MONTH} [0-3]?\d(?:st|nd|rd|th)?(?:,? \d{4})?)\b",
        any,
    ),
    (
        "ID_NUMBER",
        r"(?i-u:passport|driv(?:er'?s?|ing) licen[cs]e|licen[cs]e n|(?:tax|national) id|\bid n|account n)[^\d\n]{0,24}\b([A-Z]{0,3}\d[\dA-Z-]{4,22})\b",
        has_digits::<5>,
    ),
    ("PHONE_NUMBER", r"\+[1-9]\d{0,2}(?:[ .-]{0,2}\(\d{1,4}\))?(?:[ .-]?\d{1,12}){1,6}{EXTENSION}\b", phone::<8>),
    (
        "PHONE_NUMBER",
        r"(?:\b(?:00)?1[ .-])?(?:\(\d{3}\)[ .-]?|\b\d{3}[ .-])\d{3}[.-]\d{4}{EXTENSION}\b|\b[2-9]\d\d [2-9]\d\d \d{4}\b|\b07\d{9}\b",
        any,
    ),
    ("PHONE_NUMBER", r"(?:\(0?\d{2,4}\)[ .-]?\d{2,5}|\b0[1-9]\d{0,3})(?:[ ./-]\d{2,8}){1,4}\b", phone::<9>),
    (
        "PHONE_NUMBER",
        r"(?i-u:phone|\btel\b|\bcall|mobile|\bcell\b|\bfax|\bdial\b|whatsapp|\b(?:text|reach|contact|ring) (?:me|us|him|her)|my number)[^\d]{0,30}?(\(?\b\d[\d() .-]{5,18}\d{EXTENSION})\b",
        phone::<7>,
    ),
    ("ADDRESS", r"\b\d{1,6}[A-Za-z]?,? (?:(?:{NAME}|\d+(?:st|nd|rd|th)) ){1,4}{STREET}\b(?: [NS][EW]\b)?", any),
    (
        "ADDRESS",
        r"(?:\b\d{1,5},? )?\b(?:Rue|rue|Avenue|Avenida|Avda\.|Av\.|Boulevard|Chemin|Quai|Calle|Carrer|Paseo|Plaza|Rua|Travessa|Via|Viale|Corso|Piazza|Strada|[Uu]l\.|Ulica|Jalan) (?:[a-z']{1,5} ){0,2}{NAME}(?: (?:[a-z']{1,3} )?{NAME}){0,3}(?:,? \d{1,5}\b)?",
        has_digits::<1>,
    ),
    (
        "ADDRESS",
        r"(?:{NAME} ){0,1}\p{Lu}\p{L}* ?(?:[Ss]tra(?:ß|ss)e|[Ss]tr\.|[Ww]eg|[Pp]latz|[Gg]asse|[Aa]llee|damm|straat|laan|gracht|plein|gatan?|vägen|vej|gade|veien|vegen|katu|tie|kuja|utca|út|tér|u\.|stræti|braut|vegur) \d{1,4}[a-z]?\b",
        any,
    ),
    (
        "ADDRESS",
        r"\bBox \d{3,6}\b|\b(?:(?:P\.? ?O\.? |Post )Box|[Aa]pt\.?|[Aa]partment|[Ss]uite|Flat|PSC|Postbox|Postfach) #?\d{1,6}[A-Z]?\b|\b[AFD]PO,? A[AEP] \d{5}\b",
        any,
    ),
    ("POSTCODE", r"(?i-u:\bzip|post(?:al)? ?code)[^\d\n]{1,16}?\b(\d{3,6}(?:[ -]\d{2,4})?)\b", any),
    ("POSTCODE", r"\b(?:[A-Z]{1,2}\d[A-Z\d]? \d[ABD-HJLNP-UW-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b", any),
    ("POSTCODE", r", ([A-Z]{2},? \d{5}(?:-\d{4})?)\b", any),
    ("AGE", r"\b(\d{1,3})[ -](?:years?[ -]old|years of age|y/?o)\b", any),
    ("AGE", r"(?i-u:\bage[d:]?(?: of| is)?|\bturn(?:ed|s|ing)) (\d{1,2})\b", any),
];

const PARTS: [(&str, &str); 9] = [
    (
        "{MONTH}",
        r"(?:January|February|March|April|May|June|July|August|September|October|November|December|(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.?)",
    ),
    ("{EXTENSION}", r"(?: ?(?:x|ext\.? ?)\d{1,5})?"),
    ("{IS}", r"[ \t]*[:=][ \t]*"),
    // Scripts without spaces would take the words around an address too.
    ("{LETTER}", r"\p{Latin}\p{Cyrillic}\p{Greek}"),
    ("{NAME}", r"\p{Lu}[\p{L}'’.-]*"),
    (
        "{STREET}",
        "(?:Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Lane|Ln|Drive|Dr|Court|Ct|Place|Pl|Square|Sq|Terrace|Way|Highway|Hwy|Parkway|Pkwy|Circle|Crescent|Close|Gardens|Grove|Row|Trail|Alley|Plaza|Walk|Mews|Parade|Quay|Pike|Loop)",
    ),
    // With Unicode's word boundaries, the fast engine gives up at any accent.
    (r"\b", r"(?-u:\b)"),
    (r"\d", "[0-9]"),
    (r"\w", "[0-9A-Za-z_]"),
];

static COMPILED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let expanded =
        |rule: &Rule| PARTS.iter().fold(rule.1.to_owned(), |source, (name, part)| source.replace(name, part));
    RULES
        .iter()
        .map(|rule| RegexBuilder::new(&expanded(rule)).dfa_size_limit(8 << 20).build().expect("it is valid"))
        .collect()
});

/// In a name such as `ip_10.0.0.1`, where a pattern would see no edge.
static JOINT: LazyLock<Regex> = LazyLock::new(|| Regex::new("([a-z])_([0-9])").expect("it is valid"));

pub(super) fn types() -> impl Iterator<Item = &'static str> {
    RULES.iter().map(|rule| rule.0)
}

/// Those of the types that are `wanted`, the surest first. They may overlap. Names are looked for in `cased`.
pub(super) fn find([text, cased]: [&str; 2], wanted: impl Fn(&str) -> bool) -> Vec<(&'static str, Range<usize>)> {
    let (mut found, has_digit) = (Vec::new(), text.bytes().any(|byte| byte.is_ascii_digit()));
    let parted = JOINT.replace_all(text, "$1 $2");
    let needs_no_digit = |kind: &str| ["SECRET", "EMAIL_ADDRESS", "URL"].contains(&kind);
    for (&(kind, _, check), pattern) in
        RULES.iter().zip(&*COMPILED).filter(|(rule, _)| wanted(rule.0) && (has_digit || needs_no_digit(rule.0)))
    {
        let text = match kind {
            "ADDRESS" | "DATE" => cased,
            "CREDIT_CARD" | "NATIONAL_ID" | "IP_ADDRESS" | "PHONE_NUMBER" => &parted,
            _ => text,
        };
        let (mut at, has_groups) = (0, ["IBAN_CODE", "CREDIT_CARD"].contains(&kind));
        while let Some(parts) = pattern.captures_at(text, at) {
            let own = parts.get(1).unwrap_or(parts.get_match());
            // Other numbers may stand right before or after one that is written in groups.
            let ends = own.as_str().rmatch_indices(' ').map(|(len, _)| own.start() + len).filter(|_| has_groups);
            let mut ranges = [own.end()].into_iter().chain(ends).map(|end| own.start()..end);
            let range = ranges.find(|range| check(&text[range.clone()]) && !is_something_else(kind, text, range));
            at = range.as_ref().map_or(if has_groups { own.start() + 1 } else { own.end() }, |range| range.end);
            found.extend(range.map(|range| (kind, range)));
        }
    }
    found
}
