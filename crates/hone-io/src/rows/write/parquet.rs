//! Parquet from JSON lines, with lists and objects as its own nested types.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use serde_json::Value;

use super::columns::Column;
use super::{MAX_COLUMNS, each_line, too_wide};

const GROUP_BYTES: usize = 16 << 20;

fn type_of(name: &str, column: &Column) -> Result<Arc<Type>> {
    let group =
        |name, repetition, fields| Type::group_type_builder(name).with_repetition(repetition).with_fields(fields);
    let leaf = |physical| Type::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL);
    let built = match (column, column.fields()) {
        (_, Some(fields)) => {
            let fields = fields.iter().map(|(name, field)| type_of(name, field)).collect::<Result<_>>()?;
            group(name, Repetition::OPTIONAL, fields).build()
        }
        (Column::List(item), _) => {
            let items = group("list", Repetition::REPEATED, vec![type_of("element", item)?]).build()?;
            group(name, Repetition::OPTIONAL, vec![items.into()]).with_logical_type(Some(LogicalType::List)).build()
        }
        (Column::Truth, _) => leaf(Physical::BOOLEAN).build(),
        (Column::Whole { .. }, _) => leaf(Physical::INT64).build(),
        (Column::Float, _) => leaf(Physical::DOUBLE).build(),
        _ => leaf(Physical::BYTE_ARRAY).with_logical_type(Some(LogicalType::String)).build(),
    };
    built.map(Arc::new)
}

#[derive(Clone, Default)]
struct Leaf {
    values: Vec<Value>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

/// Parquet's two levels at some place in a row, and how many lists are around it.
#[derive(Clone, Copy, Default)]
struct Levels {
    defined: i16,
    repeated: i16,
    lists: i16,
}

fn mark(leaves: &mut [Leaf], at: Levels) {
    for leaf in leaves {
        leaf.definitions.push(at.defined);
        leaf.repetitions.push(at.repeated);
    }
}

fn shred(column: &Column, value: Value, at: Levels, leaves: &mut [Leaf]) {
    let inside = Levels { defined: at.defined + 1, ..at };
    match (column, value) {
        (_, Value::Null) => mark(leaves, at),
        (Column::List(_), Value::Array(items)) if items.is_empty() => mark(leaves, inside),
        (Column::List(column), Value::Array(items)) => {
            for (index, item) in items.into_iter().enumerate() {
                let repeated = if index == 0 { at.repeated } else { at.lists + 1 };
                shred(column, item, Levels { defined: at.defined + 2, repeated, lists: at.lists + 1 }, leaves);
            }
        }
        (_, value) if column.fields().is_some() => shred_fields(column, value, inside, leaves),
        (_, value) => {
            mark(leaves, inside);
            leaves[0].values.push(value);
        }
    }
}

fn shred_fields(object: &Column, mut value: Value, at: Levels, mut leaves: &mut [Leaf]) {
    for (name, column) in object.fields().into_iter().flatten() {
        let own = leaves.split_off_mut(..column.leaves()).expect("there is a leaf for each");
        shred(column, value.get_mut(name).map(Value::take).unwrap_or_default(), at, own);
    }
}

fn write_group<W: Write + Send>(writer: &mut SerializedFileWriter<W>, leaves: &mut [Leaf]) -> Result<()> {
    if leaves[0].definitions.is_empty() {
        return Ok(());
    }
    let mut group = writer.next_row_group()?;
    for Leaf { values, definitions, repetitions } in leaves.iter_mut().map(std::mem::take) {
        let mut column = group.next_column()?.expect("there is a column for each leaf");
        let (values, defined, repeated) = (values.iter(), Some(&definitions[..]), Some(&repetitions[..]));
        let bytes =
            |value: &Value| ByteArray::from(value.as_str().map_or_else(|| value.to_string(), Into::into).into_bytes());
        match column.untyped() {
            ColumnWriter::BoolColumnWriter(own) => {
                own.write_batch(&Vec::from_iter(values.filter_map(Value::as_bool)), defined, repeated)
            }
            ColumnWriter::Int64ColumnWriter(own) => {
                own.write_batch(&Vec::from_iter(values.filter_map(Value::as_i64)), defined, repeated)
            }
            ColumnWriter::DoubleColumnWriter(own) => {
                own.write_batch(&Vec::from_iter(values.filter_map(Value::as_f64)), defined, repeated)
            }
            ColumnWriter::ByteArrayColumnWriter(own) => {
                own.write_batch(&Vec::from_iter(values.map(bytes)), defined, repeated)
            }
            _ => unreachable!("the schema has no other types"),
        }?;
        column.close()?;
    }
    group.close().map(drop)
}

pub(super) fn write(lines: &Path, out: impl Write + Send) -> io::Result<()> {
    let mut rows = Column::Null;
    each_line(lines, |line| serde_json::from_str(line).map(|row| rows.widen(&row)).map_err(Into::into))?;
    if rows == Column::Mixed || rows.leaves() > MAX_COLUMNS {
        return Err(too_wide());
    }
    // A file must have a column, even if it has no rows.
    if rows.fields().is_none() {
        rows.widen(&serde_json::json!({"text": null}));
    }
    let fields = type_of("schema", &rows)?.get_fields().to_vec();
    let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
    let settings = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = SerializedFileWriter::new(out, schema.into(), settings.into())?;
    let (mut leaves, mut held) = (vec![Leaf::default(); rows.leaves()], 0);
    each_line(lines, |line| {
        shred_fields(&rows, serde_json::from_str(line)?, Levels::default(), &mut leaves);
        held += line.len() + 4 * leaves.len();
        if held > GROUP_BYTES {
            held = 0;
            write_group(&mut writer, &mut leaves)?;
        }
        Ok(())
    })?;
    write_group(&mut writer, &mut leaves)?;
    Ok(writer.close().map(drop)?)
}
