//! Orthogonal matrices whose entries are all of about one size, so that they share an outlier in one
//! channel evenly among all of them.

use std::f64::consts::TAU;

use ndarray::{Array1, Array2, Axis};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A normalized Hadamard matrix, extended to any size: Hadamard's for the power of two in `size`,
/// times Hartley's for the odd rest. It is symmetric and orthogonal, and *flat*: no entry
/// exceeds `sqrt(2 / size)`.
pub fn flat_orthogonal(size: usize) -> Array2<f32> {
    let binary = 1 << size.max(1).trailing_zeros();
    let odd = size.max(1) / binary;
    let wave = |step: usize| {
        let (sine, cosine) = (TAU * step as f64 / odd as f64).sin_cos();
        ((sine + cosine) / (size as f64).sqrt()) as f32
    };
    let hartley: Vec<f32> = (0..odd).map(wave).collect();
    Array2::from_shape_fn((size, size), |(i, j)| {
        let entry = hartley[(i / binary) * (j / binary) % odd];
        if ((i % binary) & (j % binary)).count_ones().is_multiple_of(2) { entry } else { -entry }
    })
}

/// A randomized Hadamard matrix: [`flat_orthogonal`] with a seeded sign for each row, so that no
/// regular pattern maps back to an outlier.
pub fn seeded_rotation(size: usize, seed: u64) -> Array2<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut rotation = flat_orthogonal(size);
    for mut row in rotation.rows_mut() {
        row *= if random.random() { 1.0 } else { -1.0 };
    }
    rotation
}

/// Reflects a rotation so that it maps the constant vector to itself. It then commutes with taking
/// out the mean, and so passes through LayerNorm as it does through RMSNorm.
pub fn keep_constant_direction(rotation: Array2<f32>) -> Array2<f32> {
    let normal: Array1<f32> = rotation.sum_axis(Axis(0)) - 1.0;
    let length = normal.dot(&normal);
    if length < 1e-6 {
        return rotation;
    }
    let along = rotation.dot(&normal) * (2.0 / length);
    rotation - &along.insert_axis(Axis(1)) * &normal
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_orthogonal(matrix: &Array2<f32>) -> bool {
        (matrix.dot(&matrix.t()) - Array2::<f32>::eye(matrix.nrows()))
            .iter()
            .all(|x| x.abs() < 1e-5)
    }

    #[test]
    fn every_size_has_a_flat_rotation() {
        for size in 1..=72 {
            let rotation = seeded_rotation(size, 3);
            assert!(is_orthogonal(&rotation), "size {size}");
            assert!(rotation.iter().all(|x| x * x <= 2.001 / size as f32), "size {size}");

            let kept = keep_constant_direction(rotation);
            assert!(is_orthogonal(&kept), "size {size}");
            assert!(
                kept.sum_axis(Axis(0)).iter().all(|sum| (sum - 1.0).abs() < 1e-4),
                "size {size}"
            );
        }
    }
}
