//! Where a model's files may link to. A downloaded folder must not be able to put one of the user's
//! other files into an output that is then published.

use std::path::Path;

use crate::error::{Error, Result};

/// Fails unless `file`, with its links followed, lies in `folder`. In a snapshot of the Hugging Face
/// cache it may also be a blob, whether the repository's own or one that the whole cache shares.
pub fn check_confined(folder: &Path, file: &Path) -> Result<()> {
    let resolve = |path: &Path| path.canonicalize().map_err(Error::reading(path));
    let (folder, target) = (resolve(folder)?, resolve(file)?);
    // CACHE/models--OWNER--NAME/snapshots/COMMIT
    let snapshots = folder.ancestors().skip(1).find(|above| above.ends_with("snapshots"));
    let is_repository = |path: &&Path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("models--"))
    };
    let repository = snapshots.and_then(Path::parent).filter(is_repository);
    let mut stores = repository.into_iter().flat_map(|repository| repository.ancestors().take(2));
    if target.starts_with(&folder) || stores.any(|store| target.starts_with(store.join("blobs"))) {
        return Ok(());
    }
    let problem = "it links to a file outside the model's folder; put a copy in its place";
    Err(Error::invalid(file, problem))
}
