//! Released names for what `ortq_folder` now does.

use std::path::Path;

pub use ortq_folder::{is_companion, weights_file};

use crate::error::Result;

/// [`ortq_folder::weight_shards`], with this crate's error.
pub fn weight_shards(path: &Path) -> Result<Vec<String>> {
    Ok(ortq_folder::weight_shards(path)?)
}
