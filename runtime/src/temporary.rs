//! Temporary folders that a later process removes if this one is killed.
//!
//! A folder holds a marker file that its process keeps locked. A marker that can be locked has
//! lost its process, and a folder without one is not ours, whatever its name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::host::cache_folder;

const PREFIX: &str = "ortq-";
const MARKER: &str = ".ortq-temporary";

/// A new folder, which goes when this is dropped, or after a kill at the next [`TemporaryFolder::sweep`].
#[derive(Debug)]
pub struct TemporaryFolder {
    path: PathBuf,
    marker: Option<File>,
}

impl TemporaryFolder {
    /// Makes `ortq-PURPOSE-XXXXXX` in `parent`, after a sweep.
    pub fn new(parent: &Path, purpose: &str) -> io::Result<Self> {
        sweep_in(parent);
        let folder =
            tempfile::Builder::new().prefix(&format!("{PREFIX}{purpose}-")).tempdir_in(parent)?;
        // It gets its name once it is locked, so never on a file system that has no locks.
        let unlocked = folder.path().join(".ortq-new");
        let marker = File::create_new(&unlocked)?;
        if marker.try_lock().is_ok() {
            fs::rename(unlocked, folder.path().join(MARKER))?;
        }
        Ok(Self { path: folder.keep(), marker: Some(marker) })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removes what killed processes left in the system's temporary folder and in [`cache_folder`].
    pub fn sweep() {
        cache_folder()
            .into_iter()
            .chain([std::env::temp_dir()])
            .for_each(|parent| sweep_in(&parent));
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        // Windows removes no folder that has an open file.
        self.marker = None;
        let _ = fs::remove_dir_all(&self.path);
    }
}

fn sweep_in(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        let marker = entry.path().join(MARKER);
        let is_abandoned = || {
            marker.is_file()
                && File::options()
                    .append(true)
                    .open(&marker)
                    .is_ok_and(|marker| marker.try_lock().is_ok())
        };
        if is_ours && is_abandoned() {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_takes_abandoned_folders_and_leaves_live_ones_and_the_users() {
        let parent = tempfile::tempdir().unwrap();
        let live = TemporaryFolder::new(parent.path(), "export").unwrap();
        let [abandoned, users] =
            ["ortq-adapted-a1b2c3", "ortq-export-output"].map(|name| parent.path().join(name));
        fs::create_dir(&abandoned).unwrap();
        fs::write(abandoned.join(MARKER), "").unwrap();
        fs::create_dir(&users).unwrap();

        drop(TemporaryFolder::new(parent.path(), "adapted").unwrap());
        assert!(live.path().exists() && users.exists());
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 2);
    }
}
