//! Downloads from the Hugging Face hub, into the cache that its Python client uses.

mod cache;
mod http;

use std::path::PathBuf;

use hone_io::Progress;

use self::cache::RepoCache;
use self::http::{Client, Lookup};
use crate::Result;

/// The file that every model has, which tells whether the model exists and at which commit.
const FIRST_FILE: &str = "config.json";

#[derive(Clone, Debug, thiserror::Error)]
pub enum HubError {
    #[error(
        "{id} is not a local path, and the hub has no such model that you may read (HTTP {status}); \
         check the spelling, or set HF_TOKEN if it is private"
    )]
    NotFound { id: String, status: u16 },
    #[error("{id} is a gated model: accept its terms at {endpoint}/{id}, then set HF_TOKEN to your access token")]
    Gated { id: String, endpoint: String },
    #[error(
        "cannot reach {endpoint} to download {id} ({cause}); check the network, or give a local folder or GGUF file"
    )]
    Unreachable { id: String, endpoint: String, cause: String },
    #[error("the hub is refusing requests for now (HTTP {0}); try again later")]
    Busy(u16),
    #[error("{what} of {id} is not in the cache, and HF_HUB_OFFLINE forbids downloading it")]
    Offline { id: String, what: String },
    #[error("{id} has no {what} on the hub")]
    Lacks { id: String, what: String },
    #[error("the download of {file} failed: {problem}; run the command again")]
    Download { file: String, problem: String },
}

/// Where models come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
}

impl Hub {
    /// Follows `HF_ENDPOINT`, `HF_TOKEN` or the saved token, `HF_HUB_CACHE`, `HF_HOME` and `HF_HUB_OFFLINE`.
    pub fn from_env() -> Self {
        let path = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: text("HF_TOKEN").or_else(saved_token).map(|token| token.trim().into()),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
        }
    }

    /// Whether `text` has the form `owner/name`.
    pub(crate) fn is_id(text: &str) -> bool {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name) && !name.ends_with(".gguf"))
    }

    /// The model's main branch, or its cached copy when the hub is not to be had.
    pub(crate) fn snapshot<'a>(&'a self, id: &'a str, progress: &'a dyn Progress) -> Result<Snapshot<'a>> {
        let (cache, client) = (RepoCache::new(&self.cache, id), Client::new(self, id));
        let cached = cache.main_commit();
        let found = match self.offline {
            true => Err(HubError::Offline { id: id.into(), what: FIRST_FILE.into() }),
            false => client.look_up("main", FIRST_FILE, cached.is_some()),
        };
        let (commit, out_of_reach) = match (found, cached) {
            (Ok(Lookup::Found(file)), _) => (file.commit, None),
            (Ok(Lookup::Missing), _) => return Err(HubError::Lacks { id: id.into(), what: FIRST_FILE.into() }.into()),
            (Err(error), Some(commit)) => {
                if !self.offline {
                    tracing::warn!("using the cached copy of {id}, which may be out of date: {error}");
                }
                (commit, Some(error))
            }
            (Err(error), None) => return Err(error.into()),
        };
        Ok(Snapshot { id, commit, cache, client, out_of_reach, progress })
    }
}

/// One commit of a model, whose files are downloaded as they are asked for.
pub(crate) struct Snapshot<'a> {
    id: &'a str,
    pub commit: String,
    cache: RepoCache,
    client: Client<'a>,
    /// Why only the cache can be used, if that is so.
    out_of_reach: Option<HubError>,
    progress: &'a dyn Progress,
}

impl Snapshot<'_> {
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.file(&self.commit, name);
        if !path.exists() && self.out_of_reach.is_none() && !self.cache.is_known_missing(&self.commit, name) {
            match self.client.look_up(&self.commit, name, false)? {
                Lookup::Missing => self.cache.note_missing(&self.commit, name),
                Lookup::Found(remote) => self
                    .cache
                    .fill(name, &remote, |partial| self.client.download(name, &remote, partial, self.progress))?,
            }
        }
        Ok(path.exists().then_some(path))
    }

    pub(crate) fn is_unknown(&self, name: &str) -> bool {
        !self.cache.file(&self.commit, name).exists() && !self.cache.is_known_missing(&self.commit, name)
    }

    /// Called once the whole model has been read, so that a broken-off update leaves the old copy in use.
    pub(crate) fn make_current(&self) {
        self.cache.set_main_commit(&self.commit);
    }

    pub(crate) fn lacks(&self, what: &str) -> HubError {
        let (id, what) = (self.id.to_owned(), what.to_owned());
        match &self.out_of_reach {
            None => HubError::Lacks { id, what },
            Some(HubError::Offline { .. }) => HubError::Offline { id, what },
            Some(error) => error.clone(),
        }
    }
}
