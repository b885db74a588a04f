//! Divergence between two models' next-token distributions, reduced as the logits arrive.

use std::ops::Range;

use ndarray::{ArrayView1, ArrayView2};
use ortq_runtime::{LogitComparison, compare_logits};
use rayon::prelude::*;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;

/// How far a candidate's predictions are from a reference's.
///
/// If any logit of the candidate was not finite, the KL figures and its perplexity are infinite,
/// which JSON writes as `null`. They read back as infinite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredDivergence")]
pub struct Divergence {
    /// The mean over positions of KL(reference ‖ candidate), in nats.
    pub kl: f64,
    /// The standard error of `kl`, taking positions as independent.
    pub kl_stderr: f64,
    /// The KL that 99% of positions are under.
    pub kl_p99: f64,
    /// The KL of the worst position.
    pub kl_max: f64,
    /// The share of positions where both models rank the same token first.
    pub same_top: f64,
    /// The reference's perplexity. `None`, like the other two, if no next token was known.
    pub ppl_reference: Option<f64>,
    /// The candidate's perplexity on the same tokens.
    pub ppl_candidate: Option<f64>,
    /// The candidate's perplexity over the reference's: 1 if nothing was lost.
    pub ppl_ratio: Option<f64>,
    /// How many positions were scored.
    pub positions: usize,
    /// Positions where the candidate gave a NaN or an infinity.
    pub non_finite: usize,
}

/// A [`Divergence`] as JSON holds it, with `null` both for what is infinite and for what is absent.
#[derive(Deserialize)]
struct StoredDivergence {
    #[serde(deserialize_with = "infinite_if_null")]
    kl: f64,
    #[serde(deserialize_with = "infinite_if_null")]
    kl_stderr: f64,
    #[serde(deserialize_with = "infinite_if_null")]
    kl_p99: f64,
    #[serde(deserialize_with = "infinite_if_null")]
    kl_max: f64,
    same_top: f64,
    ppl_reference: Option<f64>,
    ppl_candidate: Option<f64>,
    ppl_ratio: Option<f64>,
    positions: usize,
    non_finite: usize,
}

pub(crate) fn infinite_if_null<'de, D: Deserializer<'de>>(figure: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(figure)?.unwrap_or(f64::INFINITY))
}

impl From<StoredDivergence> for Divergence {
    fn from(stored: StoredDivergence) -> Self {
        // The perplexities are absent all together, so a null beside a number was infinite.
        let perplexities = [stored.ppl_reference, stored.ppl_candidate, stored.ppl_ratio];
        let infinite = perplexities.iter().any(Option::is_some).then_some(f64::INFINITY);
        let [ppl_reference, ppl_candidate, ppl_ratio] = perplexities.map(|ppl| ppl.or(infinite));
        Self {
            kl: stored.kl,
            kl_stderr: stored.kl_stderr,
            kl_p99: stored.kl_p99,
            kl_max: stored.kl_max,
            same_top: stored.same_top,
            ppl_reference,
            ppl_candidate,
            ppl_ratio,
            positions: stored.positions,
            non_finite: stored.non_finite,
        }
    }
}

/// One bar of a histogram of KL: the positions from the bar before it up to `below`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bin {
    /// `None` for the last bar, which has no upper end.
    pub below: Option<f64>,
    /// How many positions fall in the bar.
    pub positions: usize,
}

