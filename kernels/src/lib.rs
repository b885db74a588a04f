//! MatMuls of float activations with quantized weights, with a kernel for each instruction set.
//!
//! Decoding reads each weight once a token, so it can go no faster than memory. These kernels come
//! close to that, by laying the weights out in the order they are read. They do the arithmetic of
//! ONNX Runtime's MatMulIntegerToFloat and MatMulNBits. No sum in them can saturate, and all give
//! the same bits as the scalar reference, which runs on every architecture.
//!
//! Choose a kernel with [`best_kernel`], describe each MatMul with a [`Layout`], and store its
//! [`Weights`] in [`MatMuls`], which then multiplies by them. A [`program`] does whole layers: those
//! MatMuls, with the norms, activations and attention between them.

#![warn(missing_docs)]

mod activations;
mod choice;
mod floats;
mod isa;
mod kernel;
mod layout;
mod matmuls;
mod packing;
mod prefetch;
pub mod program;
mod released;
mod rounded;
mod self_check;
mod team;
mod two_terms;

pub use choice::{best_kernel, supported_kernels};
pub use kernel::SupportedKernel;
pub use layout::{Format, Header, Layout, Weights};
pub use matmuls::MatMuls;
pub use released::Products;
pub use team::{OneThread, Parallel};

#[cfg(test)]
mod tests;
