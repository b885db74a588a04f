//! Attention of some queries over one *span* of a cache, as in Flash-Decoding.
//!
//! Each span gives each query a *partial* result: its weighted sum of values, then the greatest
//! score and the sum of the weights. Spans lie at fixed positions and are merged in order, so a
//! token's result is the same however the work was shared out, in a prompt or alone.

use std::ops::Range;

use ndarray::ArrayView2;

use super::functions::{exp, tanh};
use super::lanes::{Element, LANES, Lanes};
use super::product::{MOST_ROWS, Product};
use crate::prefetch::{CACHE_LINE, prefetch};

/// The positions of a span.
pub(crate) const SPAN: usize = 128;
/// How far ahead a span's own keys are asked for, in case no earlier span has done that.
const KEYS_AHEAD: usize = 8;

/// The floats of one query's partial result, padded to whole cache lines.
pub(crate) const fn partial_length(head_size: usize) -> usize {
    head_size + LANES
}

/// One head's keys and values, each `[positions, head size]`.
#[derive(Clone, Copy)]
pub(crate) enum Cached<'a> {
    Float([&'a [f32]; 2]),
    /// With the scales of the keys' channels.
    Int8([&'a [i8]; 2], &'a [f32]),
}

/// Some neighbouring tokens' queries, with the one head of the cache that they share.
pub(crate) struct Head<'a> {
    /// `[tokens, query heads x size]`.
    pub queries: ArrayView2<'a, f32>,
    pub size: usize,
    /// No longer than the positions that are filled.
    pub cached: Cached<'a>,
    /// That of the first token.
    pub position: usize,
    /// How many positions a token sees, its own included.
    pub window: usize,
    pub scale: f32,
    pub cap: Option<f32>,
    /// From the first query's row on, with the steps to the next head's and the next token's.
    pub bias: Option<(&'a [f32], [usize; 2])>,
}

#[repr(align(64))]
struct Aligned<T>(T);

/// Writes a partial result for each query: token after token, and within a token head after head.
#[inline(always)]
pub(super) fn attend<L: Lanes>(head: &Head, span: usize, partials: &mut [f32]) {
    match head.cached {
        Cached::Float(cached) => head.attend::<L, f32>(cached, None, span * SPAN, partials),
        Cached::Int8(cached, scales) => {
            head.attend::<L, i8>(cached, Some(scales), span * SPAN, partials)
        }
    }
}

impl Head<'_> {
    #[inline(always)]
    fn attend<L: Lanes, E: Element>(
        &self,
        [keys, values]: [&[E]; 2],
        key_scales: Option<&[f32]>,
        start: usize,
        partials: &mut [f32],
    ) {
        let (size, length) = (self.size, partial_length(self.size));
        let (group, filled) = (self.queries.ncols() / size, keys.len() / size);
        let mut scores = Aligned([[0.0; SPAN]; MOST_ROWS]);
        let seen_by = |query: usize| {
            let end = self.position + query / group + 1;
            let within = |position: usize| position.min(filled).saturating_sub(start).min(SPAN);
            within(end.saturating_sub(self.window))..within(end)
        };
        for (block, partials) in partials.chunks_mut(MOST_ROWS * length).enumerate() {
            let (first, rows) = (block * MOST_ROWS, partials.len() / length);
            let count = seen_by(first + rows - 1).end;
            if seen_by(first).start >= count {
                partials.chunks_exact_mut(length).for_each(clear);
                continue;
            }
            // The scaled queries lie where their results will.
            for (index, partial) in (first..).zip(partials.chunks_exact_mut(length)) {
                let scaled = &mut partial[..size];
                let token = self.queries.row(index / group).to_slice().unwrap_or_default();
                for (scaled, x) in scaled.iter_mut().zip(&token[index % group * size..]) {
                    *scaled = x * self.scale;
                }
                for (scaled, scale) in scaled.iter_mut().zip(key_scales.unwrap_or_default()) {
                    *scaled *= scale;
                }
            }

            let place = start * size..(start + count) * size;
            let (keys, values, later) =
                (&keys[place.clone()], &values[place.clone()], &keys[place.end..]);
            let mut row = 0;
            while row < rows {
                let (queries, scores) = (&partials[row * length..], &mut scores.0[row..]);
                let ahead = (first + row == 0).then_some([values, later]);
                row += match rows - row {
                    4 if L::ARE_PLENTY => score::<L, E, 4>(queries, keys, size, ahead, scores),
                    3 if L::ARE_PLENTY => score::<L, E, 3>(queries, keys, size, ahead, scores),
                    2 if L::ARE_PLENTY => score::<L, E, 2>(queries, keys, size, ahead, scores),
                    _ => score::<L, E, 1>(queries, keys, size, ahead, scores),
                };
            }

            let each = scores.0.iter_mut().zip(partials.chunks_exact_mut(length));
            for (index, (scores, partial)) in (first..).zip(each) {
                let bias = self.bias.and_then(|(bias, [by_head, by_token])| {
                    bias.get(index % group * by_head + index / group * by_token + start..)
                });
                let scores = &mut scores[..count.next_multiple_of(LANES)];
                [partial[size], partial[size + 1]] = self.weigh::<L>(scores, seen_by(index), bias);
            }
            Product {
                left: scores.0.as_flattened(),
                left_stride: SPAN,
                rows,
                right: values,
                columns: size,
                output: partials,
                output_stride: length,
            }
            .compute::<L>();
        }
    }

    /// Turns scores into weights that are not yet divided by their sum. Gives the greatest score,
    /// and that sum.
    #[inline(always)]
    fn weigh<L: Lanes>(
        &self,
        scores: &mut [f32],
        seen: Range<usize>,
        bias: Option<&[f32]>,
    ) -> [f32; 2] {
        if let Some(cap) = self.cap {
            for score in scores.iter_mut() {
                *score = cap * tanh(*score / cap);
            }
        }
        for (score, bias) in scores.iter_mut().zip(bias.unwrap_or_default()) {
            *score += bias;
        }
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);

        let mut greatest = L::splat(f32::MIN);
        for scores in scores.as_chunks().0 {
            greatest = L::load(scores).max(greatest);
        }
        exponentiate::<L>(scores, greatest)
    }
}

