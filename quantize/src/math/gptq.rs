//! GPTQ (Frantar et al., arXiv:2210.17323): rounds row by row, and makes up for each row's error in
//! the rows still to come.
//!
//! The Hessian is the activations' second moments. With `H = UᵀU`, the output error of weight
//! errors `e` is `|U e|²`. Going from the last row up, row `k` zeroes its term if rounded from
//! `w[k] + Σ U[k,j] e[j] / U[k,k]` over `j > k`. That equals GPTQ's update, and needs no inverse.

use std::ops::Range;

use ndarray::{Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis, Zip, s};
use ortq_linalg::{Ldl, add_product};

use super::arrays::{selected_rows, typical};
use super::grid::Grid;
use super::scale_search::{Cost, search};

/// Added to the diagonal, as shares of its typical entry, until it factors.
const DAMPINGS: [f32; 6] = [0.01, 0.1, 1.0, 10.0, 1e3, 1e5];
/// Below this many rows, plain loops beat a matrix product.
const FEWEST_FOR_MATMUL: usize = 8;

/// The order in which rows are rounded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Order {
    /// Whether the rows with the most active inputs go first.
    pub act_order: bool,
    /// Keeps each block of this many rows together, so that its scales can be searched for once
    /// the blocks before it have moved its weights.
    pub block: Option<usize>,
}

/// A site's factored Hessian, which serves all of its layers at every precision.
pub(crate) struct Gptq {
    /// The rows, of which the last is rounded first.
    order: Vec<usize>,
    /// Where each block lies in that order; empty unless blocks were kept together.
    blocks: Vec<Range<usize>>,
    /// The shares `U[k,j] / U[k,k]` and the pivots `U[k,k]²`, in that order.
    hessian: Ldl,
    /// Whether it took more damping than was planned.
    pub was_singular: bool,
}

impl Order {
    /// The rows from last to first, and where the blocks lie among them.
    fn arrange(self, activity: ArrayView1<f32>) -> (Vec<usize>, Vec<Range<usize>>) {
        let rows: Vec<usize> = (0..activity.len()).collect();
        let length = self.block.unwrap_or(rows.len()).max(1);
        let mut blocks: Vec<Vec<usize>> =
            rows.chunks(length).rev().map(|block| block.iter().rev().copied().collect()).collect();
        if self.act_order {
            let peak = |block: &[usize]| block.last().map_or(0.0, |row| activity[*row]);
            for block in &mut blocks {
                block.sort_by(|&a, &b| activity[a].total_cmp(&activity[b]));
            }
            blocks.sort_by(|a, b| peak(a).total_cmp(&peak(b)));
        }
        let places = blocks.iter().filter(|_| self.block.is_some()).scan(0, |end, block| {
            *end += block.len();
            Some(*end - block.len()..*end)
        });
        (blocks.concat(), places.collect())
    }
}

impl Gptq {
    /// Reads the lower triangle of `hessian`. With `scarce` data it is trusted less.
    pub(crate) fn new(hessian: ArrayView2<f32>, order: Order, scarce: bool) -> Option<Self> {
        let (order, blocks) = order.arrange(hessian.diag());
        // Undamped, quiet channels would be wrecked to make up for a very loud one's error.
        let scale = typical(hessian.diag()).max(hessian.diag().mean().unwrap_or(0.0) / 10.0);
        let mut attempts = DAMPINGS.iter().skip(usize::from(scarce)).enumerate();
        let (attempt, mut factored) = attempts.find_map(|(attempt, damping)| {
            let mut damped = reordered(hessian, &order, scale);
            damped.diag_mut().mapv_inplace(|entry| entry + damping);
            Some((attempt, Ldl::new(damped)?))
        })?;
        factored.pivots *= scale;
        Some(Self { order, blocks, hessian: factored, was_singular: attempt > 0 })
    }

    /// With under two tokens a channel, second moments are too noisy to lean on.
    pub(crate) fn is_scarce(tokens: u64, channels: usize) -> bool {
        tokens < 2 * channels as u64
    }

