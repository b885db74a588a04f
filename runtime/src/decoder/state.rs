//! The named tensors that one pass leaves for the next, of whatever kind.

mod fixed;
mod kind;
mod kv_cache;
#[cfg(test)]
mod tests;

use std::ops::Range;

use ortq_folder::Config;
use ortq_graph::{DataType, Graph, StatePair};

use crate::{Error, Result};
use kind::State;

/// Gives the state if this pair of input and output is of its kind.
type Recognizer = fn(&Graph, &StatePair, &Config) -> Result<Option<Box<dyn State>>>;

/// Tried in order on each state input.
const KINDS: &[Recognizer] = &[fixed::recognize, kv_cache::recognize];

/// One state input of a graph.
pub(super) struct Past {
    pub name: String,
    pub dtype: DataType,
    pub state: Box<dyn State>,
}

impl Past {
    pub fn read(graph: &Graph, pair: &StatePair, config: &Config) -> Result<Self> {
        let name = pair.past.name.clone();
        let state = KINDS.iter().find_map(|recognize| recognize(graph, pair, config).transpose());
        match (state.transpose()?, &pair.past.declared) {
            (Some(state), Some(declared)) => Ok(Self { name, dtype: declared.dtype, state }),
            _ => Err(Error::NotADecoder(format!(
                "`{name}` is not a cache of [batch, heads, any length, head size]"
            ))),
        }
    }

    /// Whether its shape depends on how many tokens it holds.
    pub fn grows(&self) -> bool {
        self.state.dims(1, 0) != self.state.dims(1, 1)
    }

    /// The bytes that this many of its elements take.
    pub fn bytes(&self, elements: usize) -> usize {
        elements * self.dtype.bits().unwrap_or(0) / 8
    }

    /// [`State::spans`], in bytes.
    pub fn byte_spans(
        &self,
        length: usize,
        row: usize,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let spans = self.state.spans(length, row, positions).into_iter();
        spans.map(|span| self.bytes(span.start)..self.bytes(span.start) + self.bytes(span.len()))
    }
}
