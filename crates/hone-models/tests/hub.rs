//! The hub client against a stand-in hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hone_io::{Quiet, Sha256};
use hone_models::{Checkpoint, Hub};
use hone_testkit::TinyModel;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct MockHub {
    hub: Hub,
    requests: Arc<Mutex<Vec<String>>>,
    _folder: tempfile::TempDir,
}

/// The repository's name chooses its behaviour.
fn respond(models: &Path, request: &str) -> Vec<u8> {
    let words: Vec<_> = request.split(' ').collect();
    let (is_get, parts) = (words[0] == "GET", words[1].split('/').collect::<Vec<_>>());
    let (repo, name) = (parts[2], parts[5]);
    let head =
        |status: u16, headers: &str| format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n").into_bytes();
    let empty = |status, header: &str| head(status, &format!("content-length: 0\r\n{header}\r\n"));
    let is_updated = models.join("updated").exists();
    let commit = if is_updated { "fedcba" } else { COMMIT };
    let folder = models.join(if repo == "mamba" { "mamba" } else { "llama" });
    let mut body = match (repo, std::fs::read(folder.join(name))) {
        ("misspelt", _) => return empty(401, "x-error-code: RepoNotFound"),
        ("gated", _) if !request.contains("authorization: Bearer secret") => {
            return empty(401, "x-error-code: GatedRepo");
        }
        ("busy", _) => return empty(429, "retry-after: 1"),
        (_, _) if is_updated && name.starts_with("model-00002") => return empty(503, "retry-after: 1"),
        ("renamed", _) => return empty(307, &format!("location: {}", words[1].replace("renamed", "plain"))),
        (_, Err(_)) => return empty(404, "x-error-code: EntryNotFound"),
        (_, Ok(body)) => body,
    };
    let (etag, is_weights) = (Sha256::of(&body), name.ends_with(".safetensors"));
    if is_weights && parts[1] != "store" {
        let described =
            format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {}", body.len());
        let host = request.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
        return empty(
            302,
            &format!("{described}\r\nlocation: http://{host}{}", words[1].replace("/owner/", "/store/")),
        );
    }
    let from = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    body.drain(..from.unwrap_or(0));
    let headers = format!("x-repo-commit: {commit}\r\netag: \"{}\"\r\ncontent-length: {}\r\n", &etag[..40], body.len());
    match repo {
        _ if !is_get => body.clear(),
        "flaky" if is_weights => body.truncate(30_000),
        "corrupt" if is_weights => body[20_000] ^= 1,
        _ => {}
    }
    [head(if from.is_some() { 206 } else { 200 }, &headers), body].concat()
}

impl MockHub {
    fn start() -> Self {
        let (folder, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut model = TinyModel::named("llama3");
        model.write(folder.path(), "llama");
        model.config["model_type"] = "mamba".into();
        model.write(folder.path(), "mamba");
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (models, requests): (PathBuf, Arc<Mutex<Vec<_>>>) = (folder.path().into(), Arc::default());
        let log = Arc::clone(&requests);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
                let request = lines.collect::<Vec<_>>().join("\n");
                log.lock().unwrap().push(request.clone());
                // `unplugged` stands for a network that has gone.
                if !models.join("unplugged").exists() {
                    stream.write_all(&respond(&models, &request)).ok();
                }
            }
        });
        Self {
            hub: Hub { endpoint, token: None, cache: folder.path().join("cache"), offline: false },
            requests,
            _folder: folder,
        }
    }

    fn open(&self, repo: &str) -> Result<Checkpoint, String> {
        Checkpoint::open(format!("owner/{repo}"), &self.hub, &Quiet).map_err(|error| error.to_string())
    }

    #[track_caller]
    fn assert_refused(&self, repo: &str, cause: &str) {
        let error = self.open(repo).err().expect(cause);
        assert!(error.contains(cause), "{error:?} does not name {cause:?}");
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_works_without_the_hub() {
    let mut mock = MockHub::start();
    assert_eq!(mock.open("plain").unwrap().revision.as_deref(), Some(COMMIT));
    let repo = mock.hub.cache.join("models--owner--plain");
    assert_eq!(std::fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
    assert!(repo.join("snapshots").join(COMMIT).join("model-00003-of-00003.safetensors").exists());

    mock.take_requests();
    mock.open("plain").unwrap();
    assert_eq!(mock.take_requests().len(), 1);

    std::fs::write(mock.hub.cache.with_file_name("unplugged"), "").unwrap();
    mock.open("plain").unwrap();
    mock.assert_refused("other", "cannot reach");
    mock.take_requests();
    mock.hub.offline = true;
    mock.open("plain").unwrap();
    mock.assert_refused("other", "HF_HUB_OFFLINE");
    assert!(mock.take_requests().is_empty());
}

#[test]
fn refusals_name_their_remedy_and_leave_no_files() {
    let mut mock = MockHub::start();
    mock.assert_refused("misspelt", "check the spelling");
    mock.assert_refused("gated", "accept its terms");
    mock.assert_refused("busy", "try again later");
    assert!(!mock.hub.cache.exists());
    mock.hub.token = Some("secret".into());
    mock.open("gated").unwrap();
    mock.open("renamed").unwrap();
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let mock = MockHub::start();
    mock.assert_refused("mamba", "architecture \"mamba\"");
    assert!(mock.take_requests().iter().all(|request| request.contains("/config.json")));
}

#[test]
fn a_broken_download_resumes_and_a_corrupt_one_is_thrown_away() {
    let mock = MockHub::start();
    mock.open("flaky").unwrap();
    assert!(mock.take_requests().iter().any(|request| request.contains("range: bytes=60000-")));
    mock.assert_refused("corrupt", "checksum");
    let blobs = std::fs::read_dir(mock.hub.cache.join("models--owner--corrupt/blobs")).unwrap();
    assert!(blobs.map(Result::unwrap).all(|blob| blob.metadata().unwrap().len() < 30_000));
}

#[test]
fn an_update_that_breaks_off_leaves_the_old_copy_in_use() {
    let mut mock = MockHub::start();
    mock.open("plain").unwrap();
    std::fs::write(mock.hub.cache.with_file_name("updated"), "").unwrap();
    mock.assert_refused("plain", "HTTP 503");
    mock.hub.offline = true;
    assert_eq!(mock.open("plain").unwrap().revision.as_deref(), Some(COMMIT));
}
