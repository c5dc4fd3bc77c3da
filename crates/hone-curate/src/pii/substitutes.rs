//! Made-up values of the same form. One value always gets the same one, so nothing need be remembered.

use hone_io::Sha256;

use crate::words::each_word;

fn draws(key: &str, value: &str) -> fastrand::Rng {
    let digest = Sha256::of(format!("{} {key}{value}", key.len()).as_bytes());
    fastrand::Rng::with_seed(u64::from_str_radix(&digest[..16], 16).expect("a digest is hexadecimal"))
}

/// One of about two billion, so that two names seldom meet.
fn made_up_word(key: &str, word: &str) -> String {
    let mut rng = draws(key, &word.to_lowercase());
    let letters = (0..10).map(|at| if at % 2 == 0 { &b"bdfghklmnprstvz"[..] } else { b"aeiou" });
    let made = letters.map(|choice| char::from(choice[rng.usize(..choice.len())]));
    made.enumerate()
        .map(|(at, own)| if at == 0 && word.starts_with(char::is_uppercase) { own.to_ascii_uppercase() } else { own })
        .collect()
}

/// Its digits and letters are drawn anew, and whatever parts them stays.
fn scrambled(key: &str, value: &str) -> String {
    let mut bare = String::new();
    each_word(value, |word| bare += word);
    let mut rng = draws(key, &bare);
    let other = |own: char| match own {
        _ if own.is_numeric() => rng.digit(10),
        _ if own.is_uppercase() => rng.uppercase(),
        _ if own.is_alphabetic() => rng.lowercase(),
        _ => own,
    };
    value.chars().map(other).collect()
}

pub fn substitute(kind: &str, value: &str, key: &str) -> String {
    let mut rng = draws(key, &value.to_lowercase());
    match kind {
        // These domains and addresses are reserved, and reach nobody.
        "EMAIL_ADDRESS" => format!("{}{}@example.com", made_up_word(key, &value.to_lowercase()), rng.u32(100..1000)),
        "URL" => format!("https://example.com/{}", made_up_word(key, &value.to_lowercase())),
        "IP_ADDRESS" if value.contains(':') => {
            format!("2001:db8::{:x}:{:x}:{:x}", rng.u16(..), rng.u16(..), rng.u16(..))
        }
        "IP_ADDRESS" => std::net::Ipv4Addr::from(rng.u32(0xf000_0000..u32::MAX)).to_string(),
        "SECRET" => format!("secret-{:016x}", draws(key, value).u64(..)),
        "DATE" => format!("{}-{:02}-{:02}", rng.u32(1950..2020), rng.u32(1..=12), rng.u32(1..=28)),
        "AGE" => rng.u32(18..90).to_string(),
        "CREDIT_CARD" | "IBAN_CODE" | "NATIONAL_ID" | "ID_NUMBER" | "PHONE_NUMBER" | "POSTCODE" => {
            scrambled(key, value)
        }
        // Word by word, so that a surname alone matches the whole name's.
        _ => {
            let part = |part: &str| {
                let word = part.trim_end_matches(|own: char| !own.is_alphanumeric());
                let is_name = word.chars().count() > 1 && word.chars().all(char::is_alphabetic);
                let other = if is_name { made_up_word(key, word) } else { scrambled(key, word) };
                if super::names::TITLES.contains(&word) { part.into() } else { other + &part[word.len()..] }
            };
            value.split_inclusive(|own: char| !own.is_alphanumeric()).map(part).collect()
        }
    }
}
