//! Text files as people save them.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::{Error, IoContext, bytes_text};

/// An encoding is judged from this much.
pub(crate) const CHUNK_BYTES: u64 = 256 << 10;
/// Stands for bytes that could not be decoded. It is in no valid UTF-8.
const FAULT: u8 = 0xff;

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
    parse_json(path, &read_text(path, limit)?)
}

/// For a file in which Python's `NaN` and `Infinity` mean "none". They are read as null.
pub fn read_python_json<T: serde::de::DeserializeOwned>(path: &Path, limit: u64) -> Result<T, Error> {
    parse_json(path, &crate::rows::json::without_nan(&read_text(path, limit)?))
}

fn parse_json<T: serde::de::DeserializeOwned>(path: &Path, text: &str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|error| Error::content(path, format!("bad JSON: {error}")))
}

/// Decodes UTF-8, UTF-16 or Windows-1252, drops a byte-order mark, and ends every line with `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    let mut text = Vec::new();
    Decoded::new(bytes).read_to_end(&mut text).map_err(|error| error.to_string())?;
    whole_text(text)
}

/// For all that a [`Decoded`] gave.
pub(crate) fn whole_text(bytes: Vec<u8>) -> Result<String, String> {
    String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        format!("line {} {UNDECODABLE}", 1 + before.iter().filter(|&&byte| byte == b'\n').count())
    })
}

pub(crate) const UNDECODABLE: &str = "is not valid UTF-8 or UTF-16; save the file as UTF-8";

/// [`decode_text`] as a stream. Damaged bytes stay invalid, so that they spoil only their own row.
pub(crate) struct Decoded<R> {
    source: R,
    /// `None` while all has been ASCII.
    decoder: Option<Decoder>,
    text: Vec<u8>,
    consumed: usize,
    is_at_start: bool,
    follows_return: bool,
    has_ended: bool,
    /// Whether stray bytes spoil only their own row, even where they would put the encoding in doubt.
    is_lenient: bool,
}

impl<R: Read> Decoded<R> {
    pub(crate) fn new(source: R) -> Self {
        let (decoder, text, consumed, follows_return, has_ended) = Default::default();
        Self { source, decoder, text, consumed, is_at_start: true, follows_return, has_ended, is_lenient: false }
    }

    pub(crate) fn lenient(self, is_lenient: bool) -> Self {
        Self { is_lenient, ..self }
    }

    pub(crate) fn is_lenient(&self) -> bool {
        self.is_lenient
    }

    fn decoder_for(&self, bytes: &[u8]) -> Result<Decoder, String> {
        let guess = guess_encoding(bytes).or_else(|problem| if self.is_lenient { Ok(UTF_8) } else { Err(problem) });
        guess.map(Encoding::new_decoder_without_bom_handling)
    }

