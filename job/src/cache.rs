//! The results of stages, each in a folder named by a digest of all that it was made from.
//!
//! An entry appears by one rename, and is copied out and checked before use. So any process may add
//! or remove entries at any time, and a damaged one only costs making it again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::digest::{self, Notes};
use crate::error::{Error, Result};
use crate::files::{self, copy_into, files_below};
use crate::unfinished::Unfinished;

/// Part of every key, so that entries in another form are never looked for.
pub const VERSION: u32 = 1;
/// The unredacted report of one output directory.
pub const EXCERPTS: &str = "excerpts";
/// Stages whose entries hold the user's rows, or their activations. Only the owner can read them.
const PRIVATE_STAGES: [&str; 4] = ["samples", "blocks", "task", EXCERPTS];
const SHARED_STAGES: [&str; 2] = ["quantize", "export"];
const INDEX: &str = "entry.json";
const NOTES: &str = "ortq-digests";
const PARTIAL: &str = ".ortq-partial-";
/// A partial entry this old was left by a killed process.
const ABANDONED: Duration = Duration::from_secs(6 * 3600);
const LIMIT_VARIABLE: &str = "ORTQ_STAGE_CACHE_GB";
const DEFAULT_LIMIT_GB: f64 = 20.0;

/// Where jobs keep the results of their stages, so that a later job need not repeat them.
#[derive(Clone, Debug)]
pub struct StageCache {
    /// `None` if the cache is turned off.
    folder: Option<PathBuf>,
    limit_bytes: u64,
}

/// What a [`StageCache`] holds, or held until it was cleared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheListing {
    /// Where it is; `None` if it is turned off.
    pub folder: Option<String>,
    /// The size of all entries.
    pub bytes: u64,
    /// Whether the entries have just been removed.
    pub cleared: bool,
    /// The most recently used first.
    pub entries: Vec<CacheEntry>,
    /// The size that the cache is trimmed to after a job.
    #[serde(skip)]
    pub limit_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    /// Says to a person what the entry is.
    label: String,
    /// Each file's digest.
    files: BTreeMap<String, String>,
}

/// The result of one stage.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheEntry {
    /// Such as `samples`, `blocks` or `quantize`.
    pub stage: String,
    /// What it was made from, for people.
    pub label: String,
    /// The size of its files.
    pub bytes: u64,
    /// How long ago it was last used.
    pub idle_seconds: u64,
    /// Its folder.
    #[serde(serialize_with = "files::path_as_text")]
    pub path: PathBuf,
}

impl StageCache {
    /// A cache in `folder` that is trimmed to `limit_bytes` after each job. A limit of 0 turns it off.
    pub fn new(folder: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        Self { folder: (limit_bytes > 0).then(|| folder.into()), limit_bytes }
    }

    /// The cache that `ORTQ_STAGE_CACHE` and `ORTQ_STAGE_CACHE_GB` describe: by default, 20 GB in
    /// the user's cache folder.
    pub fn from_environment() -> Result<Self> {
        let gigabytes = match std::env::var(LIMIT_VARIABLE) {
            Ok(text) => text.parse().ok().filter(|limit| *limit >= 0.0).ok_or_else(|| {
                Error::usage(format!("{LIMIT_VARIABLE} must be a number, 0 or more, not {text:?}"))
            })?,
            Err(_) => DEFAULT_LIMIT_GB,
        };
        let chosen = std::env::var_os("ORTQ_STAGE_CACHE").filter(|folder| !folder.is_empty());
        let folder = chosen
            .map(PathBuf::from)
            .or_else(|| Some(ortq_runtime::cache_folder()?.join("stages")));
        Ok(Self {
            folder: folder.filter(|_| gigabytes > 0.0),
            limit_bytes: (gigabytes * 1e9) as u64,
        })
    }

    pub(crate) fn notes(&self) -> Notes {
        Notes(self.folder.as_ref().map(|folder| folder.join(NOTES)))
    }

    fn place(&self, stage: &str, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{stage}-{key}")))
    }

    /// False for another user's private entry.
    pub(crate) fn holds(&self, stage: &str, key: &str) -> bool {
        self.place(stage, key).is_some_and(|entry| entry.read_dir().is_ok())
    }

    /// Copies an entry's files into the new folder `destination`; false if there is no such entry.
    /// After an error neither of the two is left.
    pub(crate) fn fetch(&self, stage: &str, key: &str, destination: &Path) -> io::Result<bool> {
        let Some(entry) = self.place(stage, key).filter(|_| self.holds(stage, key)) else {
            return Ok(false);
        };
        copy_out(&entry, destination).inspect_err(|error| {
            let _ = fs::remove_dir_all(destination);
            let is_full = [
                io::ErrorKind::StorageFull,
                io::ErrorKind::QuotaExceeded,
                io::ErrorKind::FileTooLarge,
            ];
            if !is_full.contains(&error.kind()) {
                let _ = fs::remove_dir_all(&entry);
            }
        })?;
        let index = File::options().append(true).open(entry.join(INDEX));
        let _ = index.and_then(|index| index.set_modified(SystemTime::now()));
        Ok(true)
    }

