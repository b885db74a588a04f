//! Floats that begin on a cache line, since a vector that straddles two takes two loads.

use std::ops::Deref;
use std::sync::Arc;

use super::lanes::LANES;

/// Where the first cache line begins in a buffer.
fn aligned_start(floats: &[f32]) -> usize {
    floats.as_ptr().align_offset(LANES * size_of::<f32>()).min(LANES)
}

/// As many floats of a buffer, which is replaced if it is too short.
pub(crate) fn aligned(floats: &mut Vec<f32>, length: usize) -> &mut [f32] {
    if floats.len() < length + LANES {
        *floats = vec![0.0; length + LANES];
    }
    let start = aligned_start(floats);
    &mut floats[start..][..length]
}

/// A vector or matrix that a step reads. Cloning shares it.
#[derive(Clone, Debug)]
pub struct Constants(Arc<Vec<f32>>);

impl From<Vec<f32>> for Constants {
    fn from(values: Vec<f32>) -> Self {
        let mut floats = Vec::new();
        aligned(&mut floats, values.len()).copy_from_slice(&values);
        Self(Arc::new(floats))
    }
}

impl Deref for Constants {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.0[aligned_start(&self.0)..][..self.0.len() - LANES]
    }
}
