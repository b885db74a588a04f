//! The KL divergence between the distributions that two sets of logits stand for.

mod softmax;

use std::borrow::Cow;

use ndarray::{ArrayView1, ArrayView2};
use rayon::prelude::*;

/// A candidate's logits at one position, held against a reference's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogitComparison {
    /// KL(reference ‖ candidate) in nats; infinite if a logit of the candidate is not finite.
    pub kl: f64,
    /// Whether `kl` is finite and both rank the same token first.
    pub same_top: bool,
    /// The token that the reference and the candidate each rank first. The candidate's means
    /// nothing unless `kl` is finite.
    pub top_tokens: [usize; 2],
    /// ln Σ exp(logit) of the reference and of the candidate. Less a token's logit, it is that
    /// token's negative log-probability. The candidate's means nothing unless `kl` is finite.
    pub log_totals: [f64; 2],
}

/// Compares one position's logits. `None` if there is nothing to compare against: the rows differ
/// in length, or the reference is empty or not finite.
pub fn compare_logits(
    reference: ArrayView1<f32>,
    candidate: ArrayView1<f32>,
) -> Option<LogitComparison> {
    if reference.len() != candidate.len() {
        return None;
    }
    let (reference, candidate) = (contiguous(reference), contiguous(candidate));
    let reference_peak = softmax::peak(&reference)?;
    let candidate_peak = softmax::peak(&candidate);
    // A broken candidate still leaves the reference's own total to report.
    let other = candidate_peak.map_or((&*reference, reference_peak), |peak| (&*candidate, peak));
    let compared = softmax::compare((&reference, reference_peak), other);
    let sound = candidate_peak.is_some() && compared.kl.is_finite();
    Some(LogitComparison {
        kl: if sound { compared.kl } else { f64::INFINITY },
        same_top: sound && other.1.token == reference_peak.token,
        top_tokens: [reference_peak.token, other.1.token],
        log_totals: compared.log_totals,
    })
}

/// The mean KL(reference ‖ candidate) of two `[position, vocabulary]` arrays of logits.
///
/// Infinite if the shapes differ, there are no rows or a logit is not finite, so that a broken
/// candidate ranks worst and meets no limit.
pub fn mean_kl(reference: ArrayView2<f32>, candidate: ArrayView2<f32>) -> f64 {
    if reference.dim() != candidate.dim() || reference.is_empty() {
        return f64::INFINITY;
    }
    let kl = |row| compare_logits(reference.row(row), candidate.row(row)).map(|row| row.kl);
    let mut kls: Vec<_> = (0..reference.nrows())
        .into_par_iter()
        .map(|row| kl(row).unwrap_or(f64::INFINITY))
        .collect();
    // Adding the smallest first loses the least.
    kls.sort_by(f64::total_cmp);
    kls.iter().sum::<f64>() / kls.len() as f64
}

fn contiguous(row: ArrayView1<'_, f32>) -> Cow<'_, [f32]> {
    row.to_slice().map_or_else(|| row.to_vec().into(), Into::into)
}
