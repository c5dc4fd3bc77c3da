//! A NeMo Guardrails folder, read but with no model loaded.

mod colang;
mod keys;
mod models;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hone_io::read_text;
use serde_json::{Map, Value};

pub(crate) use self::colang::{Colang, Exchange, Flow};
pub(crate) use self::keys::Keys;
pub use self::models::Address;
pub(crate) use self::models::near;
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 16_000_000;

pub struct Folder {
    pub(crate) path: PathBuf,
    pub(crate) models: BTreeMap<String, Address>,
    /// The main model's settings, for requests that have none.
    pub(crate) sampling: Map<String, Value>,
    pub(crate) colang: Colang,
    /// All that is left of its YAML files.
    pub(crate) keys: Keys,
    pub(crate) has_documents: bool,
}

/// Lists are joined. A value that two files give differently is an error, which names it.
fn merge(into: &mut Map<String, Value>, more: Map<String, Value>) -> Result<(), String> {
    for (key, value) in more {
        match (into.entry(&key).or_insert(Value::Null), value) {
            (_, Value::Null) => {}
            (known @ Value::Null, value) => *known = value,
            (Value::Array(known), Value::Array(more)) => known.extend(more),
            (Value::Object(known), Value::Object(more)) => merge(known, more).map_err(|own| format!("{key}.{own}"))?,
            (known, value) if *known == value => {}
            _ => return Err(key),
        }
    }
    Ok(())
}

fn read_yaml(text: &str) -> Result<Map<String, Value>, String> {
    match serde_saphyr::from_str(text.trim_end().strip_suffix("\n---").unwrap_or(text)) {
        Ok(Value::Object(keys)) => Ok(keys),
        Ok(Value::Null) => Ok(Map::new()),
        Ok(_) => Err("it must be a mapping of keys to values".into()),
        Err(error) => {
            // What follows these is advice on the library's options.
            let line = error.to_string().lines().next().unwrap_or_default().to_owned();
            let advice = [", set Duplicate", "; use "].into_iter().filter_map(|start| line.find(start)).min();
            Err(format!("bad YAML: {}", &line[..advice.unwrap_or(line.len())]))
        }
    }
}

impl Folder {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_files(path).map_err(|error| in_folder(path, error))
    }

    fn read_files(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Err(Error::Invalid("there is no such folder; it should hold a config.yml".into()));
        }
        let (mut settings, mut colang, mut has_documents, mut files) = (Map::new(), Colang::default(), false, 0);
        let is_read = |entry: &walkdir::DirEntry| {
            let is_kb = entry.depth() == 1 && entry.file_name() == "kb";
            has_documents |= is_kb;
            entry.depth() == 0 || !(is_kb || entry.file_name().to_string_lossy().starts_with('.'))
        };
        for entry in
            walkdir::WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_read)
        {
            let file = entry.map_err(|error| Error::Invalid(error.to_string()))?.into_path();
            let name = file.strip_prefix(path).unwrap_or(&file).display().to_string();
            let in_file = |problem: String| Error::Invalid(format!("{name}: {problem}"));
            match &file.extension().unwrap_or_default().to_string_lossy().to_lowercase()[..] {
                "yml" | "yaml" => {
                    let own = read_yaml(&read_text(&file, MAX_FILE_BYTES)?).map_err(in_file)?;
                    // Before its flows are taken for the older language's.
                    Keys::new(String::new(), own.clone()).only_version()?;
                    merge(&mut settings, own).map_err(|key| in_file(format!("another file gives {key} otherwise")))?;
                }
                "co" => colang.read(&name, &read_text(&file, MAX_FILE_BYTES)?).map_err(Error::Invalid)?,
                "py" if file.metadata().is_ok_and(|own| own.len() == 0) => continue,
                "py" => return Err(in_file("actions and settings in Python are not supported".into())),
                _ => continue,
            }
            files += 1;
        }
        if files == 0 {
            return Err(Error::Invalid("it has no config.yml and no .co file".into()));
        }
        let mut keys = Keys::new(String::new(), settings);
        keys.only_version()?;
        let (models, sampling) = models::read(keys.list("models")?, path)?;
        Ok(Self { path: path.into(), models, sampling, colang, keys, has_documents })
    }

    pub fn main_model(&self) -> Option<&Address> {
        self.models.get("main")
    }
}

impl Keys {
    fn only_version(&mut self) -> Result<()> {
        match self.take::<Value>("colang_version", "")?.as_ref().and_then(hone_io::rows::text_of).as_deref() {
            None | Some("1.0" | "1") => Ok(()),
            Some(other) => Err(self.wrong("colang_version", format!("{other:.20} is not supported; use 1.0"))),
        }
    }
}

pub(crate) fn in_folder(path: &Path, error: Error) -> Error {
    Error::Invalid(format!("the rails in {}: {error}", path.display()))
}
