//! CSV and TSV as spreadsheets save them.

use std::collections::{HashSet, VecDeque};
use std::io::{BufRead, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use csv::{ByteRecord, Position};

use super::files::{Text, passed_over};
use super::{Fault, Format, MAX_ROW_BYTES, Place, Row, same_name};
use crate::bytes_text;
use crate::text::UNDECODABLE;

/// How far down a header may be, under titles.
const MAX_HEADER_ROW: usize = 10;

fn reader<R: Read>(source: R, separator: u8, quotes: bool) -> csv::Reader<R> {
    csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).quoting(quotes).from_reader(source)
}

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

fn filled(record: &ByteRecord) -> usize {
    record.iter().filter(|cell| !is_blank(cell)).count()
}

/// One way to read a file's start.
struct Guess {
    separator: u8,
    quotes: bool,
    header_row: usize,
    /// How many wanted names its header has, and how many names in all.
    merit: (usize, usize),
    /// Whether a space follows each separator, as when people type a table.
    is_spaced: bool,
}

fn is_quoted_throughout(start: &[u8], separator: u8) -> bool {
    let records = reader(start, separator, true).into_byte_records().flatten();
    let mut rows: Vec<_> = records.filter_map(|record| Some(&start[record.position()?.byte() as usize..])).collect();
    // In a longer file, the last may be cut off.
    rows.pop_if(|_| start.len() > crate::text::CHUNK_BYTES as usize / 4);
    rows.iter().all(|row| closes_its_quotes(&row[row.iter().take_while(|&&byte| byte == b'\n').count()..], separator))
}

fn guess(start: &[u8], separator: u8, wanted: &[String]) -> Option<Guess> {
    // In a TSV file a quote is as likely to be text as not, unless a spreadsheet wrote it.
    let quotes = separator != b'\t' || is_quoted_throughout(start, separator);
    let records = reader(start, separator, quotes).into_byte_records().flatten();
    let records: Vec<_> = records.filter(|record| filled(record) > 0).take(MAX_HEADER_ROW).collect();
    let named = |record: &ByteRecord| {
        let is_wanted = |cell: &[u8]| {
            let cell = String::from_utf8_lossy(cell);
            wanted.iter().any(|name| same_name(name, &cell) || same_name(name.split('.').next().unwrap_or(name), &cell))
        };
        record.iter().filter(|cell| is_wanted(cell)).count()
    };
    let has_only_titles_above = |row: usize| {
        // Over a single column, only a blank line tells a title from the real header.
        let at = records[row].position().map_or(0, |at| at.byte() as usize);
        let name_at = start.len() - start[at..].trim_ascii_start().len();
        let gap = &start[start[..name_at].trim_ascii_end().len()..name_at];
        gap.iter().filter(|&&byte| byte == b'\n').count() > 1
            || records[..row].iter().all(|above| filled(above) < filled(&records[row]))
    };
    let by_name = (0..records.len()).filter(|&row| named(&records[row]) > 0 && has_only_titles_above(row));
    let by_width = || records.iter().position(|record| filled(record) > 1).filter(|&row| row + 1 < records.len());
    let header_row = by_name.rev().max_by_key(|&row| named(&records[row])).or_else(by_width).unwrap_or(0);
    records.get(header_row).map(|header| Guess {
        separator,
        quotes,
        header_row,
        merit: (named(header), filled(header)),
        is_spaced: header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(b" ")),
    })
}

pub(super) fn open(
    path: Arc<Path>,
    mut text: Text,
    separators: &[u8],
    wanted: &[String],
) -> Result<Box<dyn Format>, Fault> {
    // Excel's own way to name the separator.
    let stated =
        if let [b's', b'e', b'p', b'=', separator, b'\n', ..] = *text.fill_buf()? { Some(separator) } else { None };
    text.consume(stated.map_or(0, |_| "sep=;".len()));
    let (start, separators) = (text.fill_buf()?, if stated.is_some() { stated.as_slice() } else { separators });
    let best = separators
        .iter()
        .rev()
        .filter_map(|&separator| guess(start, separator, wanted))
        .max_by_key(|guess| guess.merit);
    let Guess { separator, quotes, header_row, is_spaced, .. } = best.unwrap_or(Guess {
        separator: separators[0],
        quotes: true,
        header_row: 0,
        merit: (0, 0),
        is_spaced: false,
    });
    let spacing = is_spaced.then_some(Spacing { separator, at: Spot::CellStart });
    let source = Remembering { text, spacing, kept: Vec::new(), kept_from: 0, row_start: 0, again: VecDeque::new() };
    let mut table = Table {
        path,
        reader: reader(source, separator, quotes),
        separator,
        quotes,
        header: Vec::new(),
        names: Vec::new(),
        has_warned: false,
        spoilt: None,
    };
    for _ in 0..header_row {
        if let Err(fault @ Fault::File(_)) = table.next_cells() {
            return Err(fault);
        }
    }
    let Some((place, names)) = table.next_cells()? else { return Ok(Box::new(table)) };
    table.header = names.iter().map(|name| name.trim().to_owned()).collect();
    let is_repeated = |name: &&String| table.header.iter().filter(|known| same_name(known, name)).count() > 1;
    if let Some(name) = wanted.iter().find(is_repeated) {
        return Err(Fault::Row(place, format!("has two columns named {name:?}; rename one")));
    }
    table.names = if table.is_lenient() { distinct_names(&table.header) } else { table.header.clone() };
    Ok(Box::new(table))
}

