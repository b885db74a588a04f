//! An encoder's attention, with no cache. It does what ONNX Runtime's MultiHeadAttention does.

use std::cell::RefCell;

use ndarray::{ArrayView2, ArrayView4, ArrayViewMut2, Axis, ShapeBuilder as _, s};

use crate::floats::bidirectional::WholeHead;
use crate::floats::constants::aligned;
use crate::floats::row::RowWork;
use crate::kernel::SupportedKernel;
use crate::team::Team;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// The form of one layer's attention, in which each token sees its whole sequence.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Bidirectional {
    /// Of the queries, the keys and the values alike.
    pub heads: usize,
    /// Multiplies each score.
    pub scale: f32,
}

/// What a [`Bidirectional`] step sees during a pass.
#[derive(Clone, Copy)]
pub struct Sight<'a> {
    /// For each row of the pass, zero if it is padding.
    pub mask: &'a [i32],
    /// Added to the scores: `[sequences or 1, heads or 1, tokens, tokens]`. The last two axes may
    /// instead be `[1, 2 * tokens - 1]`, with an entry for each distance from a query to a key.
    pub bias: Option<ArrayView4<'a, f32>>,
}

impl Bidirectional {
    pub(super) fn width(&self, inputs: &[usize]) -> Option<usize> {
        let width = *inputs.first()?;
        (inputs == [width; 3] && self.heads > 0 && width.is_multiple_of(self.heads))
            .then_some(width)
    }

    pub(super) fn fits(&self, sight: &Sight, sequences: usize, tokens: usize) -> bool {
        let bias_fits = |bias: &ArrayView4<f32>| {
            let (own_sequences, heads, queries, keys) = bias.dim();
            [1, sequences].contains(&own_sequences)
                && [1, self.heads].contains(&heads)
                && ([queries, keys] == [tokens; 2] || [queries, keys + 1] == [1, 2 * tokens])
                && bias.is_standard_layout()
        };
        sight.mask.len() == sequences * tokens && sight.bias.as_ref().is_none_or(bias_fits)
    }

    /// For all tokens of one sequence, with a task for each head. The sight must [fit](Self::fits).
    pub(super) fn attend(
        &self,
        (kernel, team): (SupportedKernel, &mut Team),
        (sight, sequence): (&Sight, usize),
        [queries, keys, values]: [ArrayView2<f32>; 3],
        mut output: ArrayViewMut2<f32>,
    ) {
        let (tokens, size) = (queries.nrows(), queries.ncols() / self.heads);
        let mask = &sight.mask[sequence * tokens..][..tokens];
        let is_text = |shown: &i32| *shown != 0;
        let Some((first, last)) = mask.iter().position(is_text).zip(mask.iter().rposition(is_text))
        else {
            return output.fill(0.0);
        };
        team.share(output, Axis(1), size, &|head, mut output| {
            let channels = head * size..(head + 1) * size;
            let bias = sight.bias.as_ref().map(|bias| {
                let (sequences, heads, ..) = bias.dim();
                let bias = bias.slice(s![sequence % sequences, head % heads, .., ..]);
                expand_distances(bias, tokens).slice_move(s![.., first..=last])
            });
            let head = WholeHead {
                queries: queries.slice(s![.., channels.clone()]),
                keys: keys.slice(s![first..=last, channels.clone()]),
                values: values.slice(s![first..=last, channels]),
                mask: &mask[first..=last],
                bias,
                scale: self.scale,
                output: output.view_mut(),
            };
            SCRATCH.with_borrow_mut(|scratch| {
                let scratch = aligned(scratch, head.scratch_length());
                kernel.compute(RowWork::Attend(head), scratch);
            });
        });
    }
}

/// `bias` as `[tokens, tokens]`. One row of entries by distance becomes overlapping views of that row.
fn expand_distances(bias: ArrayView2<f32>, tokens: usize) -> ArrayView2<f32> {
    let by_distance = bias.to_slice().filter(|_| bias.nrows() < tokens);
    let shape = (tokens, tokens).strides((1, 1));
    let expanded = by_distance.and_then(|row| ArrayView2::from_shape(shape, row).ok());
    expanded.map_or(bias, |rows| rows.slice_move(s![..;-1, ..]))
}
