//! Static MatMuls [in two terms](Layout::in_two_terms).
//!
//! Kernels leave their integer sums as they are, and the two terms' are added exactly before anything
//! is rounded. So a kernel that multiplies in 16 bits can take both terms as one integer, in half the
//! time, and still give every other kernel's bits.

use ndarray::{ArrayView2, ArrayViewMut2};

use crate::activations::{Factors, Group};
use crate::layout::{Format, Layout, SPAN, Weights};

/// What turns each column's integer sums into its result.
pub(crate) struct Scaling {
    gain: f32,
    /// What a step of the weights times one of the second term is worth.
    scales: Vec<f32>,
    /// Less 128, as the codes are taken.
    zero_points: Vec<f64>,
    biases: Vec<f32>,
}

impl Scaling {
    /// `None` for a layout of one term. Without `weights`, every result is zero.
    pub fn new(layout: &Layout, weights: Option<&Weights>) -> Option<Self> {
        let (Some(gain), Format::Static { scale, .. }) = (layout.gain, layout.format) else {
            return None;
        };
        let zeros = || vec![0.0; layout.outputs];
        let mut scaling =
            Self { gain, scales: zeros(), zero_points: vec![0.0; layout.outputs], biases: zeros() };
        if let Some(Weights { scales, zero_points, bias, .. }) = weights {
            scaling.scales = scales.iter().map(|own| own * (scale / gain)).collect();
            if layout.header.zero_points {
                scaling.zero_points =
                    zero_points.iter().map(|&code| f64::from(code) - 128.0).collect();
            }
            scaling.biases = bias.clone().unwrap_or_else(zeros);
        }
        Some(scaling)
    }
}

/// Both terms of the same rows, which have integers of two bytes, as `first * gain + second`.
/// `None` unless that fits two bytes too, and its sums with any weights four.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
#[inline(always)]
pub(crate) fn join(layout: &Layout, [first, second]: [&Group; 2]) -> Option<Group> {
    let (gain, farthest) = (layout.gain?, 128 + layout.shift().abs());
    if gain.fract() != 0.0 || (gain.abs() + 1.0) * farthest as f32 > i16::MAX.into() {
        return None;
    }
    let mut integers = vec![0; first.integers.len()];
    let terms = first.integers.as_chunks().0.iter().zip(second.integers.as_chunks().0);
    for (joined, (&first, &second)) in integers.as_chunks_mut().0.iter_mut().zip(terms) {
        *joined =
            (i16::from_le_bytes(first) * gain as i16 + i16::from_le_bytes(second)).to_le_bytes();
    }
    let mut magnitudes = vec![0u32; first.rows];
    for spans in integers.as_chunks::<2>().0.as_chunks::<SPAN>().0.chunks_exact(first.rows) {
        for (magnitude, span) in magnitudes.iter_mut().zip(spans) {
            for &integer in span {
                *magnitude += u32::from(i16::from_le_bytes(integer).unsigned_abs());
            }
        }
    }
    let join = |(first, second): (&Factors, &Factors)| {
        let correction = first.unsigned_correction.wrapping_mul(gain as i32);
        Factors {
            unsigned_correction: correction.wrapping_add(second.unsigned_correction),
            ..*second
        }
    };
    let factors = first.factors.iter().zip(&second.factors).map(join).collect();
    let fits = magnitudes.iter().all(|&magnitude| magnitude <= i32::MAX as u32 / 128);
    fits.then_some(Group { rows: first.rows, integers, factors, left_out: None })
}

/// Some columns' integer sums, as the bits of floats.
pub(crate) struct Sums<'a> {
    pub scaling: &'a Scaling,
    pub first_column: usize,
    /// For each row, the sum of its [joined](join) integers.
    pub row_sums: &'a [f64],
    /// `None` where the terms were joined.
    pub first: Option<ArrayView2<'a, f32>>,
    /// Of the second term, or of both. The results take their place.
    pub second: ArrayViewMut2<'a, f32>,
}

impl Sums<'_> {
    #[inline(always)]
    pub fn scale(mut self) {
        let Scaling { gain, scales, zero_points, biases } = self.scaling;
        let columns = self.first_column..self.first_column + self.second.ncols();
        let (scales, biases) = (&scales[columns.clone()], &biases[columns.clone()]);
        let zero_points = &zero_points[columns];
        let integer = |bits: f32| f64::from(bits.to_bits() as i32);
        for (row, &row_sum) in self.row_sums.iter().enumerate() {
            let results = self.second.row_mut(row).into_slice().unwrap_or_default();
            let results = &mut results[..scales.len()];
            // With no gain, any row of this length will do.
            let (first, gain) = match &self.first {
                Some(first) => (first.row(row).to_slice().unwrap_or_default(), f64::from(*gain)),
                None => (scales, 0.0),
            };
            let first = &first[..scales.len()];
            for column in 0..scales.len() {
                let sum = integer(first[column]).mul_add(gain, integer(results[column]));
                let sum = zero_points[column].mul_add(-row_sum, sum);
                results[column] = (sum as f32).mul_add(scales[column], biases[column]);
            }
        }
    }
}
