//! Tiny seeded models for the other crates' tests, written in the form that real checkpoints have.
//!
//! ```no_run
//! use ortq_testing::{Family, TinyModel};
//!
//! let model = TinyModel { family: Family::Gemma, spikes: true, ..TinyModel::default() };
//! let graph_file = model.write_onnx("tiny-gemma");
//! ```

#![warn(missing_docs)]
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test's helpers fail by panicking")]

mod architecture;
mod encoder;
pub mod http;
mod model;
mod tokenizer;
mod weights;

pub use crate::architecture::Architecture;
pub use crate::encoder::{Head, TinyEncoder};
pub use crate::model::{Family, TinyModel};
pub use crate::tokenizer::{END_OF_TEXT, END_OF_TURN, VOCABULARY};
pub use crate::weights::Weights;
