//! The 8-bit grid of each channel of a layer's keys, or of its values.
//!
//! Most attention rests on the first token, whose keys and values are nearly the same in every text.
//! Its rounding errors reach every later token and do not average out, so grids pass through it.

use ndarray::{Array2, ArrayView1, ArrayView2, Axis, Zip};

const STEPS: f32 = i8::MAX as f32;
/// Room for text that calibration did not see.
const HEADROOM: f32 = 1.05;
/// The range of a channel that calibration saw only at zero.
const SMALLEST_RANGE: f32 = 1e-6;
/// How many times the first token's rounding counts beside that of all other tokens together.
const SINK_WEIGHT: f32 = 2.0;
/// A scale with no shift is chosen among this many, from the smallest that clips nothing to twice that.
const CANDIDATES: u16 = 128;

/// Each array is `[heads, head size]`.
pub(super) struct Grid {
    pub scales: Array2<f32>,
    /// What a code of zero stands for.
    pub shift: Option<Array2<f32>>,
}

/// What calibration saw. Each array is `[heads, head size]`.
#[derive(Default)]
pub(super) struct Observed {
    /// These two always take in zero.
    lowest: Array2<f32>,
    highest: Array2<f32>,
    /// Each sample's first token.
    sinks: Vec<Array2<f32>>,
}

impl Observed {
    /// Takes one sample: for each head in turn, a row for each of its `tokens`.
    pub(super) fn add(&mut self, rows: ArrayView2<f32>, tokens: usize) {
        let firsts: Vec<_> = (0..rows.nrows()).step_by(tokens).collect();
        let sink = rows.select(Axis(0), &firsts);
        if self.sinks.is_empty() {
            (self.lowest, self.highest) = (Array2::zeros(sink.dim()), Array2::zeros(sink.dim()));
        }
        self.sinks.push(sink);
        for (index, row) in rows.rows().into_iter().enumerate() {
            self.lowest.row_mut(index / tokens).zip_mut_with(&row, |low, x| *low = low.min(*x));
            self.highest.row_mut(index / tokens).zip_mut_with(&row, |top, x| *top = top.max(*x));
        }
    }

    fn sinks_of(&self, channel: (usize, usize)) -> Vec<f32> {
        self.sinks.iter().map(|sink| sink[channel]).collect()
    }

    /// Centred on zero, and somewhat coarser where that brings a step nearer to the first token.
    pub(super) fn symmetric(&self) -> Grid {
        let scales = Zip::indexed(&self.lowest).and(&self.highest).map_collect(|at, low, high| {
            fitted_to_sinks(least_scale(high.max(-low)), &self.sinks_of(at))
        });
        Grid { scales, shift: None }
    }

    /// Centred on the range, to within the half step that puts one on the first token's mean.
    pub(super) fn shifted(&self) -> Grid {
        let scales = (&self.highest - &self.lowest).mapv(|width| least_scale(width / 2.0));
        let shift = Zip::indexed(&scales).map_collect(|at, scale| {
            let sink = ArrayView1::from(&self.sinks_of(at)).mean().unwrap_or(0.0);
            let middle = self.lowest[at].midpoint(self.highest[at]);
            sink + ((middle - sink) / scale).round() * scale
        });
        Grid { scales, shift: Some(shift) }
    }
}

fn least_scale(peak: f32) -> f32 {
    peak.max(SMALLEST_RANGE) * HEADROOM / STEPS
}

fn fitted_to_sinks(least: f32, sinks: &[f32]) -> f32 {
    let error = |scale: f32| {
        let misses = sinks.iter().map(|value| (value - (value / scale).round() * scale).powi(2));
        scale * scale / 12.0 + SINK_WEIGHT * misses.sum::<f32>() / sinks.len() as f32
    };
    let scales =
        (0..CANDIDATES).map(|step| least * (1.0 + f32::from(step) / f32::from(CANDIDATES)));
    let best = scales.map(|scale| (error(scale), scale)).min_by(|a, b| a.0.total_cmp(&b.0));
    best.map_or(least, |(_, scale)| scale)
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    #[test]
    fn the_grid_passes_through_a_steady_first_value_and_ignores_one_that_varies() {
        let scale = fitted_to_sinks(1.0, &[-3.6; 8]);
        assert!((scale - 1.2).abs() < 0.01, "{scale}");
        let scattered: Vec<_> = (0..2000).map(|index| index as f32 * 0.0137).collect();
        assert!(fitted_to_sinks(1.0, &scattered) < 1.02);
    }

    #[test]
    fn a_shifted_grid_is_finer_clips_nothing_and_holds_even_a_tiny_first_value() {
        let (rows, mut observed) = (array![[0.003], [9.0], [-1.0]], Observed::default());
        observed.add(rows.view(), 3);
        let Grid { scales, shift } = observed.shifted();
        let steps = (rows - shift.unwrap()) / &scales;
        assert!((steps[(0, 0)] - steps[(0, 0)].round()).abs() < 1e-3, "{steps}");
        assert!(steps.iter().all(|steps| steps.abs() < STEPS), "{steps}");
        assert!(scales[(0, 0)] < 0.6 * observed.symmetric().scales[(0, 0)]);
    }
}
