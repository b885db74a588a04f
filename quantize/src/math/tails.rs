//! Per-channel factors for a static site whose channels are mixed before they are rounded.
//!
//! Its step is set by its few largest tokens, and the noise of that step is paid by all. So the
//! factors shrink the channels in which those tokens are large, which the mean does not show.

use ndarray::{Array1, Array2, Axis};

use super::arrays::typical;
use super::hadamard::OnlineHadamard;

const PASSES: usize = 8;
/// A token counts by this power of its peak: a soft maximum.
const SHARPNESS: i32 = 6;
/// How much the ordinary tokens count beside the largest, since other text has other largest.
const ORDINARY: f32 = 0.5;
/// As a share of the typical one, the least that a channel's or a weight row's energy is taken for.
const FLOOR: f32 = 0.05;

/// Refines `factors`, whose zeros stay. `largest` has the tokens of most energy, `energy` each
/// channel's mean square, and `rows` each weight row's sum of squares.
pub(crate) fn fit_to_tails(
    mut factors: Array1<f32>,
    largest: &Array2<f32>,
    energy: &Array1<f32>,
    rows: &Array1<f32>,
    hadamard: &OnlineHadamard,
) -> Option<Array1<f32>> {
    let floored = |values: &Array1<f32>| {
        let typical = typical(values.view());
        values.mapv(|value| (value / typical).max(FLOOR))
    };
    let (squares, rows) = (largest.pow2(), floored(rows));
    let mut counts = Array1::<f32>::zeros(largest.nrows());
    for _ in 0..PASSES {
        let mixed = hadamard.apply((largest * &factors).view());
        let peaks = mixed.map_axis(Axis(1), |row| row.fold(0.0, |a: f32, b| a.max(b.abs())));
        let highest = peaks.fold(f32::MIN_POSITIVE, |a, b| a.max(*b));
        // A token that was shrunk keeps some of its say, or the factors would swing.
        counts = counts * 0.5 + (peaks / highest).powi(SHARPNESS);
        let gains = factors.pow2();
        let tail = (&counts / (squares.dot(&gains) + f32::MIN_POSITIVE)).dot(&squares);
        let size = floored(&(&tail / tail.dot(&gains) + energy * (ORDINARY / energy.dot(&gains))));
        factors = (factors * (&rows / size).powf(0.25)).sqrt();
    }
    factors.iter().all(|factor| *factor == 0.0 || factor.is_normal()).then_some(factors)
}

#[cfg(test)]
mod tests {
    use ndarray::s;

    use super::*;
    use crate::math::testing::noise;

    #[test]
    fn channels_that_only_a_few_tokens_use_are_shrunk_and_the_step_falls() {
        let mut tokens = noise(4000, 64, 1);
        tokens.slice_mut(s![..4, ..8]).mapv_inplace(|x| 20.0 * x);
        let (hadamard, even) = (OnlineHadamard::new(64, 64).unwrap(), Array1::ones(64));
        let energy = tokens.pow2().mean_axis(Axis(0)).unwrap();
        let largest = tokens.slice(s![..64, ..]).to_owned();
        let fitted = fit_to_tails(even.clone(), &largest, &energy, &even, &hadamard).unwrap();
        let noise_power = |factors: &Array1<f32>| {
            let peak =
                hadamard.apply((&tokens * factors).view()).fold(0.0, |a: f32, b| a.max(b.abs()));
            peak * peak * factors.powi(-2).sum()
        };
        assert!(noise_power(&fitted) < 0.6 * noise_power(&even));
    }
}
