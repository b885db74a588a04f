//! SmoothQuant (Xiao et al., arXiv:2211.10438): per-channel factors that move an activation's
//! outliers into the weights. AWQ's scaling (Lin et al., arXiv:2306.00978) is the same step.
//!
//! The migration strength is chosen for each site, by the rounding error that it is predicted to
//! leave in the output. Rounding to steps of size `d` adds noise of variance `d² / 12`; the
//! constant is left out, since errors are only compared.

use ndarray::{Array1, Array2, Axis, Zip, s};

use super::arrays::typical;
use super::grid::Format;

/// A channel that was quiet in calibration may not be on other text, so it is not scaled up more
/// than one of this share of the typical size would be.
const QUIETEST_CHANNEL: f32 = 0.25;
const WEAKEST_ROW: f32 = 0.05;
/// The migration strengths, the paper's α, that are tried.
const STRENGTHS: [f32; 5] = [0.3, 0.4, 0.5, 0.65, 0.8];

/// Each channel's extremes and mean square, measured from wherever it is centred.
#[derive(Clone)]
pub(crate) struct Channels {
    pub low: Array1<f32>,
    pub high: Array1<f32>,
    pub energy: Array1<f32>,
}

impl Channels {
    pub(crate) fn peaks(&self) -> Array1<f32> {
        Zip::from(&self.low).and(&self.high).map_collect(|low, high| high.max(-low))
    }
}

/// A linear layer about to be rounded. A format without blocks means static activations.
pub(crate) struct Problem<'a> {
    pub channels: Channels,
    /// Enough of the weights' columns to judge by.
    pub weights: &'a Array2<f32>,
    pub format: Format,
    /// The width of the online Hadamard transform that follows, if one does.
    pub hadamard: Option<usize>,
    /// Channels with the same number here must share a factor.
    pub groups: Option<&'a [usize]>,
}

pub(crate) fn row_energies(weights: &Array2<f32>) -> Array1<f32> {
    weights.map_axis(Axis(1), |row| row.dot(&row))
}

fn largest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, f32::max)
}

