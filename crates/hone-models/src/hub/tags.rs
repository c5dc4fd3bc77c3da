//! Which GGUF file of a repository `owner/name:TAG` means.

use super::is_inside;
use crate::gguf::parse_name;

const SEPARATORS: [char; 4] = ['-', '.', '_', '/'];

/// A file of each model, with its name in lower case and without its ending. Projectors and the like are left out.
fn models(files: &[String]) -> Vec<(&str, String)> {
    let is_model = |name: &&String| {
        let lower = name.rsplit('/').next().unwrap_or_default().to_lowercase();
        let is_companion = lower.contains("mmproj") || lower.starts_with("imatrix") || lower.starts_with("mtp-");
        lower.ends_with(".gguf")
            && is_inside(name)
            && !is_companion
            && parse_name(name).1.is_none_or(|(index, _)| index == 1)
    };
    let mut models: Vec<_> =
        files.iter().filter(is_model).map(|name| (&name[..], parse_name(name).0.to_lowercase())).collect();
    models.sort();
    models
}

/// What there is to choose from.
pub(super) fn all(files: &[String]) -> Vec<&str> {
    models(files).into_iter().map(|(name, _)| name).collect()
}

/// The files whose names end with `tag`. One whose name only adds to another's, as `UD-Q4_K_M` does, gives way.
pub(super) fn matching<'a>(files: &'a [String], tag: &str) -> Vec<&'a str> {
    if let Some(exact) = files.iter().find(|name| *name == tag && name.ends_with(".gguf") && is_inside(name)) {
        return vec![exact];
    }
    let (models, tag) = (models(files), parse_name(tag).0.to_lowercase());
    let before_tag = models.iter().filter_map(|(name, stem)| {
        let before = stem.strip_suffix(&tag).filter(|before| before.is_empty() || before.ends_with(SEPARATORS))?;
        Some((*name, before.rsplit('/').next()?))
    });
    let found: Vec<_> = before_tag.collect();
    let extends_another =
        |before: &str| found.iter().any(|(_, other)| before.len() > other.len() && before.starts_with(other));
    found.iter().filter(|(_, before)| !extends_another(before)).map(|(name, _)| *name).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tag_names_one_whole_type() {
        let files = [
            "m-Q4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-IQ4_NL.gguf",
            "m-BF16.gguf",
            "mmproj-F16.gguf",
            "m.q2_k.gguf",
            "m-Q2_K_L.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "a-Q5_0.gguf",
            "b-Q5_0.gguf",
            "../m-Q6_K.gguf",
        ]
        .map(String::from);
        for (tag, expected) in [
            ("q4_k_m", &[0][..]),
            ("UD-Q4_K_M", &[1]),
            ("Q4_NL", &[]),
            ("F16", &[]),
            ("Q2_K", &[5]),
            ("Q8_0", &[8]),
            ("Q5_0", &[9, 10]),
            ("b-Q5_0.gguf", &[10]),
            ("Q6_K", &[]),
        ] {
            assert_eq!(
                super::matching(&files, tag),
                expected.iter().map(|&at| &files[at]).collect::<Vec<_>>(),
                "{tag}"
            );
        }
    }
}
