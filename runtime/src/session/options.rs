//! How a graph is loaded and run.

use std::path::PathBuf;

use crate::Provider;

/// How a graph is loaded and run. The default is the fastest on the processor.
#[derive(Clone, Debug, Default)]
pub struct SessionOptions {
    /// Threads to compute with; [`default_threads`](crate::default_threads) if `None` or 0.
    pub threads: Option<usize>,
    /// The device to run on.
    pub provider: Provider,
    /// For a session that shares the process with other work: idle threads sleep rather than spin,
    /// and memory is given back after each run.
    pub one_shot: bool,
    /// Run the nodes as written, with no fusion.
    pub unoptimized: bool,
    /// Leave a decoder's quantized MatMuls to ONNX Runtime's kernels, as other clients do. On x86-64
    /// and ARM64 they otherwise get ortq's. A [`Session`](crate::Session) always leaves them.
    pub stock_kernels: bool,
    /// Let ONNX Runtime map the model's own files, and not a private copy. The load is faster, but
    /// overwriting a file then corrupts the session or ends the process. Implied by `one_shot`.
    pub map_weights_in_place: bool,
    /// Where ONNX Runtime writes the time of every kernel when the session is dropped. It adds
    /// `_DATE.json` to this path.
    pub profile: Option<PathBuf>,
}
