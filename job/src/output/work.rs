//! The hidden folder beside an output where all of its unfinished files live.
//!
//! Being beside the output, it is on the same disk: a rename can publish from it, and large
//! scratch files stay out of a `/tmp` that may be memory.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::error::Error;
use crate::files::{create_folder, make_private, open_lock};
use crate::progress::Progress;
use crate::unfinished::Unfinished;

const LOCK: &str = "lock";
/// Holds the outgoing output, under its own name, for the instant between two renames.
const REPLACED: &str = "replaced";

pub struct WorkFolder {
    destination: PathBuf,
    // Dropped in this order: the folder goes while the lock still keeps other runs out.
    folder: Unfinished,
    _lock: File,
}

impl WorkFolder {
    /// Claims `destination` for this process once no other has it, and clears what a killed run left.
    pub fn beside(destination: &Path, progress: &Progress) -> Result<Self> {
        let shown = destination.display();
        let destination =
            resolve(destination).with_context(|| format!("cannot write to {shown}"))?;
        let (Some(parent), Some(name)) = (destination.parent(), destination.file_name()) else {
            bail!(Error::usage(format!("{shown} does not name an output")));
        };
        let hidden: OsString = [".".as_ref(), name, ".ortq-work".as_ref()].into_iter().collect();
        let folder = parent.join(hidden);
        let lock = loop {
            match claim(&folder).with_context(|| format!("cannot write in {}", parent.display()))? {
                Some(lock) => break lock,
                None => {
                    progress.stage(&format!("waiting for another ortq process to finish {shown}"))
                }
            }
            progress.pause(Duration::from_millis(200))?;
        };
        recover(&folder, parent).with_context(|| format!("cannot clear {}", folder.display()))?;
        let work = Self { destination, folder: Unfinished::new(folder), _lock: lock };
        create_folder(&work.scratch())?;
        // It holds the user's samples. A file system without modes is no reason to stop.
        let _ = make_private(&work.scratch());
        Ok(work)
    }

    /// The output's absolute path, with links followed.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn scratch(&self) -> PathBuf {
        self.path().join("scratch")
    }

    /// Renames `staged` to `destination`. If that fails, what was there before is there again.
    pub(super) fn swap_in(&self, staged: &Path, destination: &Path) -> io::Result<()> {
        let (Some(name), true) = (destination.file_name(), destination.exists()) else {
            return fs::rename(staged, destination);
        };
        fs::create_dir(self.path().join(REPLACED))?;
        let outgoing = self.path().join(REPLACED).join(name);
        fs::rename(destination, &outgoing)?;
        fs::rename(staged, destination).inspect_err(|_| drop(fs::rename(&outgoing, destination)))
    }
}

/// The folder's lock, or `None` while another process has it or is removing the folder.
fn claim(folder: &Path) -> io::Result<Option<File>> {
    // Everything in the folder gets removed, which must never reach a link's target.
    if folder.is_symlink() {
        fs::remove_file(folder)?;
    }
    fs::create_dir_all(folder)?;
    let path = folder.join(LOCK);
    let lock = match open_lock(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !folder.exists() => {
            return Ok(None);
        }
        other => other?,
    };
    // Any other failure means a file system without locks, which is no reason to stop.
    let is_taken = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
    Ok((!is_taken && is_at(&lock, &path)).then_some(lock))
}

/// A lock on a file that was removed meanwhile keeps no one out.
fn is_at(file: &File, path: &Path) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|found| found.ino());
        inode(file.metadata()) == inode(path.metadata())
    }
    #[cfg(not(unix))]
    {
        file.metadata().is_ok() && path.exists()
    }
}

fn resolve(destination: &Path) -> io::Result<PathBuf> {
    let absolute = std::path::absolute(destination)?;
    match (absolute.canonicalize(), absolute.parent(), absolute.file_name()) {
        (Err(_), Some(parent), Some(name)) => Ok(resolve(parent)?.join(name)),
        (real, ..) => real,
    }
}

/// Puts back an output that a killed run had moved aside, and removes the rest of its files.
fn recover(folder: &Path, parent: &Path) -> io::Result<()> {
    let replaced = Some(folder.join(REPLACED)).filter(|replaced| !replaced.is_symlink());
    for outgoing in replaced.into_iter().flat_map(fs::read_dir).flatten() {
        let outgoing = outgoing?;
        let home = parent.join(outgoing.file_name());
        if !home.exists() {
            fs::rename(outgoing.path(), home)?;
        }
    }
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_type()?.is_file() {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}
