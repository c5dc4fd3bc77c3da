//! The hub cache's layout: `blobs/ETAG`, linked from `snapshots/COMMIT/NAME`, with the branch in `refs/main`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hone_io::{IoContext, machine, with_suffix, write_atomically};

use super::http::{RemoteFile, is_hash};
use crate::Result;

pub(super) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(super) fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn main_commit(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    /// This and [`Self::note_missing`] only save later look-ups, so a read-only cache is no error.
    pub(super) fn set_main_commit(&self, commit: &str) {
        if self.main_commit().as_deref() != Some(commit) {
            fs::create_dir_all(self.folder.join("refs")).ok();
            write_atomically(&self.folder.join("refs/main"), commit.as_bytes()).ok();
        }
    }

    pub(super) fn note_missing(&self, commit: &str, name: &str) {
        let path = self.folder.join(".no_exist").join(commit).join(name);
        path.parent().map(fs::create_dir_all).transpose().and_then(|_| File::create(&path)).ok();
    }

    pub(super) fn is_known_missing(&self, commit: &str, name: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(name).exists()
    }

    pub(super) fn file(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// The files that are there, in the snapshot or one folder down.
    pub(super) fn list(&self, commit: &str) -> Vec<String> {
        let names = |folder: &str| {
            let entries = fs::read_dir(self.file(commit, folder)).into_iter().flatten().flatten();
            entries.filter_map(|entry| Some(format!("{folder}{}", entry.file_name().to_str()?))).collect::<Vec<_>>()
        };
        names("").into_iter().flat_map(|name| [names(&format!("{name}/")), vec![name]].concat()).collect()
    }

    /// Makes the file exist. Unless its blob does, `download` must complete the partial file it is given.
    pub(super) fn fill(
        &self,
        name: &str,
        remote: &RemoteFile,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let (blobs, link) = (self.folder.join("blobs"), self.file(&remote.commit, name));
        for folder in [&blobs, &self.locks, link.parent().expect("it is in the snapshot")] {
            fs::create_dir_all(folder).doing("create", folder)?;
        }
        let lock_path = self.locks.join(format!("{}.lock", remote.etag));
        let lock = File::create(&lock_path).doing("create", &lock_path)?;
        // A file system without locks is no reason to refuse the download.
        lock.lock().ok();
        if link.exists() {
            return Ok(());
        }
        let blob = blobs.join(&remote.etag);
        if !blob.exists() {
            let partial = with_suffix(&blob, ".incomplete");
            let present = partial.metadata().map_or(0, |metadata| metadata.len());
            machine::require_disk_space(&blobs, remote.size.unwrap_or(0).saturating_sub(present))?;
            download(&partial)?;
            fs::rename(&partial, &blob).doing("write", &blob)?;
        }
        // A link whose blob was deleted would be in the way.
        fs::remove_file(&link).ok();
        #[cfg(unix)]
        if std::os::unix::fs::symlink(
            Path::new(&"../".repeat(2 + name.matches('/').count())).join("blobs").join(&remote.etag),
            &link,
        )
        .is_ok()
        {
            return Ok(());
        }
        Ok(fs::rename(&blob, &link).doing("write", &link)?)
    }
}
