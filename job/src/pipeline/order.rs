//! One run of one job: what it is, where its result goes, and what comes after it.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::cache::StageCache;
use crate::request::Job;

/// A job of a file, with its place.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedJob {
    /// Its `name`, or one made of its model, preset and whatever it took from a list.
    pub name: String,
    /// The folder that it writes.
    #[serde(serialize_with = "crate::files::path_as_text")]
    pub output: PathBuf,
    /// What it asks for.
    pub job: Job,
}

pub struct Order<'a> {
    pub job: &'a Job,
    pub output: &'a Path,
    /// The jobs that this process runs next.
    pub later: &'a [PlannedJob],
    pub cache: &'a StageCache,
}
