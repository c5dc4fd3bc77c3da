//! An image's marks.

use std::path::Path;

use serde_json::{Value, json};

use crate::Result;
use crate::terminal::{print, print_json};

pub(super) fn show(path: &Path, as_json: bool) -> Result {
    let marks = hone_media::drawing::inspect(path)?;
    let (plain, answer) = (
        |own: &Value| own.as_str().map_or(own.to_string(), Into::into),
        |key: &str| if marks[key] == true { "yes" } else { "no" },
    );
    let manifest = marks["c2pa"].as_object().into_iter().flatten().filter(|(_, own)| **own != json!([]));
    let mut lines = vec![
        format!("{}: {}x{}", path.display(), marks["width"], marks["height"]),
        format!(
            "Marked as generated: {}",
            if marks["generated"] == true { "yes" } else { "no, which does not show that it is real" }
        ),
        format!("Digital source type: {}", marks["digital_source_type"].as_str().unwrap_or("none")),
        format!("Watermark: {} (score {})", answer("watermark"), marks["watermark_score"]),
        format!("C2PA manifest:{}", if marks["c2pa"].is_null() { " none" } else { "" }),
    ];
    lines.extend(manifest.map(|(key, own)| format!("  {key}: {}", plain(own))));
    lines.push(format!("Settings:{}", if marks["settings"].is_null() { " none" } else { "" }));
    lines.extend(marks["settings"].as_object().into_iter().flatten().map(|(key, own)| format!("  {key}: {own}")));
    Ok(if as_json { print_json(&marks) } else { print(lines.join("\n") + "\n") }?)
}
