//! The seam between instruction sets and everything that they share.

#![allow(unsafe_code)]

use std::fmt;
use std::panic::RefUnwindSafe;

use ndarray::ArrayViewMut2;

use crate::activations::{Group, Rows};
use crate::floats::attention::Head;
use crate::floats::row::RowWork;
use crate::floats::{Floats, Portable};
use crate::layout::{Layout, TILE};
use crate::packing::Tiles;

/// How weights are packed and multiplied on one instruction set.
///
/// The order of the codes and the width of the activations are the kernel's own, but its results
/// must have the same bits as the scalar reference's.
pub(crate) trait Kernel: Sync + RefUnwindSafe {
    /// Lower case, with hyphens.
    fn name(&self) -> &'static str;

    /// Whether this processor has every instruction that `round` and `multiply` use.
    fn is_supported(&self) -> bool;

    /// The most rows that pass over the weights together: 1, 2, 4 or 8.
    fn group_rows(&self) -> usize;

    /// Writes one block of one tile in the order that `multiply` reads. `codes` has a row for each
    /// input; `packed` has a byte for each code, or half of one for 4-bit weights.
    fn pack(&self, layout: &Layout, codes: &[[u8; TILE]], packed: &mut [u8]);

    /// What `round` must know of one block's `codes` to keep this kernel's sums from overflowing.
    ///
    /// # Safety
    /// [`Kernel::is_supported`] must hold.
    unsafe fn weight_bound(&self, _layout: &Layout, _codes: &[[u8; TILE]]) -> i32 {
        0
    }

    /// Calls [`Rows::round`], which is thereby compiled for this instruction set.
    ///
    /// # Safety
    /// [`Kernel::is_supported`] must hold.
    unsafe fn round(&self, rows: Rows) -> Group;

    /// Calls [`two_terms::join`](crate::two_terms::join), if `round` gives integers of two bytes.
    ///
    /// # Safety
    /// [`Kernel::is_supported`] must hold.
    unsafe fn join(&self, _layout: &Layout, _terms: [&Group; 2]) -> Option<Group> {
        None
    }

    /// Fills `output`, which has the rows of all the `groups` and the columns of the `tiles`. For a
    /// layout in two terms, each float is the bits of an integer sum.
    ///
    /// # Safety
    /// [`Kernel::is_supported`] must hold.
    unsafe fn multiply(&self, tiles: Tiles, groups: &[Group], output: ArrayViewMut2<f32>);

    /// The arithmetic between MatMuls, in registers that [`Kernel::is_supported`] covers.
    fn floats(&self) -> &'static dyn Floats {
        &Portable
    }
}

/// A kernel whose instructions this processor has been found to have.
#[derive(Clone, Copy)]
pub struct SupportedKernel(&'static dyn Kernel);

impl SupportedKernel {
    pub(crate) fn new(kernel: &'static dyn Kernel) -> Option<Self> {
        kernel.is_supported().then_some(Self(kernel))
    }

    /// Its instruction set, such as `avx2`, or `scalar` for the reference.
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    pub(crate) fn group_rows(self) -> usize {
        self.0.group_rows()
    }

    pub(crate) fn pack(self, layout: &Layout, codes: &[[u8; TILE]], packed: &mut [u8]) {
        self.0.pack(layout, codes, packed);
    }

    pub(crate) fn weight_bound(self, layout: &Layout, codes: &[[u8; TILE]]) -> i32 {
        // SAFETY: `new` has checked the processor.
        unsafe { self.0.weight_bound(layout, codes) }
    }

    pub(crate) fn round(self, rows: Rows) -> Group {
        // SAFETY: `new` has checked the processor.
        unsafe { self.0.round(rows) }
    }

    pub(crate) fn join(self, layout: &Layout, terms: [&Group; 2]) -> Option<Group> {
        // SAFETY: `new` has checked the processor.
        unsafe { self.0.join(layout, terms) }
    }

    pub(crate) fn multiply(self, tiles: Tiles, groups: &[Group], output: ArrayViewMut2<f32>) {
        // SAFETY: `new` has checked the processor.
        unsafe { self.0.multiply(tiles, groups, output) }
    }

    pub(crate) fn compute(self, work: RowWork, output: &mut [f32]) {
        // SAFETY: `new` has checked the processor.
        unsafe { self.0.floats().compute(work, output) }
    }

    pub(crate) fn attend(self, head: &Head, span: usize, partials: &mut [f32]) {
        // SAFETY: `new` has checked the processor.
        unsafe { self.0.floats().attend(head, span, partials) }
    }
}

impl fmt::Debug for SupportedKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
