//! Keys, origins and rate limits.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Instant;

use axum::http::{HeaderMap, StatusCode, header};
use sha2::{Digest, Sha256};

use crate::error::ApiError;
use crate::{Options, lock};

/// Beyond this many clients, those with a full allowance are forgotten.
const CLIENTS_REMEMBERED: usize = 4096;

#[derive(Clone, Debug, Default)]
pub(crate) struct Client {
    /// The start of its key's digest. It is empty without a key.
    pub key_id: String,
    pub may_change: bool,
}

pub(crate) struct Access {
    /// Digests, so that the time that a comparison takes says nothing about a key.
    keys: Vec<([u8; 32], Client)>,
    needs_key: bool,
    is_loopback: bool,
    origins: Vec<String>,
    per_minute: Option<f64>,
    /// Requests left, and as of when.
    allowances: Mutex<HashMap<String, (f64, Instant)>>,
}

pub(crate) fn header_text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub(crate) fn key_id(key: &str) -> String {
    Sha256::digest(key)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn without_port(authority: &str) -> &str {
    authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(authority, |(host, _)| host)
}

fn authority_of(origin: &str) -> &str {
    origin.split_once("://").map_or("", |(_, authority)| authority)
}

impl Access {
    pub(crate) fn new(options: &Options) -> Self {
        let entry = |key: &String| {
            (Sha256::digest(key).into(), Client { key_id: key_id(key), may_change: options.admin_keys.contains(key) })
        };
        Self {
            keys: options.admin_keys.iter().chain(&options.api_keys).map(entry).collect(),
            needs_key: !options.api_keys.is_empty(),
            is_loopback: options.host.is_loopback(),
            origins: options.allowed_origins.iter().map(|origin| origin.trim_end_matches('/').to_lowercase()).collect(),
            per_minute: options.requests_per_minute.map(f64::from),
            allowances: Mutex::default(),
        }
    }

    pub(crate) fn allows_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin))
    }

    /// Another site can point its own name at this machine, and then looks like the same origin. So without a key, a
    /// name is trusted only if it cannot be another site's.
    pub(crate) fn check_origin(&self, host: &str, origin: Option<&str>) -> Result<(), ApiError> {
        let name = without_port(host).to_lowercase();
        let is_own = name.is_empty()
            || name == "localhost"
            || name.ends_with(".localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || self.origins.iter().any(|allowed| allowed == "*" || without_port(authority_of(allowed)) == name);
        let refuse = |what: String| {
            let message = format!("{what} is not allowed; start the server with --allow-origin for it");
            Err(ApiError::new(StatusCode::FORBIDDEN, message))
        };
        match origin {
            Some(origin) if self.allows_origin(origin) => Ok(()),
            Some(origin) if !authority_of(origin).eq_ignore_ascii_case(host) => {
                refuse(format!("the origin {origin:.100}"))
            }
            _ if !is_own && !self.needs_key && (self.is_loopback || origin.is_some()) => {
                refuse(format!("the host {name:.100}"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn identify(&self, headers: &HeaderMap, peer: IpAddr) -> Result<Client, ApiError> {
        let bearer = header_text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let given = bearer.into_iter().chain(header_text(headers, "x-api-key"));
        let mut known =
            given.filter_map(|key| self.keys.iter().find(|(digest, _)| digest[..] == Sha256::digest(key)[..]));
        match known.next() {
            Some((_, client)) => Ok(client.clone()),
            None if self.needs_key => {
                let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
                Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
            }
            None => Ok(Client {
                key_id: String::new(),
                may_change: self.keys.is_empty() && peer.to_canonical().is_loopback(),
            }),
        }
    }

    /// A client may spend a minute's requests at once, and gets them back evenly.
    pub(crate) fn charge(&self, client: &Client, peer: IpAddr, now: Instant) -> Result<(), ApiError> {
        let Some(most) = self.per_minute else { return Ok(()) };
        let left = |(left, then): (f64, Instant)| most.min(left + (now - then).as_secs_f64() * most / 60.0);
        let mut allowances = lock(&self.allowances);
        if allowances.len() > CLIENTS_REMEMBERED {
            allowances.retain(|_, allowance| left(*allowance) < most);
        }
        let name = if client.key_id.is_empty() { peer.to_string() } else { client.key_id.clone() };
        let allowance = allowances.entry(name).or_insert((most, now));
        match left(*allowance) {
            left @ 1.0.. => *allowance = (left - 1.0, now),
            left => return Err(ApiError::rate_limited(most, ((1.0 - left) * 60.0 / most).ceil() as u64)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_allowance_comes_back_evenly_and_only_loopback_may_change_things_without_a_key() {
        let access = Access::new(&Options { requests_per_minute: Some(6), ..Options::default() });
        let (start, [near, far]) = (Instant::now(), ["::ffff:127.0.0.1", "192.0.2.1"].map(|ip| ip.parse().unwrap()));
        let passed = |peer, second| {
            let now = start + Duration::from_secs(second);
            (0..20).filter(|_| access.charge(&Client::default(), peer, now).is_ok()).count()
        };
        assert_eq!(
            [passed(near, 0), passed(near, 9), passed(far, 9), passed(near, 31), passed(near, 999)],
            [6, 0, 6, 3, 6]
        );
        assert_eq!([near, far].map(|peer| access.identify(&HeaderMap::new(), peer).unwrap().may_change), [true, false]);
    }
}