/// Rows that are written out again must lose no column, so one without a name of its own gets its number.
fn distinct_names(header: &[String]) -> Vec<String> {
    let (given, mut seen) = (HashSet::<&String>::from_iter(header), HashSet::new());
    let distinct = |(name, number)| {
        if !String::is_empty(name) && seen.insert(name) {
            return name.clone();
        }
        let mut other = format!("{}_{number}", if name.is_empty() { "column" } else { name });
        while given.contains(&other) {
            other.push('_');
        }
        other
    };
    header.iter().zip(1usize..).map(distinct).collect()
}

/// Takes out the spaces after separators, which would hide a quote from the parser.
struct Spacing {
    separator: u8,
    at: Spot,
}

#[derive(Clone, Copy, PartialEq)]
enum Spot {
    CellStart,
    Bare,
    Quoted,
    AfterQuote,
}

impl Spacing {
    /// Gives how many bytes are left at the start.
    fn remove(&mut self, bytes: &mut [u8]) -> usize {
        let mut len = 0;
        for index in 0..bytes.len() {
            self.at = match (self.at, bytes[index]) {
                (Spot::CellStart, b' ') => continue,
                (Spot::CellStart | Spot::AfterQuote, b'"') => Spot::Quoted,
                (Spot::Quoted, b'"') => Spot::AfterQuote,
                (Spot::Quoted, _) => Spot::Quoted,
                (_, byte) if byte == self.separator || byte == b'\n' => Spot::CellStart,
                _ => Spot::Bare,
            };
            (bytes[len], len) = (bytes[index], len + 1);
        }
        len
    }
}

/// Keeps the bytes of the row being read, since the parser forgives quotes that would lose rows.
struct Remembering {
    text: Text,
    spacing: Option<Spacing>,
    kept: Vec<u8>,
    kept_from: u64,
    row_start: u64,
    /// What is to be read once more.
    again: VecDeque<u8>,
}

impl Read for Remembering {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.kept.drain(..(self.row_start - self.kept_from) as usize);
        self.kept_from = self.row_start;
        if self.kept.len() > MAX_ROW_BYTES {
            let limit = bytes_text(MAX_ROW_BYTES as u64);
            return Err(std::io::Error::other(format!(
                "is over the limit of {limit}, or opens a quote that is never closed"
            )));
        }
        let len = loop {
            if !self.again.is_empty() {
                break self.again.read(buffer)?;
            }
            let read = self.text.read(buffer)?;
            let len = self.spacing.as_mut().map_or(read, |spacing| spacing.remove(&mut buffer[..read]));
            if len > 0 || read == 0 {
                break len;
            }
        };
        self.kept.extend(&buffer[..len]);
        Ok(len)
    }
}

/// Goes back only, and no further than the start of the row.
impl Seek for Remembering {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        let SeekFrom::Start(at) = to else { return Err(std::io::ErrorKind::Unsupported.into()) };
        self.kept.drain((at - self.kept_from) as usize..).rev().for_each(|byte| self.again.push_front(byte));
        Ok(at)
    }
}

struct Table {
    path: Arc<Path>,
    reader: csv::Reader<Remembering>,
    separator: u8,
    quotes: bool,
    header: Vec<String>,
    /// Of the fields. A column without one is left out.
    names: Vec<String>,
    has_warned: bool,
    spoilt: Option<String>,
}

impl Table {
    fn is_lenient(&self) -> bool {
        !self.header.is_empty() && self.reader.get_ref().text.is_lenient()
    }

