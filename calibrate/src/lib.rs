//! Sample data sets and collect per-channel statistics.
//!
//! The model runs block by block over all samples, with the values between blocks kept in memory
//! up to a budget and on disk past it. Beside that, memory holds one block's weights, however large
//! the model or the data. This crate measures, and never picks a scale.

#![warn(missing_docs)]

mod blocks;
mod channels;
mod data_error;
mod error;
mod hidden;
mod idle;
mod memory;
mod reference;
mod released;
mod replay;
mod runs;
mod samples;
mod source;
mod statistics;
mod stored;
mod workspace;

pub use blocks::{Block, block_ends, cut_blocks, cut_blocks_observing};
pub use channels::ChannelFigures;
pub use data_error::DataError;
pub use error::{Error, Result};
pub use hidden::Hidden;
pub use memory::activation_memory;
pub use ortq_runtime::release_freed_memory;
pub use reference::{ReferenceLogits, ReferencePass, reference_logits};
pub use released::*;
pub use replay::BlockRunner;
pub use samples::{
    CalibrationSettings, Drawn, GateText, SourceWindows, draw, draw_texts, draw_unseen, draw_until,
    random_starts, rare_inputs, scoring_texts, scoring_windows,
};
pub use source::Source;
pub use statistics::Statistics;
pub use workspace::Workspace;
