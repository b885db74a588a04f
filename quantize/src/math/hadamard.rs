//! The online Hadamard transform (QuaRot, Ashkboos et al., arXiv:2404.00456): a rotation that cannot
//! be folded into the layer before it, and so must be cheap enough to run on every token.
//!
//! The channels are laid out as blocks, mixed within each block and then across neighbouring
//! blocks. That is one orthogonal transform `within x across` wide, for `within + across`
//! multiplications a channel.

use ndarray::{Array2, ArrayView2, Axis};
use ortq_linalg::{add_product, flat_orthogonal, product};

const WIDEST_FACTOR: usize = 64;
const NARROWEST_BLOCK: usize = 8;

#[derive(Clone)]
pub(crate) struct OnlineHadamard {
    /// The channels in a block.
    pub block: usize,
    /// Both are symmetric, so the transform is its own inverse.
    pub within: Option<Array2<f32>>,
    pub across: Option<Array2<f32>>,
    /// Set where `across` was fitted to a site, and so is not: its inverse, transposed.
    pub across_weights: Option<Array2<f32>>,
}

impl OnlineHadamard {
    /// The widest transform up to `widest` that divides the channels, in its cheapest form.
    pub(crate) fn new(channels: usize, widest: usize) -> Option<Self> {
        let blocks = (NARROWEST_BLOCK..=WIDEST_FACTOR)
            .flat_map(|within| (1..=WIDEST_FACTOR).map(move |across| (within, across)));
        let (within, across) = blocks
            .filter(|(within, across)| {
                within * across <= widest && channels.is_multiple_of(within * across)
            })
            // A second MatMul is worth its node only where one cannot be as wide.
            .max_by_key(|&(within, across)| {
                (within * across, across == 1, usize::MAX - within - across, within)
            })?;
        Some(Self {
            block: within,
            within: Some(flat_orthogonal(within)),
            across: (across > 1).then(|| flat_orthogonal(across)),
            across_weights: None,
        })
    }

    /// Mixes only across heads, for channels that are already mixed within each.
    pub(crate) fn across_heads(channels: usize, head_size: usize) -> Option<Self> {
        let heads =
            channels.checked_div(head_size).filter(|heads| heads * head_size == channels)?;
        let across = (2..=WIDEST_FACTOR).rfind(|across| heads.is_multiple_of(*across))?;
        let across = Some(flat_orthogonal(across));
        Some(Self { block: head_size, within: None, across, across_weights: None })
    }

    pub(crate) fn width(&self) -> usize {
        self.block * self.across.as_ref().map_or(1, Array2::nrows)
    }

    /// Mixes the channels of each row.
    pub(crate) fn apply(&self, rows: ArrayView2<f32>) -> Array2<f32> {
        self.mix(rows, self.across.as_ref())
    }

    /// The matching change to weights, given a row for each of their columns.
    pub(crate) fn apply_to_weights(&self, columns: ArrayView2<f32>) -> Array2<f32> {
        self.mix(columns, self.across_weights.as_ref().or(self.across.as_ref()))
    }

    fn mix(&self, rows: ArrayView2<f32>, across: Option<&Array2<f32>>) -> Array2<f32> {
        let mut mixed = regrouped(rows, (rows.len() / self.block, self.block));
        if let Some(within) = &self.within {
            mixed = product(mixed.view(), within.view()).into();
        }
        if let Some(across) = across {
            let mut twice = Array2::zeros(mixed.dim());
            let groups = mixed.axis_chunks_iter(Axis(0), across.nrows());
            for (out, group) in twice.axis_chunks_iter_mut(Axis(0), across.nrows()).zip(groups) {
                add_product(out, across.view(), group);
            }
            mixed = twice.into();
        }
        // Cannot fail: each step gives as many elements, in reading order.
        mixed.into_owned().into_shape_clone(rows.dim()).unwrap_or_default()
    }
}

/// The same elements in reading order, under a shape that holds as many.
fn regrouped(
    matrix: ArrayView2<'_, f32>,
    shape: (usize, usize),
) -> ndarray::CowArray<'_, f32, ndarray::Ix2> {
    match matrix.into_shape_with_order(shape) {
        Ok(view) if matrix.is_standard_layout() => view.into(),
        _ => {
            let mut elements = matrix.iter().copied();
            Array2::from_shape_simple_fn(shape, || elements.next().unwrap_or_default()).into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::math::testing::{energy, noise};

    #[test]
    fn an_outlier_is_shared_by_the_whole_width_and_comes_back() {
        for (channels, widest, width) in
            [(1536, 4096, 1536), (1536, 64, 64), (11008, 4096, 2752), (48, 4096, 48)]
        {
            let hadamard = OnlineHadamard::new(channels, widest).unwrap();
            assert_eq!(hadamard.width(), width);
            let mut outlier = Array2::zeros((1, channels));
            outlier[(0, 5)] = 1.0;
            assert!(hadamard.apply(outlier.view()).iter().all(|x| x * x <= 4.01 / width as f32));

            let rows = noise(3, channels, 1);
            let back = hadamard.apply(hadamard.apply(rows.view()).view());
            assert!(energy(&(back - &rows)) < 1e-9 * energy(&rows));
        }
    }

    #[test]
    fn one_loud_head_is_shared_by_all_and_comes_back() {
        let hadamard = OnlineHadamard::across_heads(9 * 4, 4).unwrap();
        let rows = Array2::from_shape_fn((2, 36), |(_, channel)| f32::from(channel / 4 == 7));
        let mixed = hadamard.apply(rows.view());
        assert!(mixed.iter().all(|x| x * x <= 2.01 / 9.0));
        assert!(energy(&(hadamard.apply(mixed.view()) - &rows)) < 1e-9);
        assert!(OnlineHadamard::across_heads(64, 64).is_none());
    }

    #[test]
    fn a_prime_number_of_channels_declines() {
        assert!(OnlineHadamard::new(1531, 4096).is_none());
    }
}