    /// Gives up the first line of the row at `start`, and reads on from the next.
    fn give_up_line(&mut self, start: &Position) -> Result<Fault, Fault> {
        let Remembering { kept, kept_from, text, .. } = self.reader.get_mut();
        let rest = &kept[(start.byte() - *kept_from) as usize..];
        let blank_lines = rest.iter().take_while(|&&byte| byte == b'\n').count();
        let line = rest[blank_lines..].split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let place = Place::line(&self.path, start.line() + blank_lines as u64);
        let mut next = start.clone();
        next.set_byte(start.byte() + (blank_lines + line.len()) as u64).set_line(place.number + 1);
        if !line.ends_with(b"\n") {
            text.skip_until(b'\n')?;
        }
        let (fault, spoilt) = match line.len() > MAX_ROW_BYTES {
            true => passed_over(place, line),
            false => {
                let problem = "opens a quote that is never closed";
                (Fault::Row(place, problem.into()), String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
            }
        };
        self.spoilt = Some(spoilt);
        self.reader.seek_raw(SeekFrom::Start(next.byte()), next).map_err(|error| Fault::File(error.to_string()))?;
        Ok(fault)
    }

    /// Those of the next row that is not blank.
    fn next_cells(&mut self) -> Result<Option<(Place, Vec<String>)>, Fault> {
        let mut record = ByteRecord::new();
        loop {
            let start = self.reader.position().clone();
            self.reader.get_mut().row_start = start.byte();
            match self.reader.read_byte_record(&mut record) {
                Ok(false) => return Ok(None),
                Ok(true) if filled(&record) == 0 => continue,
                Ok(true) => {}
                Err(error) if self.reader.get_ref().kept.len() > MAX_ROW_BYTES => {
                    if self.is_lenient() {
                        return Err(self.give_up_line(&start)?);
                    }
                    return Err(Fault::File(format!("the row at line {} {error}", start.line())));
                }
                Err(error) => return Err(Fault::File(error.to_string())),
            }
            let Remembering { kept, kept_from, .. } = self.reader.get_ref();
            let raw = &kept[(start.byte() - kept_from) as usize..(self.reader.position().byte() - kept_from) as usize];
            let blank_lines = raw.iter().take_while(|&&byte| byte == b'\n').count();
            let (raw, place) = (&raw[blank_lines..], Place::line(&self.path, start.line() + blank_lines as u64));
            if self.quotes && !closes_its_quotes(raw, self.separator) {
                let line = raw.strip_suffix(b"\n").unwrap_or(raw);
                // An open quote takes the rows up to the next quote as one cell.
                if line.contains(&b'\n') || line.iter().filter(|&&byte| byte == b'"').count() % 2 == 1 {
                    if self.is_lenient() {
                        return Err(self.give_up_line(&start)?);
                    }
                    return Err(Fault::File(format!("line {} opens a quote that is never closed", place.number)));
                }
                // Whoever wrote `"Hello," she said` did not quote cells.
                record = line.split(|&byte| byte == self.separator).collect();
            }
            if self.separator == b'\t'
                && !self.has_warned
                && record.iter().any(|cell| cell.contains(&b'\t') && cell.contains(&b'\n'))
            {
                self.has_warned = true;
                tracing::warn!(
                    "{}",
                    place.error("has quotes around several lines with tabs, which are read as one cell")
                );
            }
            return match record.iter().map(|cell| str::from_utf8(cell).map(str::to_owned)).collect() {
                Ok(cells) => Ok(Some((place, cells))),
                Err(_) => {
                    self.spoilt = Some(String::from_utf8_lossy(raw.trim_ascii_end()).into_owned());
                    Err(Fault::Row(place, UNDECODABLE.into()))
                }
            };
        }
    }
}

impl Format for Table {
    fn take_spoilt(&mut self) -> Option<String> {
        self.spoilt.take()
    }

    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        loop {
            let Some((place, cells)) = self.next_cells()? else { return Ok(None) };
            if cells.iter().skip(self.header.len()).any(|cell| !cell.trim().is_empty()) {
                let problem = "has more cells than the header; put quotes around a text with a separator in it";
                self.spoilt = Some(cells.join(&char::from(self.separator).to_string()));
                return Err(Fault::Row(place, problem.into()));
            }
            // Files that were joined repeat their header. In a single column, that may as well be a text.
            let names = cells.iter().map(|cell| cell.trim_start_matches('\u{feff}').trim());
            if self.header.len() > 1 && names.eq(&self.header) {
                continue;
            }
            let fields = self.names.iter().zip(cells).zip(&self.header);
            let fields =
                fields.filter(|((name, cell), given)| !(name.is_empty() || given.is_empty() && cell.trim().is_empty()));
            let fields = fields.map(|((name, cell), _)| (name.clone(), cell.into())).collect();
            return Ok(Some(Row { place, fields, separator: Some(self.separator) }));
        }
    }
}

/// Whether each quoted cell of a row ends in a quote.
fn closes_its_quotes(row: &[u8], separator: u8) -> bool {
    let (mut bytes, mut starts_cell) = (row.iter().copied().peekable(), true);
    while let Some(byte) = bytes.next().filter(|&byte| byte != b'\n') {
        if byte == b'"' && starts_cell {
            loop {
                if !bytes.any(|byte| byte == b'"') {
                    return false;
                }
                if bytes.next_if_eq(&b'"').is_none() {
                    break;
                }
            }
            while bytes.next_if_eq(&b' ').is_some() {}
            if bytes.peek().is_some_and(|next| ![separator, b'\n'].contains(next)) {
                return false;
            }
        }
        starts_cell = byte == separator;
    }
    true
}
