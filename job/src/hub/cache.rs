//! One repository's part of the cache that Hugging Face's Python client keeps.
//!
//! A file's content is `blobs/ETAG`, `snapshots/COMMIT/NAME` links to it, and `refs/BRANCH` holds
//! the commit that a branch was last seen at.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::id::{Kind, RepositoryId, is_commit, is_inside, is_plain};
use super::settings;
use crate::{digest, files};

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(kind: Kind, id: &RepositoryId) -> Self {
        let root = settings::cache_folder();
        let name = format!("{}--{}", kind.plural(), id.name.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn find(&self, revision: &str) -> Option<PathBuf> {
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = recorded.as_deref().map_or(revision, str::trim);
        Some(self.snapshot(commit)).filter(|folder| is_commit(commit) && folder.is_dir())
    }

    /// A cache that is read-only still serves this run, so failing to write is no error.
    pub fn record(&self, revision: &str, commit: &str) {
        let path = self.folder.join("refs").join(revision);
        if revision != commit && self.find(revision) != Some(self.snapshot(commit)) {
            let _ = files::replace(&path, commit);
        }
    }

    /// Keeps a commit's listing, with which the same files are chosen offline.
    pub fn record_tree(&self, snapshot: &Path, tree: &BTreeMap<String, u64>) {
        let _ = serde_json::to_string(tree)
            .map(|tree| files::replace(&self.tree_file(snapshot), &tree));
    }

    pub fn tree(&self, snapshot: &Path) -> Option<BTreeMap<String, u64>> {
        let tree: BTreeMap<String, u64> =
            serde_json::from_slice(&fs::read(self.tree_file(snapshot)).ok()?).ok()?;
        tree.keys().all(|name| is_inside(name)).then_some(tree)
    }

    fn tree_file(&self, snapshot: &Path) -> PathBuf {
        self.folder.join("ortq-trees").join(snapshot.file_name().unwrap_or_default())
    }

    /// Where the content with this ETag is kept. A server's text never becomes a path as it is.
    pub fn blob(&self, etag: &str) -> PathBuf {
        let is_name = is_plain(etag) && !etag.contains('/') && etag.len() <= 128;
        let name = if is_name { etag.to_owned() } else { digest::of_value(&etag.into()) };
        self.folder.join("blobs").join(name)
    }

    /// The file whose lock is held by whoever downloads `blob`, Python's client included.
    pub fn lock_file(&self, blob: &Path) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(blob.file_name().unwrap_or_default());
        files::open_lock(&path.with_added_extension("lock"))
    }

    /// Makes `blob` the file `name` of a commit.
    pub fn link(&self, blob: &Path, commit: &str, name: &str) -> io::Result<()> {
        let file = self.snapshot(commit).join(name);
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A link whose blob was deleted.
        if !file.exists() {
            let _ = fs::remove_file(&file);
        }
        #[cfg(unix)]
        {
            let blobs = PathBuf::from("../".repeat(1 + name.split('/').count())).join("blobs");
            let target = blobs.join(blob.file_name().unwrap_or_default());
            if std::os::unix::fs::symlink(target, &file).is_ok() {
                return Ok(());
            }
        }
        // Without links, as in Python's client, the snapshot holds the content itself.
        if file.exists() { Ok(()) } else { fs::rename(blob, file) }
    }
}

/// The repository and the commit that a file or folder in the cache is from.
pub fn snapshot_of(path: &Path) -> Option<RepositoryId> {
    path.ancestors().find_map(|folder| {
        let mut names = folder.iter().rev().map(|name| name.to_str());
        let (commit, snapshots, repository) = (names.next()??, names.next()??, names.next()??);
        let name = repository.split_once("--")?.1.replace("--", "/");
        RepositoryId::parse(&format!("{name}@{commit}"))
            .filter(|_| snapshots == "snapshots" && is_commit(commit))
    })
}