impl Problem<'_> {
    /// The error without any factors.
    pub(crate) fn plain_error(&self) -> f32 {
        self.error(&Array1::ones(self.weights.nrows()), &row_energies(self.weights))
    }

    /// The best factors among several strengths and measures of size, with their error.
    pub(crate) fn best_factors(&self) -> Option<(Array1<f32>, f32)> {
        let rows = row_energies(self.weights);
        let (peak, rms) = (self.channels.peaks(), self.channels.energy.sqrt());
        let between = (&peak * &rms).sqrt();
        let weight = self.measure(rows.sqrt(), WEAKEST_ROW);
        let candidates = [rms, between, peak].into_iter().flat_map(|size| {
            let size = self.measure(size, QUIETEST_CHANNEL);
            STRENGTHS.map(|strength| weight.powf(1.0 - strength) / size.powf(strength))
        });
        let judged = candidates.map(|factors| {
            let error = self.error(&factors, &rows);
            (factors, error)
        });
        let usable = judged
            .filter(|(factors, error)| error.is_finite() && factors.iter().all(|f| f.is_normal()));
        usable.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Sizes relative to the typical one, the largest of each group, and no smaller than `floor`.
    fn measure(&self, mut sizes: Array1<f32>, floor: f32) -> Array1<f32> {
        if let Some(groups) = self.groups {
            let mut pooled = vec![0.0f32; sizes.len()];
            groups
                .iter()
                .zip(&sizes)
                .for_each(|(group, size)| pooled[*group] = pooled[*group].max(*size));
            sizes = groups.iter().map(|group| pooled[*group]).collect();
        }
        let typical = typical(sizes.view());
        sizes.mapv(|size| (size / typical).max(floor))
    }

    fn error(&self, factors: &Array1<f32>, rows: &Array1<f32>) -> f32 {
        let energy = &self.channels.energy * factors * factors;
        let rows = rows / factors / factors;
        let (low, high) = (&self.channels.low * factors, &self.channels.high * factors);
        let steps = self.format.highest_code();

        if let Some(width) = self.hadamard {
            // Mixed values are close to normal, so spans are multiples of their deviation.
            let count = energy.len() as f32;
            let deviation = (energy.sum() / count).sqrt();
            let outlier = largest(low.iter().chain(&high).map(|x| x.abs())) / (width as f32).sqrt();
            let (activation_span, weight_span) = match self.format.block {
                None => (2.0 * (outlier + 4.0 * deviation), 6.6),
                Some(_) => (5.0 * deviation, 4.4),
            };
            let weight_noise = (weight_span / steps).powi(2) * energy.sum() / count;
            return ((activation_span / 255.0).powi(2) + weight_noise) * rows.sum();
        }

        let block = self.format.block.unwrap_or(energy.len());
        let block_error = |start: usize| {
            let part = s![start..energy.len().min(start + block)];
            let activation_span = match self.format.block {
                None => largest(high.iter().copied()) + largest(low.iter().map(|x| -x)),
                // The weight-only kernel rounds each block of each token by its own extreme.
                Some(_) => 4.0 * largest(energy.slice(part).iter().copied()).sqrt(),
            };
            let mut peaks = Array1::<f32>::zeros(self.weights.ncols());
            for (row, factor) in
                self.weights.rows().into_iter().zip(factors).skip(start).take(block)
            {
                let shrink = factor.recip();
                peaks.zip_mut_with(&row, |peak, weight| *peak = peak.max(weight.abs() * shrink));
            }
            (activation_span / 255.0).powi(2) * rows.slice(part).sum()
                + (2.0 / steps).powi(2) * peaks.dot(&peaks) * energy.slice(part).sum()
        };
        (0..energy.len()).step_by(block).map(block_error).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::math::testing::{energy, noise};

    fn problem<'a>(
        rows: &Array2<f32>,
        weights: &'a Array2<f32>,
        groups: Option<&'a [usize]>,
    ) -> Problem<'a> {
        let channels = Channels {
            low: rows.fold_axis(Axis(0), 0.0, |a: &f32, b| a.min(*b)),
            high: rows.fold_axis(Axis(0), 0.0, |a: &f32, b| a.max(*b)),
            energy: rows.pow2().mean_axis(Axis(0)).unwrap(),
        };
        Problem { channels, weights, format: Format::COLUMNS, hadamard: None, groups }
    }

    /// Rounds for real, the plain way.
    fn output_error(rows: &Array2<f32>, weights: &Array2<f32>) -> f32 {
        let step = largest(rows.abs()) / 127.0;
        let steps = weights.map_axis(Axis(0), |column| largest(column.abs()) / 127.0);
        let rounded = ((rows / step).round() * step).dot(&((weights / &steps).round() * &steps));
        energy(&(rounded - rows.dot(weights)))
    }

    #[test]
    fn factors_cut_the_real_error_of_a_loud_channel() {
        let (mut rows, weights) = (noise(200, 32, 1), noise(32, 24, 2));
        rows.column_mut(3).mapv_inplace(|x| x * 80.0);
        let (factors, _) = problem(&rows, &weights, None).best_factors().unwrap();
        let smoothed =
            output_error(&(&rows * &factors), &(&weights / &factors.insert_axis(Axis(1))));
        assert!(smoothed < output_error(&rows, &weights) / 10.0);
    }

    #[test]
    fn groups_share_a_factor_and_dead_channels_get_a_finite_one() {
        let (mut rows, mut weights) = (noise(50, 8, 3), noise(8, 8, 4));
        rows.column_mut(1).fill(0.0);
        weights.row_mut(2).fill(0.0);
        let groups = [0, 1, 2, 3, 0, 1, 2, 3];
        let (shared, _) = problem(&rows, &weights, Some(&groups)).best_factors().unwrap();
        assert_eq!(shared.slice(s![..4]), shared.slice(s![4..]));
        let (own, _) = problem(&rows, &weights, None).best_factors().unwrap();
        assert!(own.iter().all(|factor| (0.01..100.0).contains(factor)), "{own}");
    }
}
