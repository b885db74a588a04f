//! Per-channel statistics of one activation.

use ndarray::{Array1, ArrayView2, Zip};
use ortq_graph::Tensor;
use rayon::prelude::*;

use crate::error::{Error, Result};

/// What calibration saw of one activation, whose channels are its last axis.
#[derive(Clone, Debug, PartialEq)]
pub struct ChannelFigures {
    /// How many tokens were seen, in all samples together.
    pub tokens: u64,
    /// How many axes the activation has.
    pub rank: usize,
    /// Each channel's lowest value.
    pub min: Array1<f32>,
    /// Each channel's highest value.
    pub max: Array1<f32>,
    /// Each channel's mean over the tokens.
    pub mean: Array1<f32>,
    /// The mean of each channel's squares over the tokens.
    pub mean_square: Array1<f32>,
    /// The largest magnitude in a typical token: the geometric mean over tokens.
    pub typical_peak: f32,
}

impl ChannelFigures {
    /// Reduces one tensor a sample. `name` is for errors.
    pub fn of(name: &str, samples: &[Tensor]) -> Result<Self> {
        let rank = samples.first().ok_or_else(|| Error::NotComputed(name.to_owned()))?.dims().len();
        let mut total: Option<Sums> = None;
        // Merging in sample order keeps the result independent of the threads.
        for (batch, tensors) in samples.chunks(8).enumerate() {
            let each = tensors.par_iter().map(|tensor| Ok(Sums::of(tensor.to_matrix()?.view())));
            for (index, sums) in each.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
                // NaN slips through min and max, but not through a sum.
                if !sums.squares.iter().all(|sum| sum.is_finite()) {
                    return Err(Error::NotFinite {
                        tensor: name.to_owned(),
                        sample: batch * 8 + index + 1,
                    });
                }
                match &mut total {
                    None => total = Some(sums),
                    Some(total) if total.min.len() == sums.min.len() => total.merge(&sums),
                    Some(_) => return Err(Error::UnsteadyChannels(name.to_owned())),
                }
            }
        }
        total
            .filter(|total| total.tokens > 0)
            .map(|total| total.figures(rank))
            .ok_or(Error::NoSamples)
    }

    /// The figures of the tokens of both, which must have the same channels.
    #[must_use]
    pub fn merged(&self, other: &Self) -> Self {
        let tokens = self.tokens + other.tokens;
        let share = other.tokens as f32 / tokens.max(1) as f32;
        let mean = |own: &Array1<f32>, more: &Array1<f32>| own * (1.0 - share) + more * share;
        Self {
            tokens,
            rank: self.rank,
            min: Zip::from(&self.min).and(&other.min).map_collect(|own, more| own.min(*more)),
            max: Zip::from(&self.max).and(&other.max).map_collect(|own, more| own.max(*more)),
            mean: mean(&self.mean, &other.mean),
            mean_square: mean(&self.mean_square, &other.mean_square),
            typical_peak: self.typical_peak.powf(1.0 - share) * other.typical_peak.powf(share),
        }
    }

    /// The size of the activation's last axis.
    pub fn channels(&self) -> usize {
        self.min.len()
    }

    /// Each channel's largest magnitude.
    pub fn peaks(&self) -> Array1<f32> {
        self.min.iter().zip(&self.max).map(|(min, max)| max.max(-min)).collect()
    }

    /// How many times the most extreme token exceeds a typical one.
    pub fn standout(&self) -> f32 {
        (self.peaks().fold(0.0, |a: f32, b| a.max(*b)) / self.typical_peak.max(f32::MIN_POSITIVE))
            .min(f32::MAX)
    }
}

struct Sums {
    tokens: u64,
    min: Vec<f32>,
    max: Vec<f32>,
    values: Vec<f64>,
    squares: Vec<f64>,
    log_peaks: f64,
}

impl Sums {
    fn of(rows: ArrayView2<f32>) -> Self {
        let channels = rows.ncols();
        let (mut min, mut max) = (vec![f32::INFINITY; channels], vec![f32::NEG_INFINITY; channels]);
        let (mut values, mut squares) = (vec![0.0; channels], vec![0.0; channels]);
        let mut log_peaks = 0.0;
        for row in rows.rows() {
            let row = row.as_standard_layout();
            let row = row.as_slice().unwrap_or_default();
            for ((min, max), &x) in min.iter_mut().zip(&mut max).zip(row) {
                *min = if x < *min { x } else { *min };
                *max = if x > *max { x } else { *max };
            }
            for ((value, square), &x) in values.iter_mut().zip(&mut squares).zip(row) {
                *value += f64::from(x);
                *square += f64::from(x) * f64::from(x);
            }
            // Magnitudes order like their bits, and an integer maximum vectorizes.
            let peak = row.iter().map(|x| x.abs().to_bits() as i32).max().unwrap_or(0);
            log_peaks += f64::from(f32::from_bits(peak as u32).max(1e-20)).ln();
        }
        Self { tokens: rows.nrows() as u64, min, max, values, squares, log_peaks }
    }

