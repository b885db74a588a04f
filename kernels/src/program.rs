//! Whole layers of a model as one list of steps, which threads go through together.
//!
//! A [`Program`] works on *rows*, each the channels of one token. All that a token needs at once
//! lies side by side in one row of a [`Workspace`], so nothing between two steps is allocated, and
//! the small steps between two MatMuls are done on a token while it is in the cache. A token's
//! results have the same bits whatever the kernel, the threads, and the tokens that pass with it.

mod attention;
mod bidirectional;
mod builder;
mod pass;
mod run;
mod step;

pub use crate::floats::constants::Constants;
pub use crate::floats::row::{Arithmetic, Function, RowOperation};
pub use attention::{Attention, Cache, CacheData};
pub use bidirectional::{Bidirectional, Sight};
pub use builder::Builder;
pub use pass::{Angles, Pass};
pub use run::Workspace;
pub use step::{Operation, Program, Row};

#[cfg(test)]
mod tests;
