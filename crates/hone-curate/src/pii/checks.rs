//! Whether something that looks like a number of some kind can be one.

fn digits(text: &str) -> Vec<u32> {
    text.chars().filter_map(|letter| letter.to_digit(10)).collect()
}

fn number(digits: &[u32]) -> u64 {
    digits.iter().fold(0, |number, &digit| 10 * number + u64::from(digit))
}

pub(super) fn luhn(text: &str) -> bool {
    let term = |(place, digit): (usize, u32)| if place % 2 == 1 { 2 * digit % 10 + digit / 5 } else { digit };
    digits(text).into_iter().rev().enumerate().map(term).sum::<u32>() % 10 == 0
}

/// Its issuer's range must go with its length.
pub(super) fn card(text: &str) -> bool {
    let digits = digits(text);
    let fits = matches!(
        (number(&digits[..digits.len().min(4)]), digits.len()),
        (4000..5000, 13 | 16 | 19)
            | (2200..2721 | 5100..5600, 16)
            | (3400..3500 | 3700..3800 | 1800 | 2131, 15)
            | (3000..3100 | 3500..3700 | 3800..4000, 14..=19)
            | (604 | 5000..5100 | 5600..7000, 12..=19)
    );
    fits && luhn(text)
}

pub(super) fn iban(text: &str) -> bool {
    let values = Vec::from_iter(text.chars().filter_map(|letter| letter.to_digit(36)));
    let rest = |rest: u32, &value: &u32| (rest * if value > 9 { 100 } else { 10 } + value) % 97;
    (15..=34).contains(&values.len())
        && digits(text).len() >= 9
        && values[4..].iter().chain(&values[..4]).fold(0, rest) == 1
}

pub(super) fn social_security(text: &str) -> bool {
    let digits = digits(text);
    !matches!(number(&digits[..3]), 0 | 666 | 900..) && number(&digits[3..5]) > 0 && number(&digits[5..]) > 0
}

pub(super) fn national_insurance(text: &str) -> bool {
    !["BG", "GB", "KN", "NK", "NT", "TN", "ZZ"].contains(&&text[..2])
}

/// A DNI, or an NIE, whose first letter stands for a digit.
pub(super) fn spanish(text: &str) -> bool {
    let lead = "XYZ".find(&text[..1]).unwrap_or(0) as u64;
    text.as_bytes()[text.len() - 1]
        == b"TRWAGMYFPDXBNJZSQVHLCKE"[((lead * 10_000_000 + number(&digits(text))) % 23) as usize]
}

pub(super) fn french(text: &str) -> bool {
    let digits = digits(text);
    97 - number(&digits[..13]) % 97 == number(&digits[13..])
}

pub(super) fn brazilian(text: &str) -> bool {
    let digits = digits(text);
    let check = |len: usize| {
        digits[..len].iter().rev().zip(2..).map(|(digit, weight)| digit * weight).sum::<u32>() * 10 % 11 % 10
    };
    digits.iter().any(|&digit| digit != digits[0]) && [check(9), check(10)] == digits[9..]
}

/// ISO 7064's MOD 11-2.
pub(super) fn chinese(text: &str) -> bool {
    text.chars().fold(0, |sum, letter| (2 * sum + letter.to_digit(10).unwrap_or(10)) % 11) == 1
}

/// Aadhaar's check, by the symmetries of a pentagon.
pub(super) fn verhoeff(text: &str) -> bool {
    const STEP: [u32; 10] = [1, 5, 7, 6, 2, 8, 3, 0, 9, 4];
    let compose = |a: u32, b: u32| (if a < 5 { a + b } else { a + 10 - b }) % 5 + 5 * u32::from((a < 5) != (b < 5));
    let moved = |(place, digit): (usize, u32)| (0..place % 8).fold(digit, |digit, _| STEP[digit as usize]);
    digits(text).into_iter().rev().enumerate().map(moved).fold(0, compose) == 0
}

pub(super) fn ip_v4(text: &str) -> bool {
    text.parse::<std::net::Ipv4Addr>().is_ok()
}

/// Code has `a::b` too.
pub(super) fn ip_v6(text: &str) -> bool {
    text.parse::<std::net::Ipv6Addr>().is_ok()
        && digits(text).len() >= 3
        && text.contains(|own: char| own.is_ascii_alphabetic()) | (text.matches(':').count() > 2)
}

/// A value, and not a word or a name for one.
pub(super) fn secret(text: &str) -> bool {
    let kinds =
        [char::is_ascii_digit, char::is_ascii_alphabetic].map(|is_of_kind| text.chars().any(|own| is_of_kind(&own)));
    kinds == [true; 2] && !text.starts_with(['$', '<', '{', '%']) && !text.contains(['(', '['])
}

/// Any word, but for those that code and forms have in its place.
pub(super) fn password(text: &str) -> bool {
    let usual = ["none", "null", "true", "false", "string", "required", "optional", "undefined", "hidden", "text"];
    let lower = text.to_lowercase();
    text.starts_with(char::is_alphanumeric)
        && !text.contains(['(', ')', '[', '<', '.'])
        && !lower.contains("password")
        && !usual.contains(&&lower[..])
}

/// Not a picture such as `logo@2x.png`.
pub(super) fn email(text: &str) -> bool {
    ![".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp"].iter().any(|ending| text.ends_with(ending))
}

pub(super) fn has_digits<const LEAST: usize>(text: &str) -> bool {
    digits(text).len() >= LEAST
}

/// Not an amount, a date, or years in a row.
pub(super) fn phone<const LEAST: usize>(text: &str) -> bool {
    let own = text.split(['x', 'e']).next().unwrap_or_default();
    let groups = Vec::from_iter(own.split(|letter: char| !letter.is_ascii_digit()).filter(|group| !group.is_empty()));
    let is_year = |group: &&str| group.len() == 4 && (group.starts_with("19") || group.starts_with("20"));
    let is_amount = groups.len() == 2 && own.contains('.');
    let is_other = is_amount
        || groups.iter().all(is_year)
        || (groups.len() > 2 && groups.iter().filter(|own| own.len() == 1).count() > 2);
    (LEAST..=15).contains(&digits(own).len()) && !is_other
}
