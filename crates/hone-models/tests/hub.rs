//! The hub client against a stand-in hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hone_io::{Quiet, Sha256};
use hone_models::{Checkpoint, Hub, gguf};
use hone_testkit::TinyModel;
use serde_json::json;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

const GGUF_FILES: [&str; 3] = ["F32/m-F32-00001-of-00002.gguf", "F32/m-F32-00002-of-00002.gguf", "m-TQ1_0.gguf"];

struct MockHub {
    hub: Hub,
    requests: Arc<Mutex<Vec<String>>>,
    _folder: tempfile::TempDir,
}

/// The repository's name chooses its behaviour.
fn respond(models: &Path, request: &str) -> Vec<u8> {
    let words: Vec<_> = request.split(' ').collect();
    let (is_get, parts) = (words[0] == "GET", words[1].split('/').collect::<Vec<_>>());
    let is_listing = parts[1] == "api";
    let (repo, name) = if is_listing { (parts[4], String::new()) } else { (parts[2], parts[5..].join("/")) };
    let head =
        |status: u16, headers: &str| format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n").into_bytes();
    let empty = |status, header: &str| head(status, &format!("content-length: 0\r\n{header}\r\n"));
    let is_updated = models.join("updated").exists();
    let commit = if is_updated { "fedcba" } else { COMMIT };
    let folder = Some(models.join(repo)).filter(|own| own.exists()).unwrap_or_else(|| models.join("llama"));
    if is_listing {
        let names = GGUF_FILES.iter().filter(|name| folder.join(name).exists()).map(|name| json!({"rfilename": name}));
        return [head(200, ""), json!({"sha": commit, "siblings": names.collect::<Vec<_>>()}).to_string().into()]
            .concat();
    }
    let mut body = match (repo, std::fs::read(folder.join(&name))) {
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
    let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let from = range.map(|(from, _)| from.parse().unwrap());
    body.truncate(range.and_then(|(_, to)| to.parse().ok()).map_or(usize::MAX, |last: usize| last + 1));
    body.drain(..from.unwrap_or(0));
    let headers = format!("x-repo-commit: {commit}\r\netag: \"{}\"\r\ncontent-length: {}\r\n", &etag[..40], body.len());
    match repo {
        _ if !is_get => body.clear(),
        "flaky" if is_weights => body.truncate(30_000),
        "corrupt" if is_weights && range.is_none() => body[20_000] ^= 1,
        _ => {}
    }
    [head(if from.is_some() { 206 } else { 200 }, &headers), body].concat()
}

/// A model in two parts, and one with a type that is not supported.
fn write_gguf_files(model: &Checkpoint, folder: &Path) {
    std::fs::create_dir_all(folder.join("F32")).unwrap();
    let tensors = model.tensor_list().unwrap();
    for (index, (name, part)) in GGUF_FILES.iter().zip([&tensors[..9], &tensors[9..], &tensors]).enumerate() {
        let mut metadata = if index == 1 { gguf::Metadata::default() } else { model.gguf_metadata().unwrap() };
        if index < 2 {
            metadata.set("split.no", index as u32);
            metadata.set("split.count", 2u32);
        }
        let mut writer = gguf::Writer::create(&folder.join(name), &metadata, part).unwrap();
        part.iter().for_each(|tensor| writer.write_tensor(&model.tensors.read(&tensor.name).unwrap()).unwrap());
        writer.finish().unwrap();
    }
    let (mut bytes, name) = (std::fs::read(folder.join(GGUF_FILES[2])).unwrap(), b"output_norm.weight");
    // Its rank and its one dimension come between its name and its type.
    let at = bytes.windows(name.len()).position(|run| run == name).unwrap() + name.len() + 12;
    bytes[at] = 34;
    std::fs::write(folder.join(GGUF_FILES[2]), bytes).unwrap();
}

impl MockHub {
    fn start() -> Self {
        let (folder, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut model = TinyModel::named("llama3");
        write_gguf_files(
            &Checkpoint::open_path(&model.write(folder.path(), "llama")).unwrap(),
            &folder.path().join("gguf"),
        );
        model.raw_tensors.push(("model.layers.0.mlp.scales".into(), safetensors::Dtype::U8, vec![1], vec![0]));
        model.write(folder.path(), "bytes");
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
    for (repo, cause) in [("bytes", "tensor type U8"), ("gguf:TQ1_0", "tensor type TQ1_0")] {
        mock.assert_refused(repo, cause);
        let is_weights = |request: &&String| {
            request.starts_with("GET") && [".gguf ", ".safetensors "].iter().any(|end| request.contains(end))
        };
        assert!(
            mock.take_requests().iter().filter(is_weights).all(|request| request.contains("range: bytes=0-16383")),
            "{repo}"
        );
    }
}

#[test]
fn a_tag_fetches_every_part_of_its_gguf_model_which_then_works_offline() {
    let mut mock = MockHub::start();
    mock.assert_refused("gguf", "choose one of these as owner/gguf:TAG");
    mock.assert_refused("gguf:Q9", "has no Q9 GGUF file");
    let model = mock.open("gguf:f32").unwrap();
    assert!(model.graph == mock.open("plain").unwrap().graph && model.files.len() == 2);
    assert_eq!(model.short_name(), "gguf-f32");
    mock.hub.offline = true;
    assert_eq!(mock.open("gguf:F32").unwrap().files, model.files);
    assert_eq!(Checkpoint::open_path(&model.files[1]).unwrap().name, "m-F32");
    std::fs::remove_file(&model.files[1]).unwrap();
    mock.assert_refused("gguf:F32", "00002-of-00002.gguf of owner/gguf is not in the cache");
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
