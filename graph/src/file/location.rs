//! Which files a model may be read from.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::storage::DataFile;
use crate::{Error, Result};

const LFS_POINTER_START: &[u8] = b"version https://git-lfs";
/// huggingface_hub puts this in the folder of blobs that its cache's repositories share.
const SHARED_BLOBS_MARKER: &str = ".huggingface-shared-blobs";

/// Opens a file, unless it is the few lines of text that Git leaves in place of a large one.
pub(super) fn open_fetched(path: &Path) -> Result<DataFile> {
    let file = DataFile::open(path)?;
    let length = LFS_POINTER_START.len();
    if file.length()? >= length as u64 && file.map(0, length)? == LFS_POINTER_START {
        return Err(Error::LfsPointer { path: path.to_owned() });
    }
    Ok(file)
}

/// A model must not be able to read other files into its weights. Its data lies in its folder, in
/// the folder that the model's own link points into, or among its repository's blobs in a Hub cache.
pub(super) fn confined(model: &Path, location: &str) -> Result<PathBuf> {
    let outside = || Error::Tensor(format!("its data `{location}` is outside the model's folder"));
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(descends) {
        return Err(outside());
    }
    let resolve = |path: &Path| path.canonicalize().map_err(Error::io("open", path));
    let path = model.with_file_name(location);
    let (target, folder) = (resolve(&path)?, resolve(&model.with_file_name("."))?);
    let beside_target = resolve(model)?.parent().is_some_and(|real| target.starts_with(real));
    let is_cached = || is_own_blob(&folder, &path, &target).unwrap_or(false);
    if target.starts_with(&folder) || beside_target || is_cached() {
        Ok(path)
    } else {
        Err(outside())
    }
}

/// Whether `link`, in a `folder` of `CACHE/REPOSITORY/snapshots`, leads to `CACHE/REPOSITORY/blobs/X`,
/// which is the file itself or a link to `CACHE/blobs/PREFIX/HASH`.
///
/// `folder` and `target` are resolved, and neither `blobs` is: a link in its place leads nowhere.
fn is_own_blob(folder: &Path, link: &Path, target: &Path) -> Option<bool> {
    let blob = link.parent()?.join(fs::read_link(link).ok()?);
    let blobs = blob.parent()?.canonicalize().ok()?;
    let repository = blobs.parent()?;
    let is_own = blobs.ends_with("blobs")
        && repository.file_name()?.to_str()?.starts_with("models--")
        && folder.starts_with(repository.join("snapshots"));

    let shared = repository.with_file_name("blobs");
    let hash = target.file_name()?.to_str()?;
    let is_shared = hash.len() == 64
        && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
        && target == shared.join(&hash[..2]).join(hash)
        && shared.join(SHARED_BLOBS_MARKER).is_file();
    Some(is_own && (target.parent()? == blobs || is_shared))
}
