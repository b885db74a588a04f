//! Rewrites of the float model that leave what it computes unchanged.

pub(crate) mod apply;
pub(crate) mod bases;
pub(crate) mod choose;
mod residual_stream;
pub(crate) mod rotation;
