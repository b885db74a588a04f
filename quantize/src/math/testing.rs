//! Arrays for the tests.

use ndarray::Array2;
use rand::{RngExt, SeedableRng};

use super::rounding::Rounded;

/// Roughly normal values of unit variance.
pub(crate) fn noise(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    Array2::from_shape_simple_fn((rows, columns), || {
        (0..3).map(|_| random.random_range(-1.0..1.0)).sum()
    })
}

pub(crate) fn energy(matrix: &Array2<f32>) -> f32 {
    matrix.iter().map(|x| x * x).sum()
}

/// The entry of `per_block` that a weight has.
pub(crate) fn at<T: Copy>(
    rounded: &Rounded,
    per_block: &Array2<T>,
    (row, column): (usize, usize),
) -> T {
    per_block[(rounded.format.block.map_or(0, |block| row / block), column)]
}
