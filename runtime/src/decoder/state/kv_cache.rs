//! One attention layer's keys or values, float or int8: `[batch, heads, positions, head size]`.

use std::ops::Range;

use ortq_folder::Config;
use ortq_graph::{Graph, StatePair};

use super::kind::State;
use crate::{Error, Result};

/// More than any model has; it keeps a damaged file from asking for all memory.
const LARGEST_WIDTH: usize = 1 << 20;

struct KvCache {
    heads: usize,
    head_size: usize,
    in_place: bool,
}

pub(super) fn recognize(
    graph: &Graph,
    pair: &StatePair,
    config: &Config,
) -> Result<Option<Box<dyn State>>> {
    let shape = pair.past.declared.as_ref().and_then(|declared| declared.shape.as_deref());
    let (heads, head_size) = match shape {
        Some([_, heads, positions, head_size]) if positions.fixed().is_none() => {
            (heads.fixed(), head_size.fixed())
        }
        None => (None, None),
        _ => return Ok(None),
    };
    let name = &pair.past.name;
    let sizes =
        heads.or_else(|| config.key_value_heads()).zip(head_size.or_else(|| config.head_size()));
    let Some((heads, head_size)) = sizes else {
        return Err(Error::NotADecoder(format!(
            "neither the graph nor a config.json beside it gives the heads and head size of `{name}`"
        )));
    };
    if !(1..=LARGEST_WIDTH).contains(&heads.saturating_mul(head_size)) {
        return Err(Error::NotADecoder(format!("`{name}` has {heads} heads of size {head_size}")));
    }
    Ok(Some(Box::new(KvCache {
        heads,
        head_size,
        in_place: pair.shared_appender(graph).is_some(),
    })))
}

impl State for KvCache {
    fn dims(&self, rows: usize, length: usize) -> Vec<usize> {
        vec![rows, self.heads, length, self.head_size]
    }

    fn spans(&self, length: usize, row: usize, positions: Range<usize>) -> Vec<Range<usize>> {
        let span = |head| {
            let first = (row * self.heads + head) * length;
            (first + positions.start) * self.head_size..(first + positions.end) * self.head_size
        };
        (0..self.heads).map(span).collect()
    }

    fn can_cut_back(&self) -> bool {
        true
    }

    fn updates_in_place(&self) -> bool {
        self.in_place
    }
}
