//! One head of an encoder's attention, in which every token of a text sees every other.
//!
//! Padding round the text takes no part in any sum, so a text's result has the same bits in any batch.

use ndarray::{ArrayView2, ArrayViewMut2};

use super::attention::exponentiate;
use super::lanes::{LANES, Lanes};
use super::product::{MOST_ROWS, Product};

/// Queries whose scores are held together.
const BLOCK: usize = 2 * MOST_ROWS;

/// One head of one sequence. Each array has a row for a token, and its rows have no gaps.
pub(crate) struct WholeHead<'a> {
    pub queries: ArrayView2<'a, f32>,
    /// From the first token that is not padding to the last, as are the next two.
    pub keys: ArrayView2<'a, f32>,
    pub values: ArrayView2<'a, f32>,
    /// Zero for padding among them.
    pub mask: &'a [i32],
    /// Added to the scores: a row for each query, and a column for each key.
    pub bias: Option<ArrayView2<'a, f32>>,
    pub scale: f32,
    pub output: ArrayViewMut2<'a, f32>,
}

impl WholeHead<'_> {
    /// The floats that [`Self::attend`] needs to work in.
    pub fn scratch_length(&self) -> usize {
        let (size, keys) = (self.queries.ncols(), self.keys.nrows().next_multiple_of(LANES));
        (2 * size + BLOCK + 1) * keys + 2 * BLOCK * size
    }

    #[inline(always)]
    pub(super) fn attend<L: Lanes>(&mut self, scratch: &mut [f32]) {
        let (size, count) = (self.queries.ncols(), self.keys.nrows());
        let padded = count.next_multiple_of(LANES);
        let (keys, rest) = scratch.split_at_mut(size * padded);
        let (values, rest) = rest.split_at_mut(size * padded);
        let (hidden, rest) = rest.split_at_mut(padded);
        let (scores, rest) = rest.split_at_mut(BLOCK * padded);
        let (queries, sums) = rest.split_at_mut(BLOCK * size);
        self.pack(keys, values, hidden);

        for first in (0..self.queries.nrows()).step_by(BLOCK) {
            let rows = BLOCK.min(self.queries.nrows() - first);
            for (row, scaled) in (first..first + rows).zip(queries.chunks_exact_mut(size)) {
                for (scaled, x) in scaled.iter_mut().zip(line(self.queries, row)) {
                    *scaled = x * self.scale;
                }
            }
            let (left, right, output) = (&*queries, &*keys, &mut *scores);
            Product {
                left,
                left_stride: size,
                rows,
                right,
                columns: padded,
                output,
                output_stride: padded,
            }
            .compute::<L>();
            let mut totals = [0.0; BLOCK];
            for (row, scores) in scores.chunks_exact_mut(padded).take(rows).enumerate() {
                let bias = match self.bias {
                    Some(bias) => line(bias, first + row),
                    None => &[],
                };
                totals[row] = weigh::<L>(scores, hidden, bias);
            }
            let (left, right, output) = (&*scores, &values[..count * size], &mut *sums);
            Product {
                left,
                left_stride: padded,
                rows,
                right,
                columns: size,
                output,
                output_stride: size,
            }
            .compute::<L>();
            for (row, sums) in sums.chunks_exact(size).take(rows).enumerate() {
                let factor = 1.0 / totals[row];
                let output = self.output.row_mut(first + row).into_slice().unwrap_or_default();
                for (y, sum) in output.iter_mut().zip(sums) {
                    *y = sum * factor;
                }
            }
        }
    }

    /// Keys with a row for each channel, values side by side, and what hides padding from the scores.
    #[inline(always)]
    fn pack(&self, keys: &mut [f32], values: &mut [f32], hidden: &mut [f32]) {
        let (size, count) = (self.queries.ncols(), self.keys.nrows());
        for token in 0..count {
            for (channel, key) in keys.chunks_exact_mut(hidden.len()).zip(line(self.keys, token)) {
                channel[token] = *key;
            }
            values[token * size..][..size].copy_from_slice(line(self.values, token));
            hidden[token] = if self.mask[token] == 0 { f32::NEG_INFINITY } else { 0.0 };
        }
        for channel in keys.chunks_exact_mut(hidden.len()) {
            channel[count..].fill(0.0);
        }
        hidden[count..].fill(f32::NEG_INFINITY);
    }
}

#[inline(always)]
fn line<'a>(array: ArrayView2<'a, f32>, row: usize) -> &'a [f32] {
    array.index_axis_move(ndarray::Axis(0), row).to_slice().unwrap_or_default()
}

/// Turns scores into weights that are not yet divided by their sum, and gives that sum.
#[inline(always)]
fn weigh<L: Lanes>(scores: &mut [f32], hidden: &[f32], bias: &[f32]) -> f32 {
    for (score, bias) in scores.iter_mut().zip(bias) {
        *score += bias;
    }
    let mut greatest = L::splat(f32::MIN);
    for (scores, hidden) in scores.as_chunks_mut().0.iter_mut().zip(hidden.as_chunks().0) {
        let seen = L::load(scores).add(L::load(hidden));
        (*scores, greatest) = (seen.to_array(), seen.max(greatest));
    }
    exponentiate::<L>(scores, greatest)[1]
}
