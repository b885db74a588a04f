//! Listing, copying and writing files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

/// The relative names of the files and links below `folder`, with `/` on every system.
pub fn names_below(folder: &Path) -> impl Iterator<Item = io::Result<String>> {
    let entries = WalkDir::new(folder).min_depth(1).into_iter();
    let files =
        entries.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()));
    files.map(move |entry| {
        let path = entry?.into_path();
        let parts = path.strip_prefix(folder).unwrap_or(&path).iter();
        Ok(parts.map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/"))
    })
}

pub fn files_below(folder: &Path) -> io::Result<BTreeSet<String>> {
    names_below(folder).collect()
}

pub fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// As every JSON file for people is laid out.
pub fn json_text(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Copies a file, making the folders that it goes into.
pub fn copy_into(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(from, to).map(drop)
}

/// Replaces `path` in one step, by way of a temporary file in `staging` on the same disk.
pub fn write_whole(path: &Path, contents: &str, staging: &Path) -> io::Result<()> {
    let mut file = tempfile::Builder::new().make_in(staging, |path| File::create_new(path))?;
    file.write_all(contents.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

/// Replaces `path` in one step with a file that only its owner can read.
pub fn write_private(path: &Path, contents: &str) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents.as_bytes())?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

/// Takes all permissions on a file or a directory from everyone but its owner.
pub fn make_private(path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        let mode = path.metadata()?.permissions().mode();
        fs::set_permissions(path, fs::Permissions::from_mode(mode & 0o700))
    }
    // A Windows file inherits the access list of its directory.
    #[cfg(not(unix))]
    path.metadata().map(drop)
}

/// Replaces a small file in one step, making its folder. A link in its place is not written through.
pub fn replace(path: &Path, contents: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).and_then(|()| write_whole(path, contents, folder))
}

/// Opens a file that is only ever locked. A link in its place is removed, and not followed.
pub fn open_lock(path: &Path) -> io::Result<File> {
    if path.is_symlink() {
        let _ = fs::remove_file(path);
    }
    File::options().create(true).append(true).open(path)
}

/// serde refuses a path that is not UTF-8, which must not cost finished work its report.
pub fn path_as_text<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&path.to_string_lossy())
}

/// Expands a leading `~`, which no shell has done for a path from a job file or a service file.
pub fn from_user_home(path: PathBuf) -> PathBuf {
    let expanded = path.strip_prefix("~").ok().zip(std::env::home_dir());
    expanded.map(|(rest, home)| home.join(rest)).unwrap_or(path)
}
