//! Causal attention with grouped heads, on a KV cache that it appends to. It does what ONNX Runtime's
//! GroupQueryAttention does.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayView4, ArrayViewMut2, Axis, s};

use crate::floats::LANES;
use crate::floats::attention::{Cached, Head, SPAN, clear, finish, merge, partial_length};
use crate::floats::row::RowWork;
use crate::kernel::SupportedKernel;
use crate::team::Team;

/// Up to this many tokens, threads share out the cache. With more they share out the tokens, up
/// to this many a task.
const FEW_TOKENS: usize = 8;

/// A bias this low gives a position no weight.
const HIDDEN: f32 = -1e9;

/// The form of one layer's attention.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Attention {
    /// Of the queries.
    pub heads: usize,
    /// Of the keys and values, each of which serves equally many of the queries' heads.
    pub cached_heads: usize,
    /// The channels of a head: a multiple of 16.
    pub head_size: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// Bounds each score softly, before the bias is added.
    pub cap: Option<f32>,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// For an int8 cache, what one step is worth in each channel of the keys, and of the values.
    pub int8_scales: Option<[Vec<f32>; 2]>,
}

/// A layer's keys and then its values, each `[sequences, heads, capacity, head size]`.
#[non_exhaustive]
pub enum CacheData<'a> {
    /// As they are computed.
    Float([&'a mut [f32]; 2]),
    /// Rounded by the attention's [scales](Attention::int8_scales).
    Int8([&'a mut [i8]; 2]),
}

/// One layer's KV cache during a pass.
pub struct Cache<'a> {
    /// What earlier passes have left, with room for this one's tokens.
    pub data: CacheData<'a>,
    /// For each sequence, the position of its last token once this pass is done. One that is
    /// shorter than the pass is padded on the right.
    pub last_positions: &'a [i32],
    /// Added to the scores: `[sequences or 1, heads or 1, tokens, positions]`.
    pub bias: Option<ArrayView4<'a, f32>>,
}

impl Cache<'_> {
    /// The first positions of a sequence, which the bias hides from a pass of one token. Leaving them
    /// out saves their time, and adds the rest up in the order that the sequence has alone.
    fn left_padding(&self, sequence: usize) -> usize {
        let Some(bias) = self.bias.filter(|bias| matches!(bias.dim(), (_, 1, 1, _))) else {
            return 0;
        };
        let own = bias.slice(s![sequence % bias.dim().0, 0, 0, ..]);
        own.iter().take_while(|&&bias| bias <= HIDDEN).count()
    }

    fn lengths(&self) -> [usize; 2] {
        match &self.data {
            CacheData::Float([keys, values]) => [keys.len(), values.len()],
            CacheData::Int8([keys, values]) => [keys.len(), values.len()],
        }
    }
}

impl Attention {
    pub(super) fn width(&self, inputs: &[usize]) -> Option<usize> {
        let queries = self.heads.checked_mul(self.head_size)?;
        let cached = self.cached_heads.checked_mul(self.head_size)?;
        let fits = inputs == [queries, cached, cached]
            && self.heads.is_multiple_of(self.cached_heads)
            && self.head_size.is_multiple_of(LANES)
            && self.window != Some(0)
            && self.int8_scales.iter().flatten().all(|scales| scales.len() == cached);
        fits.then_some(queries)
    }

    pub(super) fn fits(&self, cache: &Cache, sequences: usize, tokens: usize) -> bool {
        let ([keys, values], a_position) =
            (cache.lengths(), sequences * self.cached_heads * self.head_size);
        let lengths = cache.last_positions.iter().map(|&last| (i64::from(last) + 1) as usize);
        let longest = lengths.max().unwrap_or(0);
        let bias_fits = |bias: &ArrayView4<f32>| {
            let (own_sequences, heads, own_tokens, positions) = bias.dim();
            [1, sequences].contains(&own_sequences)
                && [1, self.heads].contains(&heads)
                && own_tokens == tokens
                && positions >= longest
                && bias.is_standard_layout()
        };
        matches!(cache.data, CacheData::Int8(_)) == self.int8_scales.is_some()
            && keys == values
            && keys.is_multiple_of(a_position)
            && keys / a_position >= longest.max(tokens)
            && cache.last_positions.len() == sequences
            && cache.bias.as_ref().is_none_or(bias_fits)
    }

    /// For some of a sequence's `tokens`, from the `first` on. The cache must [fit](Self::fits).
    pub(super) fn on<'a, 'pass>(
        &'a self,
        kernel: SupportedKernel,
        cache: &'a mut Cache<'pass>,
        sequence: usize,
        tokens: usize,
        first: usize,
    ) -> Layer<'a, 'pass> {
        let filled = (i64::from(cache.last_positions[sequence]) + 1) as usize;
        let position = filled.saturating_sub(tokens) + first;
        let padding = cache.left_padding(sequence).min(position);
        let (position, filled) = (position - padding, filled - padding);
        Layer { attention: self, kernel, cache, sequence, first, padding, position, filled }
    }
}

/// Attention for some neighbouring tokens of one sequence.
pub(super) struct Layer<'a, 'pass> {
    attention: &'a Attention,
    kernel: SupportedKernel,
    cache: &'a mut Cache<'pass>,
    sequence: usize,
    /// The first token's number in the pass.
    first: usize,
    /// The slots of the cache before position 0.
    padding: usize,
    /// That of the first token.
    position: usize,
    /// The positions that the sequence has once the pass is done.
    filled: usize,
}

impl Layer<'_, '_> {
    /// Where these positions of a head lie in the cache.
    fn place(&self, head: usize, positions: Range<usize>) -> Range<usize> {
        let Attention { cached_heads, head_size, .. } = *self.attention;
        let a_head = self.cache.lengths()[0] / (self.cache.last_positions.len() * cached_heads);
        let start = (self.sequence * cached_heads + head) * a_head + self.padding * head_size;
        start + positions.start * head_size..start + positions.end * head_size
    }

    /// Those of a head's keys (0) or values (1); none for a float cache.
    fn scales(attention: &Attention, part: usize, head: usize) -> &[f32] {
        let size = attention.head_size;
        attention.int8_scales.as_ref().map_or(&[], |scales| &scales[part][head * size..][..size])
    }

    /// Writes the tokens' keys and values into the cache.
    pub fn append(&mut self, new: [ArrayView2<f32>; 2]) {
        let size = self.attention.head_size;
        for head in 0..self.attention.cached_heads {
            let place = self.place(head, self.position..self.position + new[0].nrows());
            for (part, new) in new.iter().enumerate() {
                let scales = Self::scales(self.attention, part, head);
                for (start, token) in place.clone().step_by(size).zip(new.rows()) {
                    let values = &token.to_slice().unwrap_or_default()[head * size..][..size];
                    match &mut self.cache.data {
                        CacheData::Float(data) => {
                            data[part][start..][..size].copy_from_slice(values)
                        }
                        CacheData::Int8(data) => {
                            let bytes = &mut data[part][start..][..size];
                            self.kernel
                                .compute(RowWork::Quantize { values, scales, bytes }, &mut []);
                        }
                    }
                }
            }
        }
    }

    /// `scratch` gives as many floats as it is asked for.
    pub fn attend<'s>(
        &self,
        team: &mut Team,
        queries: ArrayView2<f32>,
        mut output: ArrayViewMut2<f32>,
        scratch: impl FnOnce(usize) -> &'s mut [f32],
    ) {
        let Attention { heads, cached_heads, head_size, .. } = *self.attention;
        let (tokens, a_token) = (queries.nrows(), heads / cached_heads * partial_length(head_size));
        if tokens > FEW_TOKENS {
            let size = (tokens / (4 * team.threads())).clamp(1, FEW_TOKENS);
            return team.share(output, Axis(0), size, &|task, mut output| {
                let tokens = task * size..task * size + output.nrows();
                let mut both = vec![0.0; 2 * tokens.len() * a_token];
                let (totals, partials) = both.split_at_mut(tokens.len() * a_token);
                for index in 0..cached_heads {
                    let head = self.head(index, queries, tokens.clone());
                    let mut spans = self.spans(tokens.clone());
                    match spans.next() {
                        Some(first) => self.kernel.attend(&head, first, totals),
                        None => totals.chunks_exact_mut(partial_length(head_size)).for_each(clear),
                    }
                    for span in spans {
                        self.kernel.attend(&head, span, partials);
                        self.merge(totals, partials);
                    }
                    self.finish(index, totals, &mut output);
                }
            });
        }

        let (spans, length) = (self.spans(0..tokens), tokens * a_token);
        let shape = (cached_heads * spans.len(), length);
        let (totals, partials) = scratch((1 + shape.0) * length).split_at_mut(length);
        let Ok(mut partials) = ArrayViewMut2::from_shape(shape, partials) else { return };
        team.share(partials.view_mut(), Axis(0), 1, &|task, partials| {
            let head = self.head(task / spans.len(), queries, 0..tokens);
            let partials = partials.into_slice().unwrap_or_default();
            self.kernel.attend(&head, spans.start + task % spans.len(), partials);
        });
        let mut partials = partials.as_slice().unwrap_or_default().chunks_exact(length);
        for index in 0..cached_heads {
            totals.chunks_exact_mut(partial_length(head_size)).for_each(clear);
            partials.by_ref().take(spans.len()).for_each(|partials| self.merge(totals, partials));
            self.finish(index, totals, &mut output);
        }
    }

    /// Those that any of these tokens sees.
    fn spans(&self, tokens: Range<usize>) -> Range<usize> {
        let window = self.attention.window.unwrap_or(usize::MAX);
        let start = (self.position + tokens.start + 1).saturating_sub(window);
        start / SPAN..(self.position + tokens.end).min(self.filled).div_ceil(SPAN)
    }

    fn head<'h>(
        &'h self,
        index: usize,
        queries: ArrayView2<'h, f32>,
        tokens: Range<usize>,
    ) -> Head<'h> {
        let Attention { heads, cached_heads, head_size: size, scale, cap, window, .. } =
            *self.attention;
        let (group, place) = (heads / cached_heads, self.place(index, 0..self.filled));
        let cached = match &self.cache.data {
            CacheData::Float([keys, values]) => {
                Cached::Float([&keys[place.clone()], &values[place]])
            }
            CacheData::Int8([keys, values]) => Cached::Int8(
                [&keys[place.clone()], &values[place]],
                Self::scales(self.attention, 0, index),
            ),
        };
        let bias = self.cache.bias.as_ref().map(|bias| {
            let (sequences, heads, all_tokens, positions) = bias.dim();
            let head = self.sequence % sequences * heads + index * group % heads;
            let start = (head * all_tokens + self.first + tokens.start) * positions + self.padding;
            let by_head = if heads > 1 { all_tokens * positions } else { 0 };
            (&bias.as_slice().unwrap_or_default()[start..], [by_head, positions])
        });
        let (position, window) = (self.position + tokens.start, window.unwrap_or(usize::MAX));
        let queries =
            queries.slice_move(s![tokens, index * group * size..(index + 1) * group * size]);
        Head { queries, size, cached, position, window, scale, cap, bias }
    }

    fn merge(&self, totals: &mut [f32], partials: &[f32]) {
        let length = partial_length(self.attention.head_size);
        let each = totals.chunks_exact_mut(length).zip(partials.chunks_exact(length));
        each.for_each(|(total, partial)| merge(total, partial));
    }

    /// Writes the results of the queries that share a head of the cache.
    fn finish(&self, head: usize, totals: &[f32], output: &mut ArrayViewMut2<f32>) {
        let Attention { heads, cached_heads, head_size, .. } = *self.attention;
        let (group, scales) = (heads / cached_heads, Self::scales(self.attention, 1, head));
        let mut totals = totals.chunks_exact(partial_length(head_size));
        for token in output.rows_mut() {
            let results = token.into_slice().unwrap_or_default().chunks_exact_mut(head_size);
            for (result, total) in results.skip(head * group).take(group).zip(&mut totals) {
                finish(total, scales, result);
            }
        }
    }
}