    fn next_chunk(&mut self) -> io::Result<()> {
        let (mut chunk, refuse) = (Vec::new(), |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem));
        self.has_ended = (self.source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? as u64) < CHUNK_BYTES;
        let (mut body, is_at_start) = (&chunk[..], std::mem::take(&mut self.is_at_start));
        if is_at_start && let Some((encoding, mark)) = Encoding::for_bom(body).or_else(|| Some((bare_utf16(body)?, 0)))
        {
            (self.decoder, body) = (Some(encoding.new_decoder_without_bom_handling()), &body[mark..]);
        }
        let is_wide = self.decoder.as_ref().is_some_and(|decoder| !decoder.encoding().is_ascii_compatible());
        let has_nul = !is_wide && body.contains(&0);
        let is_binary = || body.split(|&byte| byte == b'\n').take(3).all(|line| line.contains(&0) || line.is_empty());
        if has_nul && (!self.is_lenient || (is_at_start && is_binary())) {
            return Err(refuse(BINARY.into()));
        }
        // A character that the chunk's end cuts is no fault.
        let whole = match self.has_ended {
            true => body,
            false => &body[..body.iter().rposition(u8::is_ascii).unwrap_or(0)],
        };
        match self.decoder.as_ref().map(Decoder::encoding) {
            None if !whole.is_ascii() || whole.is_empty() => {
                self.decoder = Some(self.decoder_for(whole).map_err(refuse)?);
            }
            // The few bytes beyond `whole` cannot decide alone.
            None if !body.is_ascii() => {
                self.has_ended = (self.source.by_ref().take(4096).read_to_end(&mut chunk)?) < 4096;
                body = &chunk;
                self.decoder = Some(self.decoder_for(body).map_err(refuse)?);
            }
            Some(known) if known == WINDOWS_1252 && !whole.is_ascii() && str::from_utf8(whole).is_ok() => {
                if !self.is_lenient {
                    return Err(refuse("it mixes Windows-1252 and UTF-8; save the file as UTF-8".into()));
                }
                self.decoder = Some(UTF_8.new_decoder_without_bom_handling());
            }
            _ => {}
        }
        self.decode(body);
        if is_wide && self.text.contains(&0) {
            return Err(refuse(BINARY.into()));
        }
        if has_nul {
            self.text.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = FAULT);
        }
        self.end_lines();
        Ok(())
    }

    fn decode(&mut self, mut body: &[u8]) {
        (self.text, self.consumed) = (Vec::new(), 0);
        let Some(decoder) = &mut self.decoder else { return self.text.extend(body) };
        let mut buffer = vec![0; 3 * body.len() + 16];
        loop {
            let (result, read, written) = decoder.decode_to_utf8_without_replacement(body, &mut buffer, self.has_ended);
            self.text.extend(&buffer[..written]);
            body = &body[read..];
            match result {
                DecoderResult::InputEmpty => return,
                DecoderResult::Malformed(..) => self.text.push(FAULT),
                DecoderResult::OutputFull => {}
            }
        }
    }

    fn end_lines(&mut self) {
        // DOS tools end a file with this mark.
        self.text.pop_if(|last| self.has_ended && *last == 0x1a);
        if self.follows_return || self.text.contains(&b'\r') {
            self.text.retain_mut(|byte| {
                let is_second_half = std::mem::replace(&mut self.follows_return, *byte == b'\r') && *byte == b'\n';
                *byte = if *byte == b'\r' { b'\n' } else { *byte };
                !is_second_half
            });
        }
    }
}

impl<R: Read> BufRead for Decoded<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.text.len() && !self.has_ended {
            self.next_chunk()?;
        }
        Ok(&self.text[self.consumed..])
    }

    fn consume(&mut self, amount: usize) {
        self.consumed += amount;
    }
}

impl<R: Read> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

const BINARY: &str = "it is not plain text, since it has NUL bytes; unpack or convert it first";

/// UTF-16 without a mark shows in the zero high bytes of spaces and Latin letters.
fn bare_utf16(bytes: &[u8]) -> Option<&'static Encoding> {
    let start = &bytes[..bytes.len().min(4096)];
    let zeros = |offset: usize| start.iter().skip(offset).step_by(2).filter(|&&byte| byte == 0).count();
    match (zeros(0), zeros(1)) {
        (even, odd) if odd > start.len() / 16 && odd > 8 * even => Some(UTF_16LE),
        (even, odd) if even > start.len() / 16 && even > 8 * odd => Some(UTF_16BE),
        _ => None,
    }
}

fn guess_encoding(bytes: &[u8]) -> Result<&'static Encoding, String> {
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

/// Pieces of about `bytes`, each but the first starting with the blank before a word, where there is one nearby.
pub fn cut_at_words(text: &str, bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let next = move |start: usize| {
        let end = text.ceil_char_boundary(start + bytes);
        let is_gap = |pair: &[u8]| !pair[0].is_ascii_whitespace() && pair[1] == b' ';
        let gap = text.as_bytes()[end.max(1) - 1..].windows(2).take(bytes / 4).position(is_gap);
        (start < text.len()).then(|| start..gap.map_or(end, |gap| end + gap))
    };
    std::iter::successors(next(0), move |last| next(last.end))
}