/// Replaces scores, whose greatest is among `greatest`'s lanes, by their powers over that one's.
/// Gives the greatest score, and the sum of the powers.
#[inline(always)]
pub(super) fn exponentiate<L: Lanes>(scores: &mut [f32], mut greatest: L) -> [f32; 2] {
    for distance in [8, 4, 2, 1] {
        greatest = greatest.max(greatest.swapped(distance));
    }
    let greatest = greatest.to_array()[0];
    for score in scores.iter_mut() {
        *score = exp(*score - greatest);
    }
    let mut sums = L::splat(0.0);
    for weights in scores.as_chunks().0 {
        sums = sums.add(L::load(weights));
    }
    [greatest, sums.sum()]
}

/// Each of `ROWS` queries, which are a partial result apart, times each key. Returns `ROWS`.
///
/// As it goes, it asks for as much of what is `ahead`: the values, and the next span's keys.
#[inline(always)]
fn score<L: Lanes, E: Element, const ROWS: usize>(
    queries: &[f32],
    keys: &[E],
    size: usize,
    ahead: Option<[&[E]; 2]>,
    scores: &mut [[f32; SPAN]],
) -> usize {
    let (vectors, last) = (size / LANES, keys.len() / size - 1);
    let mut rows = [&queries.as_chunks::<LANES>().0[..vectors]; ROWS];
    for (row, vectors_of) in rows.iter_mut().enumerate() {
        *vectors_of = &queries[row * partial_length(size)..].as_chunks().0[..vectors];
    }
    for first in (0..=last).step_by(4) {
        if let Some([values, later]) = ahead {
            for element in (first * size..(first + 4) * size).step_by(CACHE_LINE / size_of::<E>()) {
                prefetch(keys.as_ptr().wrapping_add(element + KEYS_AHEAD * size).cast());
                prefetch(values.as_ptr().wrapping_add(element).cast());
                prefetch(later.as_ptr().wrapping_add(element.min(later.len())).cast());
            }
        }
        let mut four = [&keys.as_chunks::<LANES>().0[..vectors]; 4];
        for (position, key) in (first..).zip(&mut four) {
            *key = &keys.as_chunks().0[position.min(last) * vectors..][..vectors];
        }
        let mut sums = [[L::splat(0.0); 4]; ROWS];
        for vector in 0..vectors {
            for key in 0..4 {
                let channels = E::load::<L>(&four[key][vector]);
                for row in 0..ROWS {
                    sums[row][key] = L::load(&rows[row][vector]).mul_add(channels, sums[row][key]);
                }
            }
        }
        for row in 0..ROWS {
            scores[row][first..first + 4].copy_from_slice(&L::sums(sums[row]));
        }
    }
    ROWS
}

/// Makes it the partial result of no positions at all.
pub(crate) fn clear(partial: &mut [f32]) {
    partial.fill(0.0);
    partial[partial.len() - LANES] = f32::MIN;
}

/// Adds a later span's partial result to `total`.
pub(crate) fn merge(total: &mut [f32], later: &[f32]) {
    let size = total.len() - LANES;
    let greatest = total[size].max(later[size]);
    let factor = |own: f32| if own == greatest { 1.0 } else { (own - greatest).exp() };
    let (kept, added) = (factor(total[size]), factor(later[size]));
    total[size] = greatest;
    total[size + 1] = total[size + 1] * kept + later[size + 1] * added;
    total[..size].iter_mut().zip(later).for_each(|(sum, later)| *sum = *sum * kept + later * added);
}

/// The attention's result, from all of a query's partial ones. An int8 cache has `value_scales`.
pub(crate) fn finish(total: &[f32], value_scales: &[f32], output: &mut [f32]) {
    let weights = total[output.len() + 1];
    let factor = if weights == 0.0 { 0.0 } else { 1.0 / weights };
    output.iter_mut().zip(total).for_each(|(y, sum)| *y = sum * factor);
    output.iter_mut().zip(value_scales).for_each(|(y, scale)| *y *= scale);
}
