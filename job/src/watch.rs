//! Noticing that an input changed while it was being worked on. Weights are read many times and
//! never held, so the result would be of no one model.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::digest;

/// Files, each as it was when the work began.
pub struct Watch(Vec<(PathBuf, Option<String>)>);

impl Watch {
    pub fn start(files: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(files.into_iter().map(|path| (path.clone(), stamp(&path))).collect())
    }

    pub fn check(&self) -> Result<()> {
        match self.0.iter().find(|(path, before)| stamp(path) != *before) {
            Some((path, _)) => bail!(
                "{} changed while ortq was reading it, so nothing was written; run again",
                path.display()
            ),
            None => Ok(()),
        }
    }

    /// Gives `result` if no file has changed. Otherwise that is the error, and the cause of any other.
    pub fn vouch<T>(&self, result: Result<T>) -> Result<T> {
        self.check().and(result)
    }
}

/// `None` for a pipe, which changes by being read.
fn stamp(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file()).map(|found| digest::stamp(&found))
}
