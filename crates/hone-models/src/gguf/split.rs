//! A model in one file or in several, which are named `STEM-00001-of-00003.gguf` and so on.

use std::ffi::OsStr;

use super::Metadata;
use super::read::read_file;
use crate::tensors::Opened;
use crate::{Error, Result, Tensors};

/// A file's name without its ending, then its number and the count if it is one part of several.
pub(crate) fn parse_name(name: &str) -> (&str, Option<(u32, u32)>) {
    let name = name.strip_suffix(".gguf").unwrap_or(name);
    let number = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    let part = name.rsplit_once("-of-").and_then(|(before, count)| {
        let (stem, index) = before.rsplit_once('-')?;
        Some((stem, Some((number(index)?, number(count)?))))
    });
    part.unwrap_or((name, None))
}

/// Reads the model that the file `name` is, or is any part of.
pub(crate) fn read<'a>(
    name: &OsStr,
    mut open: impl FnMut(&OsStr) -> Result<Opened<'a>>,
    check: impl Fn(&Metadata) -> Result<()>,
) -> Result<(Metadata, Tensors)> {
    let (mut tensors, text) = (Tensors::default(), name.to_string_lossy());
    let count_in = |metadata: &Metadata| Ok::<_, Error>(metadata.whole("split.count")?.unwrap_or(1).max(1));
    let is_later = |metadata: &Metadata| Ok::<_, Error>(metadata.whole("split.no")?.is_some_and(|index| index > 0));
    let given =
        read_file(open(name)?, &mut tensors, |metadata| if is_later(metadata)? { Ok(()) } else { check(metadata) })?;
    let count = count_in(&given)?;
    if count == 1 {
        return Ok((given, tensors));
    }
    let (stem, Some((own, _))) = parse_name(&text) else {
        let problem =
            format!("it is one of {count} split files, which must be named like NAME-00001-of-{count:05}.gguf");
        return Err(Error::Invalid(problem));
    };
    let mut first = given.clone();
    for index in 1..=count {
        let part = format!("{stem}-{index:05}-of-{count:05}.gguf");
        let check = |metadata: &Metadata| {
            if (count_in(metadata)?, metadata.whole("split.no")?) != (count, Some(index - 1)) {
                return Err(Error::Invalid(format!("{part} is not part {index} of {count}, as its name says")));
            }
            if index == 1 { check(metadata) } else { Ok(()) }
        };
        match index {
            _ if index == own => check(&given)?,
            1 => first = read_file(open(part.as_ref())?, &mut tensors, check)?,
            _ => drop(read_file(open(part.as_ref())?, &mut tensors, check)?),
        }
    }
    tensors.files.sort();
    match first.whole("split.tensors.count")? {
        Some(expected) if expected as usize != tensors.by_name.len() => {
            Err(Error::Invalid(format!("its split files have {} tensors, not {expected}", tensors.by_name.len())))
        }
        _ => Ok((first, tensors)),
    }
}
