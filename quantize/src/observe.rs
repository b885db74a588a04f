//! Reads a site's activations back, transforms them, and reduces them a batch at a time.

use std::sync::{Mutex, PoisonError};

use ndarray::{Array1, Array2, ArrayView2, Axis, Zip, s};
use ortq_graph::Tensor;
use ortq_linalg::add_gram;
use ortq_runtime::Runtime;
use rayon::prelude::*;

use crate::error::Result;
use crate::math::arrays::extremes;
use crate::math::range::Histogram;
use crate::math::site_transform::SiteTransform;

const TOKENS_AT_ONCE: usize = 2048;
/// Moments of this many tokens cost little, however narrow the site.
const FEWEST_TOKENS: usize = 4096;
const OPENING_TOKENS: usize = 4;

#[derive(Clone, Copy, Default)]
pub(crate) struct Wanted {
    /// If second moments are wanted: how many tokens a channel are enough. Of more, some are skipped.
    pub moments: Option<usize>,
    /// If a histogram is wanted: how many times over each sample's first tokens count in it.
    pub histogram: Option<u64>,
}

/// A transformed activation.
pub(crate) struct Observed {
    /// Each channel's extremes, with zero counted in.
    pub low: Array1<f32>,
    pub high: Array1<f32>,
    /// The lower triangle of `Σ xᵀx` over tokens.
    pub moments: Option<Array2<f32>>,
    /// How many tokens that sum is over.
    pub moment_tokens: usize,
    pub histogram: Option<Histogram>,
}

fn channels(samples: &[Tensor]) -> usize {
    samples.first().and_then(|sample| sample.dims().last()).copied().unwrap_or(0)
}

pub(crate) fn tokens(sample: &Tensor) -> usize {
    sample.dims().iter().rev().skip(1).product()
}

/// The samples' indices in runs that are worth one matrix product, and little memory.
pub(crate) fn batches(samples: &[Tensor]) -> Vec<std::ops::Range<usize>> {
    let (mut batches, mut start, mut count) = (Vec::new(), 0, 0);
    for (index, sample) in samples.iter().enumerate() {
        count += tokens(sample);
        if count >= TOKENS_AT_ONCE || index + 1 == samples.len() {
            batches.push(start..index + 1);
            (start, count) = (index + 1, 0);
        }
    }
    batches
}

/// The rows of all parts, which are `channels` wide.
pub(crate) fn stacked(parts: &[ArrayView2<f32>], channels: usize) -> Result<Array2<f32>> {
    if let Some(other) = parts.iter().find(|part| part.ncols() != channels) {
        let problem = format!("an activation has {channels} channels, and then {}", other.ncols());
        return Err(ortq_graph::Error::Invalid(problem).into());
    }
    // ndarray's `concatenate` copies an element at a time.
    let mut all = Array2::zeros((parts.iter().map(ArrayView2::nrows).sum(), channels));
    let rows = parts.iter().flat_map(|part| part.rows());
    all.rows_mut().into_iter().zip(rows).for_each(|(mut place, row)| place.assign(&row));
    Ok(all)
}

fn split_opening(rows: &Array2<f32>) -> (ArrayView2<'_, f32>, ArrayView2<'_, f32>) {
    rows.view().split_at(Axis(0), OPENING_TOKENS.min(rows.nrows()))
}

