//! Searches for the scale and zero point with which a block of weights rounds best.
//!
//! Clipping makes the steps finer, and among 32 weights chance counts for as much: some grids happen
//! to lie near them. That gain is lost if the weights move afterwards, so under GPTQ each grid is
//! tried with GPTQ's own updates.

use std::array::from_fn;

use ndarray::{ArrayView1, ArrayView2, Axis};

use super::grid::{Grid, Lean, code};

/// The shares of a block's full range that are tried go down from the first in even steps.
const WIDEST: f32 = 1.04;
const STEP: f32 = 0.0125;
const SHARES: u8 = 24;
/// Columns that are searched side by side, in registers.
const LANES: usize = 16;

type Lanes = [f32; LANES];

/// What a block's rounding errors cost.
#[derive(Clone, Copy)]
pub(crate) struct Cost<'a> {
    /// The weight of each row's squared error.
    pub importance: ArrayView1<'a, f32>,
    /// Under GPTQ, how much of a later row's error each row takes on.
    pub shares: Option<ArrayView2<'a, f32>>,
}

/// Sets the scales and zeros of the block that has row `row`, and whose weights are `rows`.
pub(crate) fn search(grid: &mut Grid, row: usize, rows: ArrayView2<f32>, cost: Cost) {
    let importance = cost.importance.to_vec();
    let later =
        |at: usize| cost.shares.map(|all| all.row(at).iter().skip(at + 1).copied().collect());
    let shares: Vec<Vec<f32>> = (0..rows.nrows()).map(|at| later(at).unwrap_or_default()).collect();
    let mut errors = vec![[0.0; LANES]; rows.nrows()];
    let searched = (0..SHARES).map(|step| WIDEST - STEP * f32::from(step));
    let tries = searched.flat_map(|share| [(share, Lean::Down), (share, Lean::Up)]);
    let (form, block) = (grid.form, grid.block_of(row));
    let tries = tries.filter(|(_, lean)| form.can_lean() || *lean == Lean::Down);
    let tries: Vec<_> = [(1.0, Lean::Neither)].into_iter().chain(tries).collect();

    for (index, part) in rows.axis_chunks_iter(Axis(1), LANES).enumerate() {
        let padded = |row: ArrayView1<f32>| from_fn(|lane| row.get(lane).copied().unwrap_or(0.0));
        let weights: Vec<Lanes> = part.rows().into_iter().map(padded).collect();
        let low: Lanes = from_fn(|lane| weights.iter().fold(0.0, |a, row| row[lane].min(a)));
        let high: Lanes = from_fn(|lane| weights.iter().fold(0.0, |a, row| row[lane].max(a)));
        let mut least = [f32::INFINITY; LANES];
        for &(share, lean) in &tries {
            let each: [_; LANES] =
                from_fn(|lane| form.covering(share * low[lane], share * high[lane], lean));
            let (scales, zeros) = (each.map(|one| one.0), each.map(|one| one.1));
            let highest = form.format.highest_code();
            let costs =
                trial(&weights, (scales, zeros, highest), &importance, &shares, &mut errors);
            for lane in 0..part.ncols() {
                if costs[lane] < least[lane] || lean == Lean::Neither {
                    let place = (block, index * LANES + lane);
                    (least[lane], grid.scales[place], grid.zeros[place]) =
                        (costs[lane], scales[lane], zeros[lane]);
                }
            }
        }
    }
}

/// The cost of rounding `weights` to a grid, from the last row up.
fn trial(
    weights: &[Lanes],
    (scales, zeros, highest): (Lanes, Lanes, f32),
    importance: &[f32],
    shares: &[Vec<f32>],
    errors: &mut [Lanes],
) -> Lanes {
    let mut costs = [0.0; LANES];
    for (at, exact) in weights.iter().enumerate().rev() {
        let mut target = *exact;
        for (share, error) in shares[at].iter().zip(&errors[at + 1..]) {
            for lane in 0..LANES {
                target[lane] += share * error[lane];
            }
        }
        let (importance, error) = (importance[at], &mut errors[at]);
        for lane in 0..LANES {
            let (scale, zero) = (scales[lane], zeros[lane]);
            let rounded = (code(target[lane], scale, zero, highest) - zero) * scale;
            costs[lane] += importance * (target[lane] - rounded).powi(2);
            error[lane] = exact[lane] - rounded;
        }
    }
    costs
}
