//! A named tensor, held as KServe's protocol sends it.

use serde_json::Value;

use crate::{DataType, Error, Result, Scalar};

const MAX_RANK: usize = 16;

/// Its bytes always agree with its shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    datatype: DataType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

fn invalid(name: &str, problem: impl std::fmt::Display) -> Error {
    Error::Request(format!("the tensor {name:.64} {problem}"))
}

/// Takes one element of a BYTES tensor off the front.
fn next_string<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, after) = rest.split_first_chunk()?;
    let (string, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *rest = after;
    Some(string)
}

impl Tensor {
    pub fn new(name: &str, datatype: DataType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        // A zero must not hide dimensions that nothing could hold.
        let extent = shape.iter().try_fold(1u32, |extent, &dim| extent.checked_mul(dim.max(1).try_into().ok()?));
        if extent.is_none() || shape.len() > MAX_RANK {
            return Err(invalid(name, format_args!("has over {MAX_RANK} dimensions or over 2³² elements")));
        }
        let (wanted, mut rest) = (shape.iter().product::<usize>(), &bytes[..]);
        let (found, is_whole) = match datatype {
            DataType::Bytes => (std::iter::from_fn(|| next_string(&mut rest)).count(), rest.is_empty()),
            _ => (bytes.len() / datatype.size(), bytes.len().is_multiple_of(datatype.size())),
        };
        match is_whole {
            true if found == wanted => Ok(Self { name: name.to_owned(), datatype, shape, bytes }),
            true => Err(invalid(name, format_args!("has {found} elements, but its shape {shape:?} needs {wanted}"))),
            false => Err(invalid(name, format_args!("ends in the middle of a {} element", datatype.name()))),
        }
    }

    pub fn of_scalars(
        name: &str,
        datatype: DataType,
        shape: Vec<usize>,
        values: impl IntoIterator<Item = Scalar>,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        for value in values {
            let unfit =
                || invalid(name, format_args!("has the value {:?}, which is no {}", value.as_f64(), datatype.name()));
            datatype.write(value, &mut bytes).ok_or_else(unfit)?;
        }
        Self::new(name, datatype, shape, bytes)
    }

    pub fn of_floats(name: &str, shape: Vec<usize>, values: &[f32]) -> Result<Self> {
        Self::new(name, DataType::F32, shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn of_strings(name: &str, shape: Vec<usize>, strings: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        let mut bytes = Vec::new();
        for string in strings {
            bytes.extend((string.as_ref().len() as u32).to_le_bytes().iter().chain(string.as_ref()));
        }
        Self::new(name, DataType::Bytes, shape, bytes)
    }

    /// `data` may be flat or nested.
    pub fn of_json(name: &str, datatype: DataType, shape: Vec<usize>, data: &Value) -> Result<Self> {
        fn flatten<'a>(data: &'a Value, into: &mut Vec<&'a Value>) {
            match data {
                Value::Array(items) => items.iter().for_each(|item| flatten(item, into)),
                one => into.push(one),
            }
        }
        let mut elements = Vec::new();
        flatten(data, &mut elements);
        let unfit = || invalid(name, format_args!("has an element that is no {}", datatype.name()));
        if datatype == DataType::Bytes {
            let strings: Option<Vec<_>> = elements.into_iter().map(Value::as_str).collect();
            return Self::of_strings(name, shape, strings.ok_or_else(unfit)?);
        }
        let scalar = |element: &Value| match element {
            Value::Bool(flag) if datatype == DataType::Bool => Some(Scalar::Whole((*flag).into())),
            Value::Number(number) => number.as_i128().map(Scalar::Whole).or(number.as_f64().map(Scalar::Float)),
            _ => None,
        };
        Self::of_scalars(
            name,
            datatype,
            shape,
            elements.into_iter().map(scalar).collect::<Option<Vec<_>>>().ok_or_else(unfit)?,
        )
    }

    pub fn datatype(&self) -> DataType {
        self.datatype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// None, for a BYTES tensor.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> {
        let bytes = if self.datatype == DataType::Bytes { &[][..] } else { &self.bytes };
        bytes.chunks_exact(self.datatype.size()).map(|element| self.datatype.read(element))
    }

    /// The elements of a BYTES tensor.
    pub fn texts(&self) -> Result<Vec<&str>> {
        let mut rest = &self.bytes[..];
        let texts = std::iter::from_fn(|| next_string(&mut rest)).map(|text| std::str::from_utf8(text).ok());
        let texts = texts.collect::<Option<_>>().filter(|_| self.datatype == DataType::Bytes);
        texts.ok_or_else(|| invalid(&self.name, "is not UTF-8 text"))
    }

    /// Its elements, flat.
    pub fn to_json(&self) -> Result<Vec<Value>> {
        if self.datatype == DataType::Bytes {
            return Ok(self.texts()?.into_iter().map(Value::from).collect());
        }
        let value = |scalar| match scalar {
            Scalar::Whole(flag) if self.datatype == DataType::Bool => Some(Value::Bool(flag == 1)),
            Scalar::Whole(whole) => serde_json::Number::from_i128(whole).map(Value::Number),
            Scalar::Float(float) => serde_json::Number::from_f64(float).map(Value::Number),
        };
        let values: Option<_> = self.scalars().map(value).collect();
        values.ok_or_else(|| {
            invalid(&self.name, "has NaN or infinity, which JSON cannot hold; ask for it as binary data")
        })
    }

    pub fn renamed(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Result<Self> {
        Self::new(&self.name, self.datatype, shape, self.bytes)
    }

    /// Joins tensors of numbers that differ only in their first dimension.
    pub(crate) fn stack(parts: &[&Self]) -> Self {
        let mut whole = parts[0].clone();
        for part in &parts[1..] {
            whole.shape[0] += part.shape[0];
            whole.bytes.extend(&part.bytes);
        }
        whole
    }

    /// Of a tensor of numbers, along its first dimension.
    pub(crate) fn rows(&self, rows: std::ops::Range<usize>) -> Self {
        let row_bytes = self.bytes.len() / self.shape[0];
        let bytes = self.bytes[rows.start * row_bytes..rows.end * row_bytes].to_vec();
        Self {
            name: self.name.clone(),
            datatype: self.datatype,
            shape: [&[rows.len()], &self.shape[1..]].concat(),
            bytes,
        }
    }

    /// Triton's classification extension: the `count` highest of each row, as `value:index` or `value:index:label`.
    pub fn classes(&self, count: usize, has_batch: bool, labels: &[String]) -> Result<Self> {
        let values: Vec<f64> = self.scalars().map(Scalar::as_f64).collect();
        if values.is_empty() {
            return Err(invalid(&self.name, "has no numbers to classify by"));
        }
        let rows = self.shape.first().copied().filter(|_| has_batch);
        let width = values.len() / rows.unwrap_or(1);
        let best = values.chunks(width).flat_map(|row| {
            let mut order: Vec<_> = (0..width).collect();
            order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            order.into_iter().take(count).map(|index| {
                let value =
                    if self.datatype.is_float() { format!("{:.6}", row[index]) } else { row[index].to_string() };
                format!("{value}:{index}{}", labels.get(index).map_or(String::new(), |label| format!(":{label}")))
            })
        });
        Self::of_strings(&self.name, rows.into_iter().chain([count.min(width)]).collect(), best)
    }
}
