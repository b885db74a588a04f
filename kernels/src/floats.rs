//! The float arithmetic between MatMuls, written once and compiled for each width of register.
//!
//! Sums are taken in one fixed order, so every width gives the same bits.

#![allow(unsafe_code)]

pub(crate) mod attention;
pub(crate) mod bidirectional;
pub(crate) mod constants;
mod functions;
pub(crate) mod hadamard;
mod lanes;
mod product;
pub(crate) mod row;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::panic::RefUnwindSafe;

use attention::Head;
pub(crate) use lanes::LANES;
use row::RowWork;

/// The entry points for one width of register.
pub(crate) trait Floats: Sync + RefUnwindSafe {
    /// [`row::compute`].
    ///
    /// # Safety
    /// The processor must have these registers.
    unsafe fn compute(&self, work: RowWork, output: &mut [f32]);

    /// [`attention::attend`].
    ///
    /// # Safety
    /// The processor must have these registers.
    unsafe fn attend(&self, head: &Head, span: usize, partials: &mut [f32]);
}

/// Plain arrays, which the compiler puts in whatever registers every processor of the target has.
pub(crate) struct Portable;

impl Floats for Portable {
    unsafe fn compute(&self, work: RowWork, output: &mut [f32]) {
        row::compute::<[f32; LANES]>(work, output);
    }

    unsafe fn attend(&self, head: &Head, span: usize, partials: &mut [f32]) {
        attention::attend::<[f32; LANES]>(head, span, partials);
    }
}
