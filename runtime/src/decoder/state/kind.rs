//! What the cache must know of a tensor in order to start it, batch it and rewind it.

use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};

/// One tensor that a pass leaves for the next. Before the first token it is all zeros.
pub(crate) trait State: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Its shape for `rows` sequences of `length` tokens.
    fn dims(&self, rows: usize, length: usize) -> Vec<usize>;

    /// The runs of elements that hold what sequence `row` keeps of the tokens at `positions`, in a
    /// tensor shaped for `length` tokens. Equally many positions give runs of the same sizes.
    ///
    /// A state that blends its tokens together gives the whole row, whatever the positions.
    fn spans(&self, length: usize, row: usize, positions: Range<usize>) -> Vec<Range<usize>>;

    /// Whether it can forget the latest tokens and keep the earlier ones. If not, a sequence is
    /// read again from its start to go back.
    fn can_cut_back(&self) -> bool;

    /// Whether one buffer, shaped for more tokens than it holds, can be both the graph's input and
    /// its output. If not, each pass's output replaces it; and if it also grows, so do all the others'.
    fn updates_in_place(&self) -> bool;
}
