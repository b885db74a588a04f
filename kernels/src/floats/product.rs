//! Products of small float matrices, which lie in the cache and need no packing.

use super::lanes::{Element, LANES, Lanes};

/// The most rows whose sums are kept in registers together.
pub(super) const MOST_ROWS: usize = 4;

/// `output = left x right`. Each matrix lies row after row, and `right` without gaps.
pub(super) struct Product<'a, E> {
    pub left: &'a [f32],
    pub left_stride: usize,
    pub rows: usize,
    pub right: &'a [E],
    pub columns: usize,
    pub output: &'a mut [f32],
    pub output_stride: usize,
}

impl<E: Element> Product<'_, E> {
    #[inline(always)]
    pub fn compute<L: Lanes>(&mut self) {
        if self.columns < LANES {
            return self.narrow();
        }
        for row in (0..self.rows).step_by(MOST_ROWS) {
            match self.rows - row {
                1 => self.rows::<L, 1>(row),
                2 => self.rows::<L, 2>(row),
                3 => self.rows::<L, 3>(row),
                _ => self.rows::<L, 4>(row),
            }
        }
    }

    #[inline(always)]
    fn narrow(&mut self) {
        for row in 0..self.rows {
            let sums = &mut self.output[row * self.output_stride..][..self.columns];
            sums.fill(0.0);
            let left = &self.left[row * self.left_stride..];
            for (x, right) in left.iter().zip(self.right.chunks_exact(self.columns)) {
                for (sum, &y) in sums.iter_mut().zip(right) {
                    *sum = x.mul_add(y.into(), *sum);
                }
            }
        }
    }

    #[inline(always)]
    fn rows<L: Lanes, const ROWS: usize>(&mut self, row: usize) {
        let mut column = 0;
        while column < self.columns {
            column += match (self.columns - column).div_ceil(LANES) {
                4.. if L::ARE_PLENTY || ROWS == 1 => self.block::<L, ROWS, 4>(row, column),
                3 if L::ARE_PLENTY => self.block::<L, ROWS, 3>(row, column),
                2 if L::ARE_PLENTY => self.block::<L, ROWS, 2>(row, column),
                _ => self.block::<L, ROWS, 1>(row, column),
            };
        }
    }

    /// Returns how many columns it has done.
    #[inline(always)]
    fn block<L: Lanes, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        first_row: usize,
        column: usize,
    ) -> usize {
        let inner = self.right.len() / self.columns;
        let mut left = [&self.left[..inner]; ROWS];
        for (row, left) in (first_row..).zip(&mut left) {
            *left = &self.left[row * self.left_stride..][..inner];
        }
        // The last columns overlap those before them, which come out the same again.
        let mut places = [0; VECTORS];
        for (vector, place) in places.iter_mut().enumerate() {
            *place = (column + vector * LANES).min(self.columns - LANES);
        }
        let mut sums = [[L::splat(0.0); VECTORS]; ROWS];
        for (index, right) in (0..inner).zip(self.right.chunks_exact(self.columns)) {
            let mut vectors = [L::splat(0.0); VECTORS];
            for (vector, &place) in vectors.iter_mut().zip(&places) {
                *vector = E::load(&right[place..][..LANES].as_chunks().0[0]);
            }
            for row in 0..ROWS {
                let x = L::splat(left[row][index]);
                for (sum, &vector) in sums[row].iter_mut().zip(&vectors) {
                    *sum = x.mul_add(vector, *sum);
                }
            }
        }
        for (row, sums) in (first_row..).zip(&sums) {
            let output = &mut self.output[row * self.output_stride..];
            for (sum, &place) in sums.iter().zip(&places) {
                output[place..][..LANES].copy_from_slice(&sum.to_array());
            }
        }
        VECTORS * LANES
    }
}
