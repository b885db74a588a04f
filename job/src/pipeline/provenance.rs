//! What a result was made from, exactly: the Hub's commits, and the checksums of files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ortq_calibrate::Origin;
use serde_json::json;

use crate::digest::{self, Notes};
use crate::hub;
use crate::request::Job;
use crate::source::Source;

/// A source of more files gets one checksum for them all, so that the job file stays small.
const MOST_LISTED: usize = 16;

/// `job`, whose data sets' files are filled in, with its revisions and its `sha256`.
pub fn pinned(job: &Job, source: &Source, notes: &Notes) -> Result<Job> {
    let (mut job, mut groups) = (job.clone(), Vec::new());
    let snapshots: Vec<_> = source.folders().into_iter().map(hub::snapshot_of).collect();
    // One graph or folder inside a snapshot is not what its id alone would give.
    let is_whole = |model: &str| {
        hub::snapshot_of(Path::new(model).parent().unwrap_or(Path::new(""))).is_none()
    };
    if let Some(Some(id)) = snapshots.last().filter(|_| is_whole(&job.model)) {
        job.model = id.to_string();
    }
    if let [Some(id), _] = &snapshots[..] {
        job.base = Some(id.to_string());
    }
    if snapshots.iter().any(Option::is_none) {
        groups.push(source.weight_files()?);
    }
    for own in job.sources() {
        groups.push(own.files()?);
    }
    for path in job.stats.iter().chain(&job.gate.task) {
        groups.push(Origin::Path(path.clone()).files()?);
    }
    job.sha256 = Vec::new();
    for line in groups
        .into_iter()
        .map(|files| checksums(files, notes))
        .collect::<Result<Vec<_>>>()?
        .concat()
    {
        if !job.sha256.contains(&line) {
            job.sha256.push(line);
        }
    }
    Ok(job)
}

fn checksums(mut files: Vec<PathBuf>, notes: &Notes) -> Result<Vec<String>> {
    // A pipe can be read only once.
    files.retain(|file| file.is_file());
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let sums = files.iter().map(|file| notes.of_file(file)).collect::<Result<Vec<_>, _>>()?;
    if let [first, rest @ ..] = &files[..]
        && files.len() > MOST_LISTED
    {
        let sum = digest::of_value(&json!(sums));
        return Ok(vec![format!("{sum}  {} and {} more files", name(first), rest.len())]);
    }
    Ok(sums.iter().zip(&files).map(|(sum, file)| format!("{sum}  {}", name(file))).collect())
}
