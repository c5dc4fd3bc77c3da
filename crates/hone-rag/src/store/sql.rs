//! The SQL that both stores understand. Users' text travels only as parameters.

use serde::de::DeserializeOwned;

use super::Store;
use crate::{Error, Result};

/// In one statement, far below either store's limit on parameters.
const ROWS_AT_ONCE: usize = 250;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell {
    Number(i64),
    Real(f64),
    Text(String),
    Bytes(Vec<u8>),
    /// SQLite gives it back as little-endian bytes.
    Vector(Vec<f32>),
    /// For PostgreSQL alone.
    Numbers(Vec<i64>),
}

/// Statements name tables `hone_…` and parameters `$1`.
pub(super) trait Connection {
    /// `take` says whether to go on.
    fn query(&self, sql: &str, parameters: &[Cell], take: &mut dyn FnMut(Vec<Cell>) -> bool) -> Result<(), String>;
    fn has_index(&self) -> Result<bool, String>;
    /// Waits for other writers.
    fn begin_change(&self) -> Result<(), String>;
}

pub(crate) struct Database<'a> {
    pub store: &'a Store,
    pub(super) connection: &'a dyn Connection,
}

/// Such as `($3,$4)`.
fn placeholders(before: usize, count: usize) -> String {
    format!("({})", Vec::from_iter((1..=count).map(|at| format!("${}", before + at))).join(","))
}

impl Database<'_> {
    pub(crate) fn each(
        &self,
        sql: &str,
        parameters: &[Cell],
        mut take: impl FnMut(&[Cell]) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        let mut goes_on = |row: Vec<Cell>| {
            outcome = take(&row);
            outcome.is_ok()
        };
        self.connection.query(sql, parameters, &mut goes_on).map_err(|problem| self.store.failed(problem))?;
        outcome
    }

    pub(crate) fn run(&self, sql: &str, parameters: &[Cell]) -> Result<()> {
        self.each(sql, parameters, |_| Ok(()))
    }

    pub(crate) fn rows<T>(
        &self,
        sql: &str,
        parameters: &[Cell],
        read: impl Fn(&[Cell]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.each(sql, parameters, |row| read(row).map(|own| all.push(own)))?;
        Ok(all)
    }

    /// For a statement that ends in `IN`, with any number of values.
    pub(crate) fn among(
        &self,
        sql: &str,
        values: impl IntoIterator<Item = Cell>,
        mut take: impl FnMut(&[Cell]) -> Result<()>,
    ) -> Result<()> {
        let values = Vec::from_iter(values);
        let mut parts = values.chunks(ROWS_AT_ONCE);
        parts.try_for_each(|part| self.each(&format!("{sql} {}", placeholders(0, part.len())), part, &mut take))
    }

    pub(crate) fn insert<const N: usize>(&self, table: &str, on_conflict: &str, rows: &[[Cell; N]]) -> Result<()> {
        rows.chunks(ROWS_AT_ONCE).try_for_each(|part| {
            let values = Vec::from_iter((0..part.len()).map(|row| placeholders(row * N, N))).join(",");
            self.run(&format!("INSERT INTO {table} VALUES {values} {on_conflict}"), part.as_flattened())
        })
    }

    pub(crate) fn damaged(&self) -> Error {
        self.store.failed("it is damaged; make it anew")
    }

    pub(crate) fn number(&self, cell: &Cell) -> Result<i64> {
        if let Cell::Number(number @ 0..) = cell { Ok(*number) } else { Err(self.damaged()) }
    }

    pub(crate) fn text<'c>(&self, cell: &'c Cell) -> Result<&'c str> {
        if let Cell::Text(text) = cell { Ok(text) } else { Err(self.damaged()) }
    }

    pub(crate) fn bytes<'c>(&self, cell: &'c Cell) -> Result<&'c [u8]> {
        if let Cell::Bytes(bytes) = cell { Ok(bytes) } else { Err(self.damaged()) }
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, cell: &Cell) -> Result<T> {
        serde_json::from_str(self.text(cell)?).map_err(|_| self.damaged())
    }
}
