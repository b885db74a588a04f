//! What a figure was measured on, and the memory that this process has used.

use ortq_runtime::{Provider, Runtime};
use serde::{Deserialize, Serialize};

/// What a figure was measured on.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Environment {
    /// ortq's version.
    pub ortq: String,
    /// ONNX Runtime's version.
    pub onnxruntime: String,
    /// The operating system, as Rust names it.
    pub os: String,
    /// The processor's architecture, likewise.
    pub arch: String,
    /// Where the model ran.
    pub provider: Provider,
    /// The threads that it ran on.
    pub threads: Option<usize>,
}

impl Environment {
    pub(crate) fn new(runtime: &Runtime, provider: Provider, threads: Option<usize>) -> Self {
        Self {
            ortq: env!("CARGO_PKG_VERSION").into(),
            onnxruntime: runtime.version().to_owned(),
            os: std::env::consts::OS.into(),
            arch: std::env::consts::ARCH.into(),
            provider,
            threads,
        }
    }
}

/// The most memory that the process has had resident so far.
pub fn peak_memory_bytes() -> Option<u64> {
    own_peak_on_linux().or_else(peak_by_rusage)
}

/// On Linux the usual figure starts from the parent's peak, and this one does not.
fn own_peak_on_linux() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(size.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

#[cfg(unix)]
fn peak_by_rusage() -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};
    let unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
    u64::try_from(getrusage(UsageWho::RUSAGE_SELF).ok()?.max_rss()).ok().map(|size| size * unit)
}

#[cfg(not(unix))]
fn peak_by_rusage() -> Option<u64> {
    None
}
