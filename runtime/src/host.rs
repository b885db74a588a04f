//! The defaults that come from this machine and its environment.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

/// The threads to compute with where none are asked for: one for each logical core that this
/// process may use, within its container's limit.
pub fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Where ortq keeps what it can make or download again: `ORTQ_CACHE`, else `ortq` in the user's
/// cache folder. `None` if the user has none. The folder need not exist yet.
pub fn cache_folder() -> Option<PathBuf> {
    variable("ORTQ_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("ortq")))
}

/// An empty variable counts as not set.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
