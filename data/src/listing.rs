//! Lists the data files that a path, a folder or a glob stands for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use walkdir::WalkDir;

use crate::error::{Error, Result};

/// Names, up to the first dot, of files that describe a data set and are no part of it.
const NOT_DATA: [&str; 6] =
    ["readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "_success"];

/// A path that exists is never taken as a glob.
pub(crate) fn files(path: &Path) -> Result<Vec<PathBuf>> {
    let is_glob = || path.to_string_lossy().contains(['*', '?', '[', '{']);
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => below(path, |_| true),
        Err(_) if is_glob() => matching(path),
        _ => Ok(vec![path.to_owned()]),
    }
}

/// The files that match, and those below folders that match.
fn matching(glob: &Path) -> Result<Vec<PathBuf>> {
    let base = glob.ancestors().find(|ancestor| ancestor.is_dir());
    let (root, pattern) = match base {
        Some(base) => (base, glob.strip_prefix(base).unwrap_or(glob)),
        None => (Path::new("."), glob),
    };
    let compile = |pattern: &Path| -> Result<GlobMatcher> {
        let built = GlobBuilder::new(&pattern.to_string_lossy()).literal_separator(true).build();
        Ok(built.map_err(|error| Error::file(glob, error.kind()))?.compile_matcher())
    };
    // Leading parts of the pattern keep the walk out of folders where nothing can match.
    let starts = pattern.ancestors().filter(|start| !start.to_string_lossy().contains("**"));
    let mut starts = starts.map(compile).collect::<Result<Vec<_>>>()?;
    starts.reverse();
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    let mut files = below(root, |folder| {
        let folder = relative(folder);
        starts.get(folder.components().count()).is_none_or(|start| start.is_match(&folder))
    })?;
    let whole = compile(pattern)?;
    files.retain(|file| {
        relative(file).ancestors().any(|path| path.file_name().is_some() && whole.is_match(path))
    });
    if files.is_empty() { Err(Error::file(glob, "no file matches")) } else { Ok(files) }
}

/// In name order, without hidden files. Links are followed, each folder once.
fn below(root: &Path, enters: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let mut visited = HashSet::new();
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    let walk = walk.filter_entry(|entry| {
        let path = entry.path();
        if !entry.file_type().is_dir() {
            return may_be_data(path);
        }
        (entry.depth() == 0 || (may_be_data(path) && enters(path)))
            && visited.insert(path.canonicalize().unwrap_or_else(|_| path.to_owned()))
    });
    let mut files = Vec::new();
    for entry in walk {
        match entry {
            // A pipe is no file here: it would block.
            Ok(entry) => files.extend(entry.file_type().is_file().then(|| entry.into_path())),
            Err(error) => match (error.path().unwrap_or(root), error.io_error()) {
                // A link back to a folder that is being walked.
                (_, None) => {}
                // A broken link is kept, so that it is reported if it is read.
                (path, _) if !path.exists() => {
                    files.extend(may_be_data(path).then(|| path.to_owned()));
                }
                (path, Some(cause)) => return Err(Error::file(path, cause)),
            },
        }
    }
    Ok(files)
}

fn may_be_data(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let stem = name.split('.').next().unwrap_or_default();
    !stem.is_empty() && !NOT_DATA.contains(&stem)
}
