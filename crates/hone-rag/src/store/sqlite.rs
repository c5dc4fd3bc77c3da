//! An index in one file. It is opened for each search, so one that was replaced or deleted is noticed.

use std::path::Path;
use std::time::Duration;

use rusqlite::types::{Assign, Null, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, ToSql, params_from_iter};

use super::sql::{Cell, Connection};

const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
const NOT_AN_INDEX: &str = "this file is not one of hone's indexes, and is left as it is";

pub(super) struct Sqlite {
    connection: rusqlite::Connection,
    writes: bool,
}

fn problem(error: rusqlite::Error) -> String {
    match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => NOT_AN_INDEX.into(),
        Some(ErrorCode::DatabaseBusy) => "another process has been writing to it for a minute; try again".into(),
        Some(ErrorCode::DiskFull) => "the disk is full; free some space and run it again".into(),
        _ => error.to_string(),
    }
}

fn open(path: &Path, writes: bool, start: &str) -> Result<Sqlite, String> {
    match path.metadata() {
        Ok(found) if found.is_dir() => return Err("this is a folder, and an index is one file".into()),
        Err(error) if !writes => return Err(format!("it cannot be opened: {error}; `hone index` makes one")),
        _ => {}
    }
    // A reader may have to recover from a writer that was killed, so it asks to write too. Where it cannot, it reads.
    let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    flags.set(OpenFlags::SQLITE_OPEN_CREATE, writes);
    // Or a file named `:memory:` or `file:…` would mean something else.
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    let connection = rusqlite::Connection::open_with_flags(path, flags).map_err(problem)?;
    connection.busy_timeout(BUSY_TIMEOUT).and_then(|()| connection.execute_batch(start)).map_err(problem)?;
    Ok(Sqlite { connection, writes })
}

pub(super) fn for_reading(path: &Path) -> Result<Sqlite, String> {
    open(path, false, "BEGIN")
}

/// With a write-ahead log, searches go on meanwhile.
pub(super) fn for_writing(path: &Path) -> Result<Sqlite, String> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|error| format!("its folder cannot be made: {error}"))?;
    }
    let start = "PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA cache_size = -65536";
    open(path, true, start)
}

impl Drop for Sqlite {
    /// Without the log it is one file again, which also opens in a read-only folder. A busy reader prevents that.
    fn drop(&mut self) {
        if self.writes {
            self.connection.execute_batch("ROLLBACK").ok();
            self.connection.execute_batch("PRAGMA busy_timeout = 1000; PRAGMA journal_mode = DELETE").ok();
        }
    }
}

impl ToSql for Cell {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Number(number) => number.to_sql(to),
            Self::Real(real) => real.to_sql(to),
            Self::Text(text) => text.to_sql(to),
            Self::Bytes(bytes) => bytes.to_sql(to),
            Self::Vector(values) => Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())).to_sql(to),
            Self::Numbers(_) => Null.to_sql(to),
        }
    }
}

fn cell(value: ValueRef<'_>) -> Cell {
    match value {
        ValueRef::Integer(number) => Cell::Number(number),
        ValueRef::Real(real) => Cell::Real(real),
        ValueRef::Text(text) => Cell::Text(String::from_utf8_lossy(text).into_owned()),
        ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
        ValueRef::Null => Cell::Real(f64::NAN),
    }
}

impl Connection for Sqlite {
    fn query(&self, sql: &str, parameters: &[Cell], take: &mut dyn FnMut(Vec<Cell>) -> bool) -> Result<(), String> {
        let mut statement = self.connection.prepare_cached(&sql.replace('$', "?")).map_err(problem)?;
        let (width, mut rows) =
            (statement.column_count(), statement.query(params_from_iter(parameters)).map_err(problem)?);
        while let Some(row) = rows.next().map_err(problem)?
            && take((0..width).map(|at| cell(row.get_ref_unwrap(at))).collect())
        {}
        Ok(())
    }

    fn has_index(&self) -> Result<bool, String> {
        let sql = "SELECT count(*), count(*) FILTER (WHERE name = 'hone_about') FROM sqlite_master";
        match self.connection.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?))).map_err(problem)? {
            (1i64.., 0i64) => Err(NOT_AN_INDEX.into()),
            (_, own) => Ok(own > 0),
        }
    }

    fn begin_change(&self) -> Result<(), String> {
        self.connection.execute_batch("BEGIN IMMEDIATE").map_err(problem)
    }
}