const BIN_ENDS: [f64; 13] =
    [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// Collects a [`Divergence`], keeping a few numbers a position and none of the logits.
#[derive(Clone, Debug, Default)]
pub struct Accumulator {
    positions: Vec<Position>,
}

#[derive(Clone, Copy, Debug)]
struct Position {
    kl: f64,
    same_top: bool,
    top_tokens: [u32; 2],
    /// −ln p(next token) under the reference and the candidate.
    surprise: Option<[f64; 2]>,
}

impl Accumulator {
    /// Scores two `[position, vocabulary]` arrays of logits. `next_tokens[row]` is the token that
    /// followed that position; rows past its end count for everything but the perplexities.
    pub fn add(
        &mut self,
        reference: ArrayView2<f32>,
        candidate: ArrayView2<f32>,
        next_tokens: &[u32],
    ) -> Result<(), Error> {
        if reference.dim() != candidate.dim() {
            return Err(Error::Shapes { reference: reference.dim(), candidate: candidate.dim() });
        }
        let scored: Result<Vec<_>, _> = (0..reference.nrows())
            .into_par_iter()
            .map(|row| score(reference.row(row), candidate.row(row), next_tokens.get(row).copied()))
            .collect();
        self.positions.extend(scored?);
        Ok(())
    }

    /// Figures that were measured in another way, one a position, to be summed up as KL is.
    pub(crate) fn of_values(values: &[f64]) -> Self {
        let position = |&kl| Position { kl, same_top: false, top_tokens: [0; 2], surprise: None };
        Self { positions: values.iter().map(position).collect() }
    }

    /// Appends the positions that another has scored.
    pub fn merge(&mut self, other: &Self) {
        self.positions.extend_from_slice(&other.positions);
    }

    /// The KL of each position, in the order they were added.
    pub fn kls(&self) -> impl ExactSizeIterator<Item = f64> + '_ {
        self.positions.iter().map(|position| position.kl)
    }

    /// The index, KL and top tokens of the worst position; of equals, the first.
    pub(crate) fn worst(&self) -> Option<(usize, f64, [u32; 2])> {
        let positions = self.positions.iter().enumerate().rev();
        let (index, worst) = positions.max_by(|(_, a), (_, b)| a.kl.total_cmp(&b.kl))?;
        Some((index, worst.kl, worst.top_tokens))
    }

    /// Only the positions at `range`, counted in the order they were added.
    pub fn part(&self, range: Range<usize>) -> Self {
        Self {
            positions: self.positions.iter().take(range.end).skip(range.start).copied().collect(),
        }
    }

    /// The positions by KL, two bars to a power of ten.
    pub fn histogram(&self) -> Vec<Bin> {
        let ends = BIN_ENDS.into_iter().map(Some).chain([None]);
        let mut bins: Vec<_> = ends.map(|below| Bin { below, positions: 0 }).collect();
        for kl in self.kls() {
            bins[BIN_ENDS.partition_point(|&end| end <= kl)].positions += 1;
        }
        bins
    }

    /// The figures over all positions so far. Fails if there are none.
    pub fn summary(&self) -> Result<Divergence, Error> {
        let mut kls: Vec<f64> = self.kls().collect();
        kls.sort_by(f64::total_cmp);
        let &kl_max = kls.last().ok_or(Error::NothingScored)?;
        let count = kls.len() as f64;
        let kl = kls.iter().sum::<f64>() / count;
        let variance =
            kls.iter().map(|one| (one - kl).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        let if_finite = |figure| if kl.is_finite() { figure } else { f64::INFINITY };

        let surprises: Vec<_> =
            self.positions.iter().filter_map(|position| position.surprise).collect();
        let perplexity = |surprise: fn(&[f64; 2]) -> f64| {
            let total: f64 = surprises.iter().map(surprise).sum();
            (!surprises.is_empty()).then(|| (total / surprises.len() as f64).exp())
        };
        Ok(Divergence {
            kl,
            kl_stderr: if_finite((variance / count).sqrt()),
            kl_p99: if_finite(quantile(&kls, 0.99)),
            kl_max,
            same_top: self.positions.iter().filter(|position| position.same_top).count() as f64
                / count,
            ppl_reference: perplexity(|[reference, _]| *reference),
            ppl_candidate: perplexity(|[_, candidate]| *candidate),
            ppl_ratio: perplexity(|[reference, candidate]| candidate - reference),
            positions: kls.len(),
            non_finite: kls.iter().filter(|one| !one.is_finite()).count(),
        })
    }
}

fn score(
    reference: ArrayView1<f32>,
    candidate: ArrayView1<f32>,
    next: Option<u32>,
) -> Result<Position, Error> {
    if let Some(token) = next.filter(|&token| token as usize >= reference.len()) {
        return Err(Error::Token { token, vocabulary: reference.len() });
    }
    let LogitComparison { kl, same_top, top_tokens, log_totals, .. } =
        compare_logits(reference, candidate).ok_or(Error::NonFiniteReference)?;
    let surprise = |token: u32| {
        let logit = |row: ArrayView1<f32>| f64::from(row[token as usize]);
        // A broken candidate still leaves the reference's own perplexity to report.
        let own = if kl.is_finite() { log_totals[1] - logit(candidate) } else { f64::INFINITY };
        [log_totals[0] - logit(reference), own]
    };
    Ok(Position {
        kl,
        same_top,
        top_tokens: top_tokens.map(|token| token as u32),
        surprise: next.map(surprise),
    })
}

/// Interpolates between neighbours of a sorted, non-empty list, as NumPy does.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let place = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}