    /// `H⁻¹ right`, for the damped Hessian.
    pub(crate) fn solve(&self, right: ArrayView2<f32>) -> Array2<f32> {
        let work = self.hessian.solve(selected_rows(right, &self.order));
        let mut solved = Array2::zeros(right.dim());
        for (row, values) in self.order.iter().zip(work.rows()) {
            solved.row_mut(*row).assign(&values);
        }
        solved
    }

    /// Whether [`Self::round`] can search for scales.
    pub(crate) fn keeps_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// If it `searches`, it sets the scales of `grid`, whose blocks must be those that it keeps.
    pub(crate) fn round(
        &self,
        weights: ArrayView2<f32>,
        grid: &mut Grid,
        searches: bool,
        codes: &mut Array2<u8>,
    ) {
        let mut work = selected_rows(weights, &self.order);
        let whole = 0..self.order.len();
        let parts = if searches { &self.blocks[..] } else { std::slice::from_ref(&whole) };
        for Range { start, end } in parts.iter().rev().cloned() {
            let (mut targets, errors) = work.multi_slice_mut((s![start..end, ..], s![end.., ..]));
            add_product(
                targets.view_mut(),
                self.hessian.upper.slice(s![start..end, end..]),
                errors.view(),
            );
            if searches {
                self.search_block(start, weights, targets.to_owned(), grid);
            }
            self.round_rows(start, targets, &mut |row, mut values| {
                grid.round_row(row, values.view_mut(), codes.row_mut(row));
                values
                    .zip_mut_with(&weights.row(row), |rounded, exact| *rounded = exact - *rounded);
            });
        }
    }

    /// Searches on the weights that the block would take if it needed no rounding.
    fn search_block(
        &self,
        first: usize,
        weights: ArrayView2<f32>,
        mut targets: Array2<f32>,
        grid: &mut Grid,
    ) {
        let place = first..first + targets.nrows();
        self.round_rows(first, targets.view_mut(), &mut |row, mut values| {
            values.zip_mut_with(&weights.row(row), |moved, exact| *moved = exact - *moved);
        });
        let moved = selected_rows(weights, &self.order[place.clone()]) - targets;
        let cost = Cost {
            importance: self.hessian.pivots.slice(s![place.clone()]),
            shares: Some(self.hessian.upper.slice(s![place.clone(), place])),
        };
        search(grid, self.order[first], moved.view(), cost);
    }

    /// Turns each row of `work`, which begins at position `first`, from its target into its error.
    fn round_rows(
        &self,
        first: usize,
        mut work: ArrayViewMut2<f32>,
        round: &mut dyn FnMut(usize, ndarray::ArrayViewMut1<f32>),
    ) {
        let count = work.nrows();
        if count > FEWEST_FOR_MATMUL {
            let middle = first + count / 2;
            let (mut later, mut sooner) = work.split_at(Axis(0), count / 2);
            self.round_rows(middle, sooner.view_mut(), round);
            add_product(
                later.view_mut(),
                self.hessian.upper.slice(s![first..middle, middle..first + count]),
                sooner.view(),
            );
            return self.round_rows(first, later, round);
        }
        for index in (0..count).rev() {
            let (mut later, mut rest) = work.view_mut().split_at(Axis(0), index);
            round(self.order[first + index], rest.row_mut(0));
            for (offset, mut row) in later.rows_mut().into_iter().enumerate() {
                row.scaled_add(self.hessian.upper[(first + offset, first + index)], &rest.row(0));
            }
        }
    }
}

/// The symmetric matrix with this `lower` triangle, over `scale`, its rows and columns in `order`.
/// Only the upper triangle is final.
fn reordered(lower: ArrayView2<f32>, order: &[usize], scale: f32) -> Array2<f32> {
    const TILE: usize = 32;
    // Reading `lower` by rows puts each entry on one side of the diagonal or the other.
    let mut out = Array2::zeros(lower.dim());
    Zip::from(out.rows_mut()).and(order).par_for_each(|mut row, &own| {
        let source = lower.row(own);
        for (entry, &other) in row.iter_mut().zip(order) {
            let value = source[other] / scale;
            *entry = if other <= own { value } else { 0.0 };
        }
    });
    for top in (0..order.len()).step_by(TILE) {
        for column in top..order.len() {
            for row in top..column.min(top + TILE) {
                out[(row, column)] += out[(column, row)];
            }
        }
    }
    out
}
