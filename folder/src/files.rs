//! Listing a folder, and reading and writing its small files.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, FileProblem, Result};
use crate::python_json;

/// The name of a model's main config file.
pub const CONFIG_FILE: &str = "config.json";

pub(crate) type Object = Map<String, Value>;

/// The names of the entries directly in `folder`, sorted. Names that are not UTF-8 are left out.
pub fn file_names(folder: impl AsRef<Path>) -> Result<Vec<String>> {
    let folder = folder.as_ref();
    let entries = folder.read_dir().map_err(Error::reading(folder))?;
    let mut names: Vec<_> =
        entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// `None` if there is no such file. A link to nothing is a failed download, and so an error.
pub(crate) fn optional<T>(path: &Path, read: fn(&Path) -> Result<T>) -> Result<Option<T>> {
    match read(path) {
        Err(Error::File { problem: FileProblem::Unreadable(error), .. })
            if error.kind() == ErrorKind::NotFound && !path.is_symlink() =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Opens any file of a model. Fails, with the remedy, if a Git LFS pointer stands in its place, as
/// one does in a clone made without LFS.
pub fn open_file(path: &Path) -> Result<File> {
    const POINTER: &[u8] = b"version https://git-lfs";
    let mut file = File::open(path).map_err(Error::reading(path))?;
    let mut start = Vec::new();
    let read = (&mut file).take(POINTER.len() as u64).read_to_end(&mut start);
    read.and_then(|_| file.rewind()).map_err(Error::reading(path))?;
    if start == POINTER {
        let problem =
            "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";
        return Err(Error::invalid(path, problem));
    }
    Ok(file)
}

pub(crate) fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_file(path)?.read_to_end(&mut bytes).map_err(Error::reading(path))?;
    Ok(bytes)
}

/// A file's text, without any byte order mark.
pub(crate) fn text(path: &Path) -> Result<String> {
    let text = String::from_utf8(bytes(path)?).map_err(|error| Error::invalid(path, error))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// A file's JSON object, read as Python reads it.
pub(crate) fn object(path: &Path) -> Result<Object> {
    python_json::parse(&text(path)?).map_err(|error| Error::invalid(path, error))
}

/// A file's JSON object, or null if there is no such file.
pub(crate) fn object_or_null(path: &Path) -> Result<Value> {
    Ok(optional(path, object)?.map_or(Value::Null, Value::Object))
}

pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, contents).map_err(|error| Error::file(path, FileProblem::Unwritable(error)))
}

pub(crate) fn write_json(path: &Path, value: &Value) -> Result<()> {
    write(path, format!("{value:#}\n"))
}

/// A size in a file where a malformed one only means that the size is not known.
pub(crate) fn known_size(value: &Value) -> Option<usize> {
    usize::try_from(value.as_u64()?).ok().filter(|&size| size > 0)
}
