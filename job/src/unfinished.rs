//! Folders of unfinished work, which go when the work ends or the process must.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use ortq_runtime::TemporaryFolder;

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Removes the unfinished files of all work in this process, for a program that is about to exit
/// and cannot wait for a cancellation. From then on, any work that would publish or clean up blocks.
pub fn abandon_unfinished() {
    let folders = unfinished();
    folders.iter().for_each(|folder| remove(folder));
    std::mem::forget(folders);
}

/// Runs `step` to its end even if the work is abandoned meanwhile.
#[cfg(feature = "full")]
pub fn uninterrupted<T>(step: impl FnOnce() -> T) -> T {
    let _held = unfinished();
    step()
}

/// A folder that is removed when this is dropped or the work is abandoned.
#[derive(Debug)]
pub struct Unfinished(PathBuf, Option<TemporaryFolder>);

impl Unfinished {
    pub fn new(folder: PathBuf) -> Self {
        unfinished().push(folder.clone());
        Self(folder, None)
    }

    /// In the user's cache unless they chose a place, since `/tmp` may be memory and an export is large.
    pub fn temporary() -> Result<Self> {
        let create = |parent: &Path| TemporaryFolder::new(parent, "export");
        let cache = ortq_runtime::cache_folder().filter(|_| std::env::var_os("TMPDIR").is_none());
        let cached =
            cache.and_then(|cache| fs::create_dir_all(&cache).and_then(|()| create(&cache)).ok());
        let fallback = std::env::temp_dir();
        let folder = cached.map_or_else(|| create(&fallback), Ok);
        let folder = folder.with_context(|| format!("cannot write in {}", fallback.display()))?;
        let mut unfinished = Self::new(folder.path().to_owned());
        unfinished.1 = Some(folder);
        Ok(unfinished)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let mut folders = unfinished();
        self.1 = None;
        remove(&self.0);
        folders.retain(|folder| *folder != self.0);
    }
}

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Subfolders go first. The rest, with any lock file, is renamed before it goes, so that a process
/// that claims the name next loses nothing. Other threads may still be adding files, which fails
/// a single attempt.
fn remove(folder: &Path) {
    let children = fs::read_dir(folder).into_iter().flatten().flatten();
    children.for_each(|child| drop(fs::remove_dir_all(child.path())));
    let aside = folder.with_added_extension(format!("{}.removed", std::process::id()));
    let folder = if fs::rename(folder, &aside).is_ok() { &aside } else { folder };
    for _ in 0..10 {
        if fs::remove_dir_all(folder).is_ok() || !folder.exists() {
            return;
        }
    }
}
