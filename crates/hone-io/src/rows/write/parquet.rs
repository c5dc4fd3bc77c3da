//! Parquet from JSON lines, with lists and objects as its own nested types.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::column::writer::{ColumnWriter, ColumnWriterImpl};
use parquet::data_type::DataType;
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use serde_json::Value;

use super::columns::Column;
use super::{MAX_COLUMNS, each_line, stored, too_wide};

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
        (Column::Kept(source, _), _) => {
            let Type::PrimitiveType { basic_info, physical_type, type_length, scale, precision } = &**source else {
                unreachable!("only single values are kept")
            };
            let own = leaf(*physical_type).with_length(*type_length).with_scale(*scale).with_precision(*precision);
            let logical = basic_info.logical_type_ref().cloned();
            own.with_converted_type(basic_info.converted_type()).with_logical_type(logical).build()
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

impl Leaf {
    fn write<T: DataType>(
        &self,
        writer: &mut ColumnWriterImpl<'_, T>,
        stored: impl Fn(&Type, &Value) -> Option<T::T>,
    ) -> Result<usize> {
        let column = writer.get_descriptor().self_type();
        let values = Vec::from_iter(self.values.iter().filter_map(|value| stored(column, value)));
        writer.write_batch(&values, Some(&self.definitions), Some(&self.repetitions))
    }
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
    for leaf in leaves.iter_mut().map(std::mem::take) {
        let mut column = group.next_column()?.expect("there is a column for each leaf");
        match column.untyped() {
            ColumnWriter::BoolColumnWriter(own) => leaf.write(own, |_, value| value.as_bool()),
            ColumnWriter::Int32ColumnWriter(own) => leaf.write(own, |of, value| Some(stored::whole(of, value)? as i32)),
            ColumnWriter::Int64ColumnWriter(own) => leaf.write(own, |of, value| Some(stored::whole(of, value)? as i64)),
            ColumnWriter::Int96ColumnWriter(own) => leaf.write(own, |_, value| stored::day_and_time(value)),
            ColumnWriter::FloatColumnWriter(own) => leaf.write(own, |_, value| stored::single(value)),
            ColumnWriter::DoubleColumnWriter(own) => leaf.write(own, |_, value| value.as_f64()),
            ColumnWriter::ByteArrayColumnWriter(own) => {
                leaf.write(own, |of, value| Some(stored::bytes(of, value)?.into()))
            }
            ColumnWriter::FixedLenByteArrayColumnWriter(own) => {
                leaf.write(own, |of, value| Some(stored::bytes(of, value)?.into()))
            }
        }?;
        column.close()?;
    }
    group.close().map(drop)
}

/// A column keeps the type that it has in the schema `source`, if all its values fit that.
pub(super) fn write(lines: &Path, source: Option<Arc<Type>>, out: impl Write + Send) -> io::Result<()> {
    let mut rows = Column::Null;
    let widen = |rows: &mut Column| {
        each_line(lines, |line| serde_json::from_str(line).map(|row| rows.widen(&row)).map_err(Into::into))
    };
    widen(&mut rows)?;
    if let Some(source) = source {
        rows.adopt(&source);
        widen(&mut rows)?;
    }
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
