//! A state whose size does not depend on the text: a convolution's latest inputs, or the memory of
//! a recurrence. Both are `[batch, ...]`, and blend their tokens together.

use std::ops::Range;

use ortq_folder::Config;
use ortq_graph::{Dim, Graph, StatePair};

use super::kind::State;
use crate::{Error, Result};

/// What exporters call such states. A KV cache of fixed length has the same form, but cannot be
/// fed like one.
const NAMES: [&str; 3] = ["conv", "recurrent", "ssm"];
/// More than any model has for one sequence; it keeps a damaged file from asking for all memory.
const MOST_ELEMENTS: usize = 1 << 26;

struct Fixed {
    /// Of one sequence.
    shape: Vec<usize>,
}

pub(super) fn recognize(_: &Graph, pair: &StatePair, _: &Config) -> Result<Option<Box<dyn State>>> {
    let name = &pair.past.name;
    if !NAMES.iter().any(|kind| name.contains(kind)) {
        return Ok(None);
    }
    let declared = pair.past.declared.as_ref().and_then(|declared| declared.shape.as_ref());
    let shape = declared.and_then(|dims| dims.get(1..)?.iter().map(Dim::fixed).collect());
    let fits = |shape: &Vec<usize>| {
        let elements = shape.iter().try_fold(1usize, |count, size| count.checked_mul(*size));
        elements.is_some_and(|count| (1..=MOST_ELEMENTS).contains(&count))
    };
    match shape.filter(fits) {
        Some(shape) => Ok(Some(Box::new(Fixed { shape }))),
        None => Err(Error::NotADecoder(format!(
            "`{name}` must declare a usable size for every axis after the batch"
        ))),
    }
}

impl State for Fixed {
    fn dims(&self, rows: usize, _: usize) -> Vec<usize> {
        [&[rows], self.shape.as_slice()].concat()
    }

    fn spans(&self, _: usize, row: usize, _: Range<usize>) -> Vec<Range<usize>> {
        let size: usize = self.shape.iter().product();
        std::iter::once(row * size..(row + 1) * size).collect()
    }

    fn can_cut_back(&self) -> bool {
        false
    }

    fn updates_in_place(&self) -> bool {
        false
    }
}
