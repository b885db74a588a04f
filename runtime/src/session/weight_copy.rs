//! Makes a session independent of its model's files.
//!
//! ONNX Runtime keeps external weights mapped for the life of a session, so overwriting their file
//! changes its results, and truncating it raises SIGBUS. It is given a private copy to map instead.
//! That file is unlinked after the load, and is paged in on demand as the original would be.
//! ortq's kernels pack their weights into their own memory, so those are not part of the copy.

use std::fs;
use std::path::Path;

use ortq_graph::{LinkedModel, Model};

use super::options::SessionOptions;
use crate::{Error, Provider, Result, TemporaryFolder, cache_folder};

/// Weights up to this size are copied into memory and not into a file.
const MAX_INLINE_BYTES: u64 = 8 << 20;

/// Windows refuses writes to a mapped file, and CUDA copies weights to the device.
pub(super) fn is_required(options: &SessionOptions) -> bool {
    cfg!(unix)
        && options.provider == Provider::Cpu
        && !(options.map_weights_in_place || options.one_shot)
}

/// The model at `source`, if it has external weights. ONNX Runtime does not map the graph's file.
pub(super) fn load_if_external(source: &Path) -> Result<Option<Model>> {
    let model = Model::load(source)?;
    Ok(model.files().iter().any(|file| file != source).then_some(model))
}

/// Encodes `model` with a copy of its weights. Keep the directory until the session has loaded.
pub(super) fn link_to_copy(
    model: &Model,
    source: &Path,
) -> Result<(LinkedModel, Option<TemporaryFolder>)> {
    if model.graph.weight_bytes() <= MAX_INLINE_BYTES {
        return Ok((model.link_inline()?, None));
    }
    let copy_into = |parent: &Path| {
        fs::create_dir_all(parent).map_err(|error| Error::file(parent, error))?;
        let directory =
            TemporaryFolder::new(parent, "weights").map_err(|error| Error::file(parent, error))?;
        Ok::<_, Error>((model.link_to_copy(directory.path())?, Some(directory)))
    };
    // The cache directory comes first, since the temporary directory may be a tmpfs.
    let cache_directory = cache_folder().filter(|_| std::env::var_os("TMPDIR").is_none());
    let copy = cache_directory.and_then(|parent| copy_into(&parent).ok());
    copy.map_or_else(|| copy_into(&std::env::temp_dir()), Ok).or_else(|error| {
        // A read-only system has only memory for the copy.
        let reason = format!("cannot copy its weights; set TMPDIR to a disk with space: {error}");
        Ok((model.link_inline().map_err(|_| Error::file(source, reason))?, None))
    })
}