    /// Keeps a copy of the files in `source`.
    pub(crate) fn store(
        &self,
        stage: &str,
        key: &str,
        label: &str,
        source: &Path,
    ) -> io::Result<()> {
        let (Some(folder), Some(entry)) = (&self.folder, self.place(stage, key)) else {
            return Ok(());
        };
        fs::create_dir_all(folder)?;
        // Not `tempdir`'s owner-only mode: a team may share the folder.
        let partial = tempfile::Builder::new()
            .prefix(PARTIAL)
            .disable_cleanup(true)
            .make_in(folder, |path| fs::create_dir(path))?;
        let partial = Unfinished::new(partial.path().to_owned());
        let is_private = PRIVATE_STAGES.contains(&stage);
        if is_private {
            files::make_private(partial.path())?;
        }
        let mut files = BTreeMap::new();
        for name in files_below(source)? {
            copy_into(&source.join(&name), &partial.path().join(&name))?;
            if is_private {
                files::make_private(&partial.path().join(&name))?;
            }
            files.insert(name.clone(), digest::of_file(source.join(name))?);
        }
        let index = Index { version: VERSION, label: label.to_owned(), files };
        fs::write(partial.path().join(INDEX), serde_json::to_vec_pretty(&index)?)?;
        // If another process got there first, its entry is as good.
        fs::rename(partial.path(), &entry)
            .or_else(|error| entry.exists().then_some(()).ok_or(error))
    }

    /// An entry that its user fills, and checks, file by file. It is listed and trimmed like any.
    pub(crate) fn working_folder(&self, stage: &str, key: &str, label: &str) -> Option<PathBuf> {
        let entry = self.place(stage, key)?;
        let index = Index { version: VERSION, label: label.to_owned(), files: BTreeMap::new() };
        fs::create_dir_all(&entry).ok()?;
        if PRIVATE_STAGES.contains(&stage) {
            files::make_private(&entry).ok()?;
        }
        fs::write(entry.join(INDEX), serde_json::to_vec_pretty(&index).ok()?).ok().map(|()| entry)
    }

    pub(crate) fn remove(&self, stage: &str, key: &str) {
        let _ = self.place(stage, key).map(fs::remove_dir_all);
    }

    /// Most recently used first.
    fn entries(&self) -> Vec<CacheEntry> {
        let mut entries: Vec<_> = self.children().filter_map(describe).collect();
        entries.sort_by_key(|entry| entry.idle_seconds);
        entries
    }

    /// Removes the entries that were used longest ago, until the rest are within the limit.
    pub(crate) fn trim(&self) {
        let mut bytes = 0;
        for entry in self.entries() {
            bytes += entry.bytes;
            if bytes > self.limit_bytes {
                let _ = fs::remove_dir_all(&entry.path);
            }
        }
        for partial in
            self.partials().filter(|path| idle(path).is_some_and(|idle| idle > ABANDONED))
        {
            let _ = fs::remove_dir_all(partial);
        }
    }

    /// What the cache holds.
    pub fn list(&self) -> CacheListing {
        let entries = self.entries();
        CacheListing {
            folder: self.folder.as_ref().map(|folder| folder.display().to_string()),
            bytes: entries.iter().map(|entry| entry.bytes).sum(),
            cleared: false,
            entries,
            limit_bytes: self.limit_bytes,
        }
    }

    /// Removes all that ortq put in the folder, and nothing else.
    pub fn clear(&self) -> Result<CacheListing> {
        let listing = self.list();
        let entries = listing.entries.iter().map(|entry| entry.path.clone());
        let mut all =
            entries.chain(self.partials()).chain(self.notes().0).filter(|path| path.exists());
        all.try_for_each(fs::remove_dir_all).context("cannot clear the stage cache")?;
        Ok(CacheListing { cleared: true, ..listing })
    }

    fn children(&self) -> impl Iterator<Item = PathBuf> {
        self.folder.iter().flat_map(fs::read_dir).flatten().flatten().map(|child| child.path())
    }

    fn partials(&self) -> impl Iterator<Item = PathBuf> {
        self.children().filter(|path| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PARTIAL))
        })
    }
}

fn read_index(entry: &Path) -> io::Result<Index> {
    Ok(serde_json::from_slice(&fs::read(entry.join(INDEX))?)?)
}

fn copy_out(entry: &Path, destination: &Path) -> io::Result<()> {
    let files = read_index(entry)?.files;
    if !files.keys().eq(files_below(entry)?.iter().filter(|name| *name != INDEX)) {
        return Err(io::Error::other("its files are not those that it lists"));
    }
    for (name, expected) in files {
        let copy = destination.join(&name);
        if copy_into(&entry.join(&name), &copy).and_then(|()| digest::of_file(&copy))? != expected {
            return Err(io::Error::other(format!("{name} is damaged")));
        }
    }
    Ok(())
}

fn idle(path: &Path) -> Option<Duration> {
    Some(path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

/// `None` for anything that is not named like an entry.
fn describe(path: PathBuf) -> Option<CacheEntry> {
    let (stage, key) = path.file_name()?.to_str()?.split_once('-')?;
    let files = files_below(&path).ok().filter(|_| digest::is_digest(key))?;
    let sizes = files.iter().filter_map(|name| path.join(name).metadata().ok());
    Some(CacheEntry {
        stage: (PRIVATE_STAGES.contains(&stage) || SHARED_STAGES.contains(&stage))
            .then(|| stage.to_owned())?,
        label: read_index(&path).map_or("damaged".to_owned(), |index| index.label),
        bytes: sizes.map(|file| file.len()).sum(),
        idle_seconds: idle(&path.join(INDEX)).map_or(u64::MAX, |idle| idle.as_secs()),
        path,
    })
}