pub(crate) fn observe(
    samples: &[Tensor],
    transform: &SiteTransform,
    wanted: Wanted,
    runtime: &Runtime,
) -> Result<Observed> {
    let (channels, all_tokens) = (channels(samples), samples.iter().map(tokens).sum::<usize>());
    let enough = wanted.moments.unwrap_or(1).saturating_mul(channels).max(FEWEST_TOKENS);
    let stride = (all_tokens / enough).max(1);
    let mut moments = wanted.moments.map(|_| Array2::zeros((channels, channels)));
    let (mut low, mut high) = (Array1::<f32>::zeros(channels), Array1::<f32>::zeros(channels));
    let mut moment_tokens = 0;
    // Counts add up in any order, so each thread keeps its own.
    let threads = wanted.histogram.map_or(0, |_| rayon::current_num_threads());
    let histograms: Vec<_> = (0..threads).map(|_| Mutex::new(Histogram::new())).collect();

    let one = |sample: &Tensor| -> Result<_> {
        let rows = transform.activations(sample.to_matrix()?);
        if let Some(opening_weight) = wanted.histogram {
            let own = &histograms[rayon::current_thread_index().unwrap_or(0) % threads];
            let mut own = own.lock().unwrap_or_else(PoisonError::into_inner);
            let (opening, rest) = split_opening(&rows);
            own.add(opening.iter(), opening_weight);
            own.add(rest.iter(), 1);
        }
        let (low, high) = extremes(rows.view());
        Ok((rows, low, high))
    };
    for batch in batches(samples) {
        runtime.check_cancelled()?;
        let parts = samples[batch].par_iter().map(one).collect::<Result<Vec<_>>>()?;
        for (_, lower, higher) in &parts {
            low.zip_mut_with(lower, |a, b| *a = a.min(*b));
            high.zip_mut_with(higher, |a, b| *a = a.max(*b));
        }
        if let Some(moments) = &mut moments {
            // No first token is skipped: GPTQ moves error to what its Hessian has not seen.
            let kept = parts.iter().flat_map(|(rows, ..)| {
                let (opening, rest) = split_opening(rows);
                [opening, rest.slice_move(s![..;stride, ..])]
            });
            let kept = stacked(&kept.collect::<Vec<_>>(), channels)?;
            moment_tokens += kept.nrows();
            add_gram(moments.view_mut(), kept.view());
        }
    }
    let each = histograms.into_iter().filter_map(|own| own.into_inner().ok());
    let histogram = each.reduce(|mut all, more| {
        all.merge(&more);
        all
    });
    Ok(Observed { low, high, moments, moment_tokens, histogram })
}

/// The `count` tokens that have most energy once `centre` is taken off and `factors` are applied,
/// with the centre taken off.
pub(crate) fn largest_tokens(
    samples: &[Tensor],
    centre: &Array1<f32>,
    factors: &Array1<f32>,
    count: usize,
) -> Result<Array2<f32>> {
    let energies = |(sample, tensor): (usize, &Tensor)| -> Result<Vec<_>> {
        let mut rows = tensor.to_matrix()?;
        Zip::from(&mut rows)
            .and_broadcast(centre)
            .and_broadcast(factors)
            .for_each(|x, centre, factor| *x = (*x - centre) * factor);
        Ok(rows.rows().into_iter().zip(0..).map(|(row, at)| (row.dot(&row), sample, at)).collect())
    };
    let mut all =
        samples.par_iter().enumerate().map(energies).collect::<Result<Vec<_>>>()?.concat();
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    all.truncate(count);
    all.sort_by_key(|(_, sample, _)| *sample);
    let rows_of = |tokens: &[(f32, usize, usize)]| -> Result<_> {
        let rows: Vec<usize> = tokens.iter().map(|(.., row)| *row).collect();
        Ok(samples[tokens[0].1].to_matrix()?.select(Axis(0), &rows) - centre)
    };
    let parts = all.par_chunk_by(|a, b| a.1 == b.1).map(rows_of).collect::<Result<Vec<_>>>()?;
    stacked(&parts.iter().map(|part| part.view()).collect::<Vec<_>>(), centre.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::math::range::Range;
    use crate::math::testing::noise;

    /// The top of the least-error range, where one token has one value of 8 among values under 3.
    fn top_with_a_large_token_at(position: usize) -> f32 {
        let mut rows = noise(2000, 512, 1);
        rows[(position, 0)] = 8.0;
        let wanted = Wanted { moments: None, histogram: Some(64) };
        let observed = observe(
            &[Tensor::from_array(rows)],
            &SiteTransform::default(),
            wanted,
            &Runtime::load().unwrap(),
        )
        .unwrap();
        observed.histogram.unwrap().least_error(Range { low: -3.0, high: 8.0 }).high
    }

    #[test]
    fn a_large_first_token_is_kept_where_a_later_one_is_clipped() {
        assert!(top_with_a_large_token_at(0) > 7.0);
        assert!(top_with_a_large_token_at(100) < 4.0);
    }

    #[test]
    fn moments_of_some_tokens_hold_all_of_the_first() {
        let mut rows = Array2::zeros((3 * FEWEST_TOKENS, OPENING_TOKENS));
        rows.diag_mut().fill(3.0);
        let wanted = Wanted { moments: Some(2), histogram: None };
        let (samples, runtime) = ([Tensor::from_array(rows)], Runtime::load().unwrap());
        let observed = observe(&samples, &SiteTransform::default(), wanted, &runtime).unwrap();
        assert_eq!(observed.moments.unwrap().diag().to_vec(), [9.0; OPENING_TOKENS]);
    }
}