    fn merge(&mut self, other: &Self) {
        self.tokens += other.tokens;
        self.log_peaks += other.log_peaks;
        for channel in 0..self.min.len() {
            self.min[channel] = self.min[channel].min(other.min[channel]);
            self.max[channel] = self.max[channel].max(other.max[channel]);
            self.values[channel] += other.values[channel];
            self.squares[channel] += other.squares[channel];
        }
    }

    fn figures(self, rank: usize) -> ChannelFigures {
        let tokens = self.tokens as f64;
        let means =
            |sums: &[f64]| sums.iter().map(|sum| ((sum / tokens) as f32).min(f32::MAX)).collect();
        ChannelFigures {
            tokens: self.tokens,
            rank,
            mean: means(&self.values),
            mean_square: means(&self.squares),
            min: self.min.into(),
            max: self.max.into(),
            typical_peak: (self.log_peaks / tokens).exp() as f32,
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sample(tokens: usize, values: &[f32]) -> Tensor {
        Tensor::from_values([1, tokens, values.len() / tokens], values.to_vec()).unwrap()
    }

    #[test]
    fn samples_of_unequal_length_reduce_over_tokens_in_any_order() {
        let (short, long) = (sample(1, &[1.0, -8.0]), sample(2, &[2.0, 0.0, -0.5, 0.5]));
        let figures = ChannelFigures::of("x", &[short.clone(), long.clone()]).unwrap();
        assert_eq!(figures, ChannelFigures::of("x", &[long, short]).unwrap());
        assert_eq!((figures.tokens, figures.rank), (3, 3));
        assert_eq!((&figures.min, &figures.max), (&array![-0.5, -8.0], &array![2.0, 0.5]));
        assert_eq!((figures.mean[1], figures.mean_square[0]), (-2.5, 1.75));
        // The tokens peak at 8, 2 and 0.5, whose geometric mean is 2.
        assert!((figures.standout() - 4.0).abs() < 1e-5);
    }

    #[test]
    fn merged_figures_are_those_of_all_the_tokens() {
        let parts = [sample(1, &[1.0, -8.0]), sample(3, &[2.0, 0.0, -0.5, 0.5, 0.0, 2.0])];
        let [first, second] = [0, 1].map(|at| ChannelFigures::of("x", &parts[at..=at]).unwrap());
        let (merged, whole) = (first.merged(&second), ChannelFigures::of("x", &parts).unwrap());
        assert!((merged.typical_peak - whole.typical_peak).abs() < 1e-5);
        assert!((&merged.mean_square - &whole.mean_square).abs().sum() < 1e-5);
        assert!((&merged.mean - &whole.mean).abs().sum() < 1e-5);
        assert_eq!((merged.tokens, merged.min, merged.max), (4, whole.min, whole.max));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn figures_depend_on_neither_the_order_nor_the_batching_of_tokens(
            (rows, shuffled) in prop::collection::vec([-1e4f32..1e4, -1.0f32..1.0], 1..60)
                .prop_flat_map(|rows| (Just(rows.clone()), Just(rows).prop_shuffle())),
            batch in 1usize..7,
        ) {
            let batches: Vec<_> = shuffled.chunks(batch).map(|rows| sample(rows.len(), rows.as_flattened())).collect();
            let figures = ChannelFigures::of("x", &batches).unwrap();
            prop_assert_eq!(figures.tokens, rows.len() as u64);
            for channel in 0..2 {
                let column = || rows.iter().map(|row| f64::from(row[channel]));
                let is_mean = |found: f32, sum: f64| (f64::from(found) * rows.len() as f64 - sum).abs() <= 1e-6 * sum.abs();
                prop_assert_eq!(f64::from(figures.min[channel]), column().fold(f64::MAX, f64::min));
                prop_assert_eq!(f64::from(figures.max[channel]), column().fold(f64::MIN, f64::max));
                prop_assert!(is_mean(figures.mean[channel], column().sum()));
                prop_assert!(is_mean(figures.mean_square[channel], column().map(|x| x * x).sum()));
            }
        }
    }

    #[test]
    fn nan_names_its_tensor_and_sample() {
        let samples = [sample(1, &[1.0, 2.0]), sample(2, &[1.0, f32::NAN, 3.0, 4.0])];
        let error = ChannelFigures::of("mlp/output", &samples).unwrap_err().to_string();
        assert!(error.contains("`mlp/output` on sample 2"), "{error}");
    }
}
