//! Text files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::{Error, IoContext, bytes_text};

/// Reads a text file of at most `limit` bytes; see [`decode_text`].
pub fn read_text(path: &Path, limit: u64) -> Result<String, Error> {
    let too_large = || Error::content(path, format!("it is over the limit of {}", bytes_text(limit)));
    let file = File::open(path).doing("open", path)?;
    if file.metadata().doing("read", path)?.len() > limit {
        return Err(too_large());
    }
    // A pipe has no length to check beforehand.
    let mut bytes = Vec::new();
    if file.take(limit + 1).read_to_end(&mut bytes).doing("read", path)? as u64 > limit {
        return Err(too_large());
    }
    decode_text(&bytes).map_err(|problem| Error::content(path, problem))
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path, limit: u64) -> Result<T, Error> {
    serde_json::from_str(&read_text(path, limit)?).map_err(|error| Error::content(path, format!("bad JSON: {error}")))
}

/// Decodes UTF-8, UTF-16 or Windows-1252, drops a byte-order mark, and ends every line with `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    let (encoding, body) = match Encoding::for_bom(bytes) {
        Some((encoding, mark)) => (encoding, &bytes[mark..]),
        None => (guess_encoding(bytes)?, bytes),
    };
    let Some(text) = encoding.decode_without_bom_handling_and_without_replacement(body) else {
        let lossy = encoding.decode_without_bom_handling(body).0;
        let line = lossy.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
        return Err(format!("line {line} is not valid {}; save the file as UTF-8", encoding.name()));
    };
    if text.contains('\0') {
        return Err("it is not plain text, since it has NUL bytes; unpack or convert it first".to_owned());
    }
    // DOS tools end a file with this mark.
    let text = text.strip_suffix('\x1a').unwrap_or(&text);
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.to_owned() })
}

fn guess_encoding(bytes: &[u8]) -> Result<&'static Encoding, String> {
    // UTF-16 without a mark shows in the zero high bytes of spaces and Latin letters.
    let start = &bytes[..bytes.len().min(4096)];
    let zeros = |offset: usize| start.iter().skip(offset).step_by(2).filter(|&&byte| byte == 0).count();
    match (zeros(0), zeros(1)) {
        (even, odd) if odd > start.len() / 16 && odd > 8 * even => return Ok(UTF_16LE),
        (even, odd) if even > start.len() / 16 && even > 8 * odd => return Ok(UTF_16BE),
        _ => {}
    }
    // Windows-1252 seldom forms a valid multi-byte sequence, so a file with more of those than faults is damaged UTF-8.
    let (mut sequences, mut faults) = (0, 0);
    for chunk in bytes.utf8_chunks() {
        sequences += chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count();
        faults += usize::from(!chunk.invalid().is_empty());
    }
    if faults <= sequences {
        return Ok(UTF_8);
    }
    // Accents stand alone among ASCII letters. Other scripts' code pages put their high bytes in runs.
    let in_runs = bytes.windows(2).filter(|pair| !pair[0].is_ascii() && !pair[1].is_ascii()).count();
    if in_runs > 3 && 4 * in_runs > bytes.iter().filter(|byte| !byte.is_ascii()).count() {
        return Err("it is not UTF-8, UTF-16 or Windows-1252; save the file as UTF-8".to_owned());
    }
    tracing::warn!("a text is not UTF-8, and is read as Windows-1252");
    Ok(WINDOWS_1252)
}
