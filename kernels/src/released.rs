//! The names of version 0.1.0.

use std::io;

use crate::choice::best_kernel;
use crate::layout::Layout;
use crate::matmuls::MatMuls;

/// The earlier name of [`MatMuls`].
pub type Products = MatMuls;

impl MatMuls {
    /// Whether [`best_kernel`] has one for this processor.
    pub fn are_supported() -> bool {
        best_kernel().is_some()
    }

    /// [`MatMuls::with_kernel`] on the [`best_kernel`], or [`io::ErrorKind::Unsupported`].
    pub fn new(layouts: &[Layout]) -> io::Result<Self> {
        Self::with_kernel(best_kernel().ok_or(io::ErrorKind::Unsupported)?, layouts)
    }
}
