//! Items of version 0.1.0 that have moved, under the paths that they had.

pub use ortq_runtime::mean_kl;
