//! The hub's `resolve` route: a HEAD describes a file, and a GET gives it.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use hone_io::http::{backoff, is_passing};
use hone_io::{IoContext, Progress, bytes_text, sha256_file};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{Hub, HubError};
use crate::Result;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the hub may take to answer when a cached copy would do instead.
const OPTIONAL_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RENAMES: usize = 5;
/// Tries in a row that bring nothing before a request is given up.
const MAX_STALLS: u32 = 3;
/// Smaller files come too quickly to be worth a progress bar.
const PROGRESS_FROM_BYTES: u64 = 10_000_000;

pub(super) struct RemoteFile {
    pub commit: String,
    /// A git hash, or the SHA-256 of a large file.
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) enum Lookup {
    Found(RemoteFile),
    Missing,
}

/// Commits and etags become file names, so nothing else is accepted as one.
pub(super) fn is_hash(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

pub(super) struct Client<'a> {
    hub: &'a Hub,
    id: &'a str,
    agent: Agent,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, id: &'a str) -> Self {
        let config = hone_io::http::config()
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        Self { hub, id, agent: config.build().into() }
    }

    fn route(&self, revision: &str, name: &str) -> String {
        let escape = |byte: u8| match byte {
            b'/' | b'.' | b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        format!("{}/{}/resolve/{revision}/{}", self.hub.endpoint, self.id, name.bytes().map(escape).collect::<String>())
    }

    fn unreachable(&self, cause: impl ToString) -> HubError {
        HubError::Unreachable { id: self.id.into(), endpoint: self.hub.endpoint.clone(), cause: cause.to_string() }
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, HubError> {
        if let Some(token) = self.hub.token.as_ref().filter(|token| !token.is_empty()) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.header("accept-encoding", "identity").call().map_err(|error| self.unreachable(error))
    }

    fn refusal(&self, response: &Response<Body>) -> HubError {
        let id = self.id.to_owned();
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => HubError::Gated { id, endpoint: self.hub.endpoint.clone() },
            (status @ (401 | 403 | 404), _) => HubError::NotFound { id, status },
            (status, _) if is_passing(status) => HubError::Busy(status),
            (status, _) => self.unreachable(format!("HTTP {status}")),
        }
    }

    /// A large file redirects to a store that knows nothing of commits, so redirects are left to the caller.
    fn head(&self, url: &str, has_fallback: bool) -> Result<Response<Body>, HubError> {
        let timeout = has_fallback.then_some(OPTIONAL_ANSWER_TIMEOUT);
        let mut tries = 1;
        loop {
            let response = self.send(self.agent.head(url).config().max_redirects(0).timeout_global(timeout).build())?;
            if has_fallback || tries == MAX_STALLS || !is_passing(response.status().as_u16()) {
                return Ok(response);
            }
            std::thread::sleep(backoff(tries));
            tries += 1;
        }
    }

    pub(super) fn look_up(&self, revision: &str, name: &str, has_fallback: bool) -> Result<Lookup, HubError> {
        let mut url = self.route(revision, name);
        for _ in 0..MAX_RENAMES {
            let response = self.head(&url, has_fallback)?;
            let (status, location) = (response.status(), header(&response, "location").unwrap_or_default());
            if status.is_redirection() && location.starts_with('/') && !location.starts_with("//") {
                let origin: Vec<_> = self.hub.endpoint.splitn(4, '/').take(3).collect();
                url = format!("{}{location}", origin.join("/"));
                continue;
            }
            // Mirrors leave the error code out; once a commit is known, it can only be the file that is missing.
            if status == 404 && (revision != "main" || header(&response, "x-error-code") == Some("EntryNotFound")) {
                return Ok(Lookup::Missing);
            }
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(&response));
            }
            let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let commit = if revision == "main" { header(&response, "x-repo-commit") } else { Some(revision) };
            let own_length = header(&response, "content-length").filter(|_| status.is_success());
            let size = header(&response, "x-linked-size").or(own_length).and_then(|size| size.parse().ok());
            return match commit.zip(etag).filter(|(commit, etag)| is_hash(commit) && is_hash(etag)) {
                Some((commit, etag)) => {
                    Ok(Lookup::Found(RemoteFile { commit: commit.into(), etag: etag.into(), size }))
                }
                None => Err(self.unreachable("its answer has no commit or etag, so it is not a hub")),
            };
        }
        Err(self.unreachable("too many redirects"))
    }

    /// The main branch's commit, and the names of its files.
    pub(super) fn list(&self, has_fallback: bool) -> Result<(String, Vec<String>), HubError> {
        let request = self.agent.get(format!("{}/api/models/{}", self.hub.endpoint, self.id));
        let mut response =
            self.send(request.config().timeout_global(has_fallback.then_some(OPTIONAL_ANSWER_TIMEOUT)).build())?;
        if !response.status().is_success() {
            return Err(self.refusal(&response));
        }
        let body = response.body_mut().read_to_vec().map_err(|error| self.unreachable(error))?;
        let model: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let names = model["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        match model["sha"].as_str().filter(|commit| is_hash(commit)) {
            Some(commit) => Ok((commit.to_owned(), names.map(str::to_owned).collect())),
            None => Err(self.unreachable("its answer has no commit, so it is not a hub")),
        }
    }

    /// Some bytes of a file, or fewer.
    pub(super) fn read_range(&self, commit: &str, name: &str, start: u64, len: u64) -> std::io::Result<Vec<u8>> {
        let request =
            self.agent.get(self.route(commit, name)).header("range", format!("bytes={start}-{}", start + len - 1));
        let response = self.send(request).map_err(std::io::Error::other)?;
        let unwanted = match response.status().as_u16() {
            206 => 0,
            200 => start,
            _ => return Err(std::io::Error::other(self.refusal(&response))),
        };
        let (mut body, mut bytes) = (response.into_body().into_reader(), Vec::new());
        std::io::copy(&mut body.by_ref().take(unwanted), &mut std::io::sink())?;
        match body.take(len).read_to_end(&mut bytes) {
            Err(error) if bytes.is_empty() => Err(error),
            _ => Ok(bytes),
        }
    }

    /// Completes `partial`, resuming after broken connections, and checks its size and hash.
    pub(super) fn download(
        &self,
        name: &str,
        remote: &RemoteFile,
        partial: &Path,
        progress: &dyn Progress,
    ) -> Result<()> {
        let failed = |problem: String| HubError::Download { file: format!("{}/{name}", self.id), problem };
        let mut file = OpenOptions::new().create(true).append(true).open(partial).doing("write", partial)?;
        let length = |file: &File| file.metadata().map(|metadata| metadata.len()).doing("read", partial);
        let progress =
            if remote.size.is_some_and(|size| size > PROGRESS_FROM_BYTES) { progress } else { &hone_io::Quiet };
        let left = remote.size.unwrap_or(0).saturating_sub(length(&file)?);
        progress.begin(&format!("Downloading {name} ({})", bytes_text(left)), left);
        let (mut stalls, mut furthest) = (0, length(&file)?);
        while remote.size.is_none_or(|size| length(&file).is_ok_and(|length| length < size)) {
            let Some(problem) = self.append(name, remote, &mut file, partial, progress)? else { break };
            stalls = if length(&file)? > furthest { 0 } else { stalls + 1 };
            furthest = furthest.max(length(&file)?);
            if stalls == MAX_STALLS {
                return Err(failed(problem).into());
            }
            std::thread::sleep(backoff(stalls));
        }
        progress.end();
        file.sync_all().doing("write", partial)?;
        let whole = remote.size.is_none_or(|size| length(&file).is_ok_and(|length| length == size));
        drop(file);
        if !whole || (remote.etag.len() == 64 && sha256_file(partial)? != remote.etag) {
            std::fs::remove_file(partial).doing("remove", partial)?;
            return Err(failed("its size or checksum is not what the hub announced".into()).into());
        }
        Ok(())
    }

    /// One request for the rest of the file. A fault of the network, which is worth another try, is the `Some`.
    fn append(
        &self,
        name: &str,
        remote: &RemoteFile,
        file: &mut File,
        partial: &Path,
        progress: &dyn Progress,
    ) -> Result<Option<String>> {
        let present = file.metadata().doing("read", partial)?.len();
        let request = self.agent.get(self.route(&remote.commit, name));
        let request = if present > 0 { request.header("range", format!("bytes={present}-")) } else { request };
        let response = match self.send(request) {
            Ok(response) if response.status().is_success() => response,
            Ok(response) if [401, 403, 404].contains(&response.status().as_u16()) => {
                return Err(self.refusal(&response).into());
            }
            Ok(response) => return Ok(Some(format!("HTTP {}", response.status()))),
            Err(error) => return Ok(Some(error.to_string())),
        };
        if response.status() != 206 {
            // The server sent the whole file. Windows cannot shorten one through a handle that only appends.
            File::create(partial).doing("write", partial)?;
        }
        let mut body =
            response.into_body().into_reader().take(remote.size.map_or(u64::MAX, |size| size.saturating_add(1)));
        let mut buffer = vec![0; 1 << 18];
        loop {
            match body.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(len) => {
                    file.write_all(&buffer[..len]).doing("write", partial)?;
                    progress.advance(len as u64);
                }
                Err(error) => return Ok(Some(error.to_string())),
            }
        }
    }
}
