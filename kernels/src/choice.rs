//! Which kernel runs.

use crate::isa::{KERNELS, REFERENCE};
use crate::kernel::{Kernel, SupportedKernel};
use crate::self_check;

/// The first of the [`supported_kernels`], unless that is the scalar reference, which is slower
/// than ONNX Runtime's own kernels.
pub fn best_kernel() -> Option<SupportedKernel> {
    KERNELS.iter().copied().find_map(checked)
}

/// Every kernel that this processor has the instructions for, and that agrees with the scalar
/// reference on a few small MatMuls. The fastest is first, and the reference last.
pub fn supported_kernels() -> impl Iterator<Item = SupportedKernel> {
    KERNELS.iter().copied().filter_map(checked).chain(SupportedKernel::new(REFERENCE))
}

pub(crate) fn checked(kernel: &'static dyn Kernel) -> Option<SupportedKernel> {
    let reference = SupportedKernel::new(REFERENCE)?;
    SupportedKernel::new(kernel).filter(|&kernel| self_check::agrees(kernel, reference))
}
