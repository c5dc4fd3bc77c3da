//! An index in PostgreSQL, whose vectors stay there.

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::runtime::Runtime;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::sql::{Cell, Connection};
use crate::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_NAME_BYTES: usize = 30;

type Failure = Box<dyn Error + Sync + Send>;

pub(super) struct Postgres {
    config: Config,
    /// Empty for a database's usual index.
    index: String,
    idle: Mutex<Option<Link>>,
}

pub(super) struct Link {
    client: Client,
    /// What its tables' names start with.
    prefix: String,
    timeout: Option<Duration>,
    runtime: Option<Runtime>,
}

/// With its causes, which hold what the server said.
fn problem(error: impl Error) -> String {
    let causes = std::iter::successors(error.source(), |&own| own.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}

fn within<T>(
    runtime: &Runtime,
    time: Option<Duration>,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    runtime.block_on(async {
        let Some(time) = time else { return work.await };
        let silent = |_| Err(format!("PostgreSQL gave no answer in {} s", time.as_secs()));
        tokio::time::timeout(time, work).await.unwrap_or_else(silent)
    })
}

impl Postgres {
    pub(super) fn at(url: &str) -> Result<Self, String> {
        let (url, index) = url.rsplit_once('#').filter(|(_, rest)| !rest.contains('@')).unwrap_or((url, ""));
        if index.len() > MAX_NAME_BYTES || !index.bytes().all(|own| matches!(own, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            return Err(format!("an index's #NAME has at most {MAX_NAME_BYTES} small letters, digits and underscores"));
        }
        // Its rest would be taken for the host, and shown.
        if url.split('?').next().is_some_and(|own| own.matches('@').count() > 1) {
            return Err("the PostgreSQL URL has two @; write one in a password as %40, or set PGPASSWORD".into());
        }
        // Certificates are always verified, so the stricter modes ask for nothing more.
        let url = url.replace("sslmode=verify-full", "sslmode=require").replace("sslmode=verify-ca", "sslmode=require");
        let mut config: Config =
            url.parse().map_err(|error| format!("the PostgreSQL URL is wrong: {}", problem(error)))?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_hosts().is_empty() {
            config.host("localhost");
        }
        Ok(Self { config, index: index.to_owned(), idle: Mutex::default() })
    }

    pub(super) fn name(&self) -> String {
        let host = if let Host::Tcp(name) = &self.config.get_hosts()[0] { name } else { "" };
        let port = self.config.get_ports().first().map_or(String::new(), |port| format!(":{port}"));
        let name = format!("postgresql://{host}{port}/{}#{}", self.config.get_dbname().unwrap_or_default(), self.index);
        name.trim_end_matches('#').to_owned()
    }

    async fn client(&self) -> Result<Client, String> {
        let tls = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let tls =
            tls.with_safe_default_protocol_versions().and_then(|own| own.with_platform_verifier()).map_err(problem);
        let secured = match tls {
            Ok(tls) => self.config.connect(MakeRustlsConnect::new(tls.with_no_client_auth())).await.map_err(problem),
            Err(problem) => Err(problem),
        };
        match secured {
            Ok((client, connection)) => Ok((client, tokio::spawn(connection))),
            // As with libpq, `prefer` goes on without TLS.
            Err(_) if self.config.get_ssl_mode() != SslMode::Require => {
                let plain = self.config.clone().ssl_mode(SslMode::Disable).connect(NoTls).await.map_err(problem);
                plain.map(|(client, connection)| (client, tokio::spawn(connection)))
            }
            Err(problem) => Err(problem),
        }
        .map(|(client, _)| client)
    }

    /// `timeout` is for each statement.
    pub(super) fn connect(&self, timeout: Option<Duration>) -> Result<Link, String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(problem)?;
        let client = within(&runtime, Some(CONNECT_TIMEOUT), self.client())?;
        // Two underscores, so that no name gives another index's table.
        let prefix = if self.index.is_empty() { "hone_".into() } else { format!("hone_{}__", self.index) };
        Ok(Link { client, prefix, timeout, runtime: Some(runtime) })
    }

    pub(super) fn reading<T, E>(&self, work: impl FnOnce(&Link) -> Result<T, E>) -> Result<Result<T, E>, String> {
        let begun = |link: Link| link.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").map(|()| link);
        // The server may have restarted since the last search.
        let kept = lock(&self.idle).take().and_then(|link| begun(link).ok());
        let link = kept.map_or_else(|| begun(self.connect(Some(READ_TIMEOUT))?), Ok)?;
        let outcome = work(&link);
        if outcome.is_ok() && link.run("COMMIT").is_ok() {
            *lock(&self.idle) = Some(link);
        }
        Ok(outcome)
    }
}

impl Link {
    fn run(&self, sql: &str) -> Result<(), String> {
        self.query(sql, &[], &mut |_| true)
    }
}

impl Drop for Link {
    /// A runtime may not be dropped plainly within another, such as a server's.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Connection for Link {
    fn query(&self, sql: &str, parameters: &[Cell], take: &mut dyn FnMut(Vec<Cell>) -> bool) -> Result<(), String> {
        let (sql, runtime) =
            (sql.replace("hone_", &self.prefix), self.runtime.as_ref().expect("it is there until dropped"));
        let parameters = Vec::from_iter(parameters.iter().map(|cell| cell as &(dyn ToSql + Sync)));
        for row in within(runtime, self.timeout, async { self.client.query(&sql, &parameters).await.map_err(problem) })?
        {
            if !take((0..row.len()).map(|at| row.try_get(at).map_err(problem)).collect::<Result<_, _>>()?) {
                break;
            }
        }
        Ok(())
    }

    fn has_index(&self) -> Result<bool, String> {
        let mut found = false;
        // Unlike a look-up by name, this cannot be answered from a stale cache.
        let sql = "SELECT 1::bigint FROM pg_class WHERE relname = 'hone_about' AND pg_table_is_visible(oid)";
        self.query(sql, &[], &mut |_| !std::mem::replace(&mut found, true))?;
        Ok(found)
    }

    fn begin_change(&self) -> Result<(), String> {
        self.run("BEGIN")?;
        self.run("SELECT 1::bigint FROM pg_advisory_xact_lock(hashtext('hone_about'))")
    }
}

impl ToSql for Cell {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        match self {
            Self::Number(number) => number.to_sql_checked(kind, out),
            Self::Real(real) => real.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Bytes(bytes) => bytes.to_sql_checked(kind, out),
            Self::Numbers(numbers) => numbers.to_sql_checked(kind, out),
            // pgvector's binary form: the width, two unused bytes and the values.
            Self::Vector(values) => {
                out.put_u16(values.len().try_into()?);
                out.put_u16(0);
                values.iter().for_each(|&value| out.put_f32(value));
                Ok(IsNull::No)
            }
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Cell {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Failure> {
        Ok(match *kind {
            Type::INT8 => Self::Number(i64::from_sql(kind, raw)?),
            Type::FLOAT8 => Self::Real(f64::from_sql(kind, raw)?),
            Type::TEXT => Self::Text(String::from_sql(kind, raw)?),
            _ => Self::Bytes(raw.to_vec()),
        })
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}
