//! The list of files that ortq wrote in a folder, by which it knows what it may replace, and
//! whether a job has already been done.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::digest::{self, Notes};
use crate::files::{files_below, names_below};
use crate::manifest::{MANIFEST_FILE, Manifest, VERSION};
use crate::summary::{BatchSummary, SUMMARY_FILE};

/// What file managers leave in any folder they show.
const LITTER: [&str; 3] = [".DS_Store", "Thumbs.db", "desktop.ini"];

/// Lists the folder's files in it, and waits until all of them are on the disk.
pub fn seal(folder: &Path, made_from: Option<String>) -> io::Result<()> {
    let mut files = files_below(folder)?;
    let sha256 = files.iter().map(|name| Ok((name.clone(), digest::of_file(folder.join(name))?)));
    let sha256 = sha256.collect::<io::Result<_>>()?;
    files.insert(MANIFEST_FILE.to_owned());
    let manifest = Manifest { version: VERSION, files, made_from, sha256 };
    fs::write(folder.join(MANIFEST_FILE), serde_json::to_vec_pretty(&manifest)?)?;
    // Windows flushes only files opened for writing; a copied file may be read-only.
    let open = |name| File::options().read(true).write(cfg!(windows)).open(folder.join(name));
    manifest.files.iter().try_for_each(|name| open(name)?.sync_all())
}

/// Whether the folder was made from what `key` stands for, and none of its files has changed since.
pub fn is_current(folder: &Path, key: &str, notes: &Notes) -> bool {
    let is_intact = |(name, expected): (&String, &String)| {
        let path = folder.join(name);
        path.is_file() && notes.of_file(&path).is_ok_and(|found| found == *expected)
    };
    Manifest::read(folder).is_some_and(|manifest| {
        manifest.made_from.as_deref() == Some(key) && manifest.sha256.iter().all(is_intact)
    })
}

/// The files that ortq wrote and someone has changed since.
pub fn edited_files(folder: &Path) -> Vec<String> {
    let Some(Manifest { files, sha256, .. }) = Manifest::read(folder) else { return Vec::new() };
    let modified =
        |name: &str| folder.join(name).metadata().and_then(|found| found.modified()).ok();
    let is_edited = |name: &String| match sha256.get(name) {
        Some(written) => digest::of_file(folder.join(name)).is_ok_and(|found| found != *written),
        // Version 1 need not have checksums, but its manifest was written last.
        None => modified(name) > modified(MANIFEST_FILE),
    };
    let present = files_below(folder).unwrap_or_default();
    present
        .intersection(&files)
        .filter(|name| folder.join(name).is_file() && is_edited(name))
        .cloned()
        .collect()
}

/// A file in the folder that its manifest does not list. With no manifest, that is any file.
pub fn foreign_file(folder: &Path) -> io::Result<Option<String>> {
    let listed = Manifest::read(folder).map(|manifest| manifest.files).unwrap_or_default();
    let is_foreign = |name: &String| {
        let is_litter = LITTER.contains(&name.rsplit('/').next().unwrap_or(name));
        let is_summary =
            || !listed.is_empty() && name == SUMMARY_FILE && BatchSummary::open(folder).is_ok();
        !listed.contains(name) && !is_litter && !is_summary()
    };
    names_below(folder).find(|name| name.as_ref().map_or(true, is_foreign)).transpose()
}
