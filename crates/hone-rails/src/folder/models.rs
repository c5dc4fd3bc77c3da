//! The `models` of a configuration.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hone_engine::remote::{ClientSettings, Remote};
use serde_json::{Map, Value};

use super::Keys;
use crate::Result;

const TYPES: [&str; 5] = ["main", "embeddings", "self_check_input", "self_check_output", "self_check_facts"];
const LOCAL_ENGINES: [&str; 5] = ["hone", "huggingface_pipeline", "sentencetransformers", "fastembed", "huggingface"];
/// With the URL that each has when none is given, and the variable that its key is in.
const REMOTE_ENGINES: [(&str, &str, &str); 5] = [
    ("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    ("nim", "https://integrate.api.nvidia.com/v1", "NVIDIA_API_KEY"),
    ("nvidia_ai_endpoints", "https://integrate.api.nvidia.com/v1", "NVIDIA_API_KEY"),
    ("vllm_openai", "", "OPENAI_API_KEY"),
    ("ollama", "http://localhost:11434/v1", "OLLAMA_API_KEY"),
];
const SAMPLING: [&str; 4] = ["temperature", "top_p", "max_tokens", "seed"];
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub enum Address {
    /// A hub id, a folder or a GGUF file.
    Local(PathBuf),
    /// `URL` or `URL#NAME`.
    Remote { url: String, key: Option<String>, timeout: Duration },
}

impl Address {
    /// As a command line gives it.
    pub fn of(model: &Path, key: Option<String>) -> Self {
        match model.to_str().filter(|own| Remote::is_url(own)) {
            Some(url) => Self::Remote { url: url.into(), key, timeout: TIMEOUT },
            None => Self::Local(model.into()),
        }
    }

    /// `None` for a local one. A request is tried once, since a client is waiting.
    pub fn connect(&self) -> Result<Option<Remote>> {
        let Self::Remote { url, key, timeout } = self else { return Ok(None) };
        Ok(Some(Remote::connect(url, ClientSettings { key: key.clone(), timeout: *timeout, retries: 0 })?))
    }
}

/// A path within the folder, or else a hub id.
pub(crate) fn near(folder: &Path, model: &str) -> PathBuf {
    Some(folder.join(model)).filter(|path| path.exists()).unwrap_or(model.into())
}

/// By their types, with the main one's sampling settings.
pub(super) fn read(entries: Vec<Keys>, folder: &Path) -> Result<(BTreeMap<String, Address>, Map<String, Value>)> {
    let (mut models, mut sampling) = (BTreeMap::new(), Map::new());
    for mut keys in entries {
        let (kind, engine, mut parameters) =
            (keys.required_text("type")?, keys.required_text("engine")?, keys.part("parameters")?);
        if !TYPES.contains(&&kind[..]) {
            return Err(keys.wrong("type", format!("{kind:.60} is not supported; use {}", TYPES.join(", "))));
        }
        let name = keys.text("model")?.or(parameters.text("model_name")?).or(parameters.text("model")?);
        let remote = REMOTE_ENGINES.iter().find(|own| own.0 == engine).filter(|_| kind != "embeddings");
        let address = match remote {
            Some(&(_, url, variable)) => remote_address(&mut keys, &mut parameters, name, [url, variable])?,
            None if LOCAL_ENGINES.contains(&&engine.to_lowercase()[..]) => {
                let name = name.ok_or_else(|| keys.wrong("model", "is missing"))?;
                let is_short = kind == "embeddings" && !name.contains('/') && !near(folder, &name).exists();
                Address::Local(if is_short {
                    format!("sentence-transformers/{name}").into()
                } else {
                    near(folder, &name)
                })
            }
            None => {
                let others =
                    if kind == "embeddings" { "SentenceTransformers" } else { "openai for any server with its API" };
                return Err(keys.wrong("engine", format!("{engine:.60} is not supported; use hone, or {others}")));
            }
        };
        for name in SAMPLING.into_iter().filter(|_| kind == "main") {
            sampling.extend(
                parameters.take::<serde_json::Number>(name, "a number")?.map(|own| (name.to_owned(), own.into())),
            );
        }
        keys.only("mode", "chat")?;
        if models.insert(kind.clone(), address).is_some() {
            return Err(keys.wrong("type", format!("{kind} is given twice")));
        }
        parameters.finish().and_then(|()| keys.finish())?;
    }
    Ok((models, sampling))
}

fn remote_address(
    keys: &mut Keys,
    parameters: &mut Keys,
    name: Option<String>,
    [url, variable]: [&str; 2],
) -> Result<Address> {
    let given = parameters.text("base_url")?.or(parameters.text("openai_api_base")?);
    let url = Some(given.unwrap_or(url.into())).filter(|own| Remote::is_url(own));
    let url = url.ok_or_else(|| parameters.wrong("base_url", "must be an http:// or https:// URL"))?;
    let key = match keys.text("api_key_env_var")? {
        Some(own) => Some(
            std::env::var(&own).map_err(|_| keys.wrong("api_key_env_var", format!("names {own}, which is not set")))?,
        ),
        None => parameters.text("api_key")?.or(std::env::var(variable).ok()),
    };
    let timeout = parameters.number("timeout", 0.001..=86_400.0)?.map_or(TIMEOUT, Duration::from_secs_f64);
    Ok(Address::Remote { url: name.map_or(url.clone(), |name| format!("{url}#{name}")), key, timeout })
}
