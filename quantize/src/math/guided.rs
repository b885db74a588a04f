//! Rounding that keeps its errors out of some directions of a layer's output.
//!
//! GPTQ lets the rows still to come make up for a row's error. Here columns do so too, as in YAQA
//! (Tseng et al., arXiv:2505.22988), for the cost `|e|² + |guide e|²` of an output error `e`. A guide has
//! few rows, so the moves that it asks for are a small share of a step.

use ndarray::{Array2, ArrayView2, Axis, concatenate};
use ortq_linalg::{Ldl, add_gram, add_product, product};

use super::arrays::{selected_rows, transposed};
use super::rounding::Rounded;

/// How many times the first term of the cost the second is, for an error that is alike in all directions.
const GUIDE_WEIGHT: f32 = 2.0;
/// Each round takes one in this many of the columns that are left.
const ROUNDED_AT_ONCE: usize = 3;
/// So few columns can make up for little, and go in one round.
const FEWEST_COLUMNS: usize = 12;

/// The guide, scaled to its weight in the cost.
pub(crate) fn weighted(guide: Array2<f32>) -> Array2<f32> {
    let factor = (GUIDE_WEIGHT * guide.ncols() as f32 / guide.pow2().sum()).sqrt();
    guide * if factor.is_finite() { factor } else { 0.0 }
}

/// Gives `round` the columns a part at a time, each moved against the error of those before it.
/// With no guide, it gets them all at once.
pub(crate) fn round_guided(
    weights: ArrayView2<f32>,
    guide: Option<&Array2<f32>>,
    round: impl Fn(ArrayView2<f32>) -> Rounded,
) -> Rounded {
    guide
        .and_then(|guide| in_parts(weights, guide.view(), &round))
        .unwrap_or_else(|| round(weights))
}

fn in_parts(
    weights: ArrayView2<f32>,
    guide: ArrayView2<f32>,
    round: impl Fn(ArrayView2<f32>) -> Rounded,
) -> Option<Rounded> {
    // A column's error is counted in its own steps, which go with its largest weight.
    let columns = transposed(weights);
    let units = columns.map_axis(Axis(1), |all| all.fold(1e-12, |a: f32, b| a.max(b.abs())));
    let guide = transposed(weighted(&guide * &units).view());
    // The columns that matter most go first, so that many are left to make up for them.
    let (mut order, matters) = (Vec::from_iter(0..units.len()), guide.pow2().sum_axis(Axis(1)));
    order.sort_by(|a, b| matters[*b].total_cmp(&matters[*a]));

    let mut drift = Array2::zeros((guide.ncols(), weights.nrows()));
    let (mut parts, mut left) = (Vec::new(), &order[..]);
    while !left.is_empty() {
        let count = left.len() / if left.len() > FEWEST_COLUMNS { ROUNDED_AT_ONCE } else { 1 };
        let (now, later) = left.split_at(count);
        let (exact, own_guide) =
            (selected_rows(columns.view(), now), selected_rows(guide.view(), now));
        let own_units = units.select(Axis(0), now).insert_axis(Axis(1));
        // The least moves of all columns left that undo the drift, of which these make theirs.
        let mut gram = Array2::eye(guide.ncols());
        add_gram(gram.view_mut(), selected_rows(guide.view(), left).view());
        let shares = Ldl::new(transposed(gram.view()))?.solve(own_guide.t().to_owned());
        let target = &exact - product(shares.t(), drift.view()) * &own_units;
        let rounded = round(transposed(target.view()).view());
        let error = (transposed(rounded.weights().view()) - exact) / own_units;
        add_product(drift.view_mut(), own_guide.t(), error.view());
        parts.push(rounded);
        left = later;
    }
    joined(&parts, &order)
}

/// `order` says where each of the parts' columns belongs.
fn joined(parts: &[Rounded], order: &[usize]) -> Option<Rounded> {
    fn whole<T: Copy>(parts: Vec<ArrayView2<T>>, places: &[usize]) -> Option<Array2<T>> {
        let all = concatenate(Axis(1), &parts).ok()?;
        Some(Array2::from_shape_fn(all.dim(), |(row, column)| all[(row, places[column])]))
    }
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, column)| places[*column] = place);
    Some(Rounded {
        format: parts.first()?.format,
        codes: whole(parts.iter().map(|part| part.codes.view()).collect(), &places)?,
        scales: whole(parts.iter().map(|part| part.scales.view()).collect(), &places)?,
        zeros: whole(parts.iter().map(|part| part.zeros.view()).collect(), &places)?,
        narrow: parts.iter().all(|part| part.narrow),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::math::gptq::{Gptq, Order};
    use crate::math::grid::Format;
    use crate::math::rounding::round;
    use crate::math::testing::{energy, noise};

    #[test]
    fn errors_leave_the_guides_directions_and_hardly_grow_in_the_others() {
        let inputs = noise(400, 6, 1).dot(&noise(6, 64, 2)) + noise(400, 64, 3) * 0.5;
        let gptq = Gptq::new(inputs.t().dot(&inputs).view(), Order::default(), false).unwrap();
        let weights = noise(64, 300, 4) * noise(1, 300, 5).exp();
        let guide = noise(20, 3, 6).dot(&noise(3, 300, 7));
        for format in [Format::COLUMNS, Format { block: Some(32), ..Format::COLUMNS }] {
            let round = |weights: ArrayView2<f32>| round(weights, format, None, Some(&gptq));
            let errors = |rounded: Rounded| {
                let error = inputs.dot(&(rounded.weights() - &weights));
                (energy(&error.dot(&guide.t())), energy(&error))
            };
            let plain = errors(round(weights.view()));
            let guided = errors(round_guided(weights.view(), Some(&guide), round));
            assert!(guided.0 < 0.05 * plain.0 && guided.1 < 1.3 * plain.1, "{guided:?} {plain:?}");
        }
    }

    #[test]
    fn a_guide_of_zeros_changes_nothing() {
        let (weights, guide) = (noise(8, 50, 1), Array2::zeros((4, 50)));
        let round = |weights: ArrayView2<f32>| round(weights, Format::COLUMNS, None, None);
        let guided = round_guided(weights.view(), Some(&guide), round);
        assert_eq!(guided.weights(), round(weights.view()).weights());
    }
}
