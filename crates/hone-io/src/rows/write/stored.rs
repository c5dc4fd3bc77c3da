//! Turns what was read from a Parquet column back into that column's own type.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::civil::{DateTime, Time};
use parquet::basic::{ConvertedType as Meaning, LogicalType, Type as Physical};
use parquet::data_type::Int96;
use parquet::schema::types::Type;
use serde_json::Value;

const DAY_NANOS: i128 = 86_400_000_000_000;
const JULIAN_DAY_OF_1970: i128 = 2_440_588;

fn nanos_since_1970(value: &Value) -> Option<i128> {
    let moment: DateTime = value.as_str()?.trim_end_matches(" +00:00").parse().ok()?;
    Some(moment.duration_since(DateTime::constant(1970, 1, 1, 0, 0, 0, 0)).as_nanos())
}

/// The number that an integer column holds for `value`. An unsigned one is cut to its bits by the caller.
pub(super) fn whole(column: &Type, value: &Value) -> Option<i128> {
    let since_midnight = || Some(value.as_str()?.parse::<Time>().ok()?.duration_since(Time::midnight()).as_nanos());
    let counted = |nanos: i128, unit: i128| (nanos % unit == 0).then_some(nanos / unit);
    let within = |least: i128, most: i128| value.as_number()?.as_i128().filter(|own| (least..=most).contains(own));
    let signed = |bits: u32| within(-1 << (bits - 1), (1 << (bits - 1)) - 1);
    let unsigned = |bits: u32| within(0, (1 << bits) - 1);
    match column.get_basic_info().converted_type() {
        Meaning::DATE => counted(nanos_since_1970(value)?, DAY_NANOS),
        Meaning::TIMESTAMP_MILLIS => counted(nanos_since_1970(value)?, 1_000_000),
        Meaning::TIMESTAMP_MICROS => counted(nanos_since_1970(value)?, 1000),
        Meaning::TIME_MILLIS => counted(since_midnight()?, 1_000_000),
        Meaning::TIME_MICROS => counted(since_midnight()?, 1000),
        Meaning::DECIMAL => {
            let (before, after) = value.as_str()?.split_once('.')?;
            let number: i128 = [before, after].concat().parse().ok()?;
            let digits = number.unsigned_abs().checked_ilog10().map_or(0, |log| log as i32 + 1);
            (after.len() as i32 == column.get_scale() && digits <= column.get_precision()).then_some(number)
        }
        Meaning::INT_8 => signed(8),
        Meaning::INT_16 => signed(16),
        Meaning::UINT_8 => unsigned(8),
        Meaning::UINT_16 => unsigned(16),
        Meaning::UINT_32 => unsigned(32),
        Meaning::UINT_64 => unsigned(64),
        _ => signed(if column.get_physical_type() == Physical::INT32 { 32 } else { 64 }),
    }
}

/// Spark's and Impala's timestamp.
pub(super) fn day_and_time(value: &Value) -> Option<Int96> {
    let nanos = nanos_since_1970(value)?;
    let (day, time) = (nanos.div_euclid(DAY_NANOS) + JULIAN_DAY_OF_1970, nanos.rem_euclid(DAY_NANOS));
    Some(vec![time as u32, (time >> 32) as u32, u32::try_from(day).ok()?].into())
}

pub(super) fn single(value: &Value) -> Option<f32> {
    value.as_f64().filter(|&own| f64::from(own as f32) == own).map(|own| own as f32)
}

/// In a column of texts, any other value is its JSON.
pub(super) fn bytes(column: &Type, value: &Value) -> Option<Vec<u8>> {
    let (facts, len) = match column {
        Type::PrimitiveType { basic_info, physical_type: Physical::FIXED_LEN_BYTE_ARRAY, type_length, .. } => {
            (basic_info, Some(*type_length as usize))
        }
        _ => (column.get_basic_info(), None),
    };
    let bytes = match facts.converted_type() {
        Meaning::DECIMAL => {
            let (number, len) = (whole(column, value)?, len.unwrap_or(16));
            (0..len).rev().map(|place| (number >> (8 * place).min(127)) as u8).collect()
        }
        _ if facts.logical_type_ref() == Some(&LogicalType::Float16) => {
            let own = single(value).filter(|&own| half::f16::from_f32(own).to_f32() == own)?;
            half::f16::from_f32(own).to_le_bytes().into()
        }
        Meaning::NONE | Meaning::BSON => BASE64_STANDARD.decode(value.as_str()?).ok()?,
        _ => value.as_str().map_or_else(|| value.to_string(), Into::into).into_bytes(),
    };
    len.is_none_or(|len| len == bytes.len()).then_some(bytes)
}

pub(super) fn fits(column: &Type, value: &Value) -> bool {
    match column.get_physical_type() {
        Physical::BOOLEAN => value.is_boolean(),
        Physical::INT32 | Physical::INT64 => whole(column, value).is_some(),
        Physical::INT96 => day_and_time(value).is_some(),
        Physical::FLOAT => single(value).is_some(),
        Physical::DOUBLE => value.is_f64(),
        _ => (value.is_string() || value.is_f64()) && bytes(column, value).is_some(),
    }
}
