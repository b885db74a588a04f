//! Output folders. One appears whole or not at all, and replaces only what ortq itself wrote.

mod manifest;
mod work;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use self::manifest::is_current;
pub use self::work::WorkFolder;
use crate::error::Error;
use crate::files::{copy_into, create_folder};
use crate::progress::Progress;
use crate::unfinished;

/// An output folder being written. Dropping it unpublished leaves nothing behind.
pub struct Staging {
    work: WorkFolder,
    progress: Progress,
    /// A digest of all that the result is made from, by which a rerun knows it.
    pub made_from: Option<String>,
}

impl Staging {
    /// Fails at once if `destination` could not be replaced later.
    pub fn begin(destination: &Path, progress: &Progress) -> Result<Self> {
        check_replaceable(destination)?;
        let staging = Self {
            work: WorkFolder::beside(destination, progress)?,
            progress: progress.clone(),
            made_from: None,
        };
        create_folder(&staging.folder())?;
        Ok(staging)
    }

    /// Where to write what will be published.
    pub fn folder(&self) -> PathBuf {
        self.work.path().join("staged")
    }

    /// The output's absolute path, with links followed.
    pub fn destination(&self) -> &Path {
        self.work.destination()
    }

    /// A folder for large temporary files, on the output's disk.
    pub fn scratch(&self) -> PathBuf {
        self.work.scratch()
    }

    /// Refuses an input that publishing would replace.
    pub fn protect(&self, input: &Path) -> Result<()> {
        let Ok(real) = input.canonicalize() else { return Ok(()) };
        let destination = self.work.destination();
        if real.starts_with(destination) || real.starts_with(failed(destination)) {
            bail!(Error::usage(format!(
                "the output would replace its own input {}; choose another folder",
                input.display()
            )));
        }
        Ok(())
    }

    pub fn publish(self) -> Result<PathBuf> {
        let destination = self.work.destination().to_owned();
        self.publish_to(destination)
    }

    /// Publishes as `DIR.failed`, leaving `DIR` as it is.
    pub fn publish_failed(self) -> Result<PathBuf> {
        let destination = failed(self.work.destination());
        self.publish_to(destination)
    }

    fn publish_to(self, destination: PathBuf) -> Result<PathBuf> {
        let context = || format!("cannot write {}", destination.display());
        manifest::seal(&self.folder(), self.made_from.clone()).with_context(context)?;
        check_replaceable(&destination)?;
        // A step that was stopped may have left only a warning where a figure should be.
        self.progress.check_cancelled()?;
        self.keep_edits(&destination)?;
        unfinished::uninterrupted(|| self.work.swap_in(&self.folder(), &destination))
            .with_context(context)?;
        Ok(destination)
    }

    /// Copies the files of `outgoing` that the user has changed to a new folder beside it.
    fn keep_edits(&self, outgoing: &Path) -> Result<()> {
        let edited = manifest::edited_files(outgoing);
        let mut places = (1..).map(|number| match number {
            1 => outgoing.with_added_extension("edited"),
            _ => outgoing.with_added_extension(format!("edited-{number}")),
        });
        let kept = places.find(|place| place.symlink_metadata().is_err());
        let Some(kept) = kept.filter(|_| !edited.is_empty()) else { return Ok(()) };
        for name in &edited {
            copy_into(&outgoing.join(name), &kept.join(name)).with_context(|| {
                format!("cannot keep your changed {name} in {}", kept.display())
            })?;
        }
        let (names, outgoing, kept) = (edited.join(", "), outgoing.display(), kept.display());
        self.progress.warn(&format!("{names} in {outgoing} had been changed since ortq wrote it; that version is kept in {kept}"));
        Ok(())
    }
}

/// Where a result that missed its gate goes.
pub fn failed(destination: &Path) -> PathBuf {
    destination.with_added_extension("failed")
}

/// Passes if `folder` is absent, empty, or holds only files that ortq wrote there.
pub fn check_replaceable(folder: &Path) -> Result<()> {
    let refuse =
        |why: &str| bail!(Error::usage(format!("will not replace {}: {why}", folder.display())));
    let metadata = match fs::metadata(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.with_context(|| format!("cannot write to {}", folder.display()))?,
    };
    if !metadata.is_dir() {
        return refuse("it is a file; choose another name");
    }
    if folder.canonicalize().is_ok_and(|real| is_pinned(&real)) {
        return refuse("it is the current folder or a mount point; choose a new folder inside it");
    }
    let foreign = match manifest::foreign_file(folder) {
        // Another run is replacing it. Publishing checks again.
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        other => other.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    match foreign {
        Some(name) => refuse(&format!(
            "ortq did not write its file {name}; move that, or choose another folder"
        )),
        None => Ok(()),
    }
}

/// Whether the folder must stay where it is, so that no other can be renamed into its place.
fn is_pinned(folder: &Path) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let device = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.dev());
        if device(folder) != folder.parent().and_then(device) {
            return true;
        }
    }
    std::env::current_dir().is_ok_and(|current| current.starts_with(folder))
}

#[cfg(test)]
mod tests;
