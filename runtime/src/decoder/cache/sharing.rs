//! Moving sequences into and out of a cache that requests share.

use super::Cache;
use crate::Result;
use crate::session::Transfer;

impl Cache {
    /// One cache of these rows, with room for so many more tokens than the longest has.
    pub(crate) fn gather(sources: &[(&Self, usize)], room: usize) -> Result<Self> {
        let whole = sources.iter().map(|&(cache, row)| (cache, row, cache.rows[row].len()));
        let whole: Vec<_> = whole.collect();
        Self::copy(&whole, whole.iter().map(|source| source.2).max().unwrap_or(0) + room)
    }

    /// A cache of a row's first `length` tokens, with the capacity of `like`.
    pub(crate) fn start_of_row(&self, row: usize, length: usize, like: &Self) -> Result<Self> {
        Self::copy(&[(self, row, length)], like.capacity)
    }

    /// When it next grows, it is to the capacity of `like`.
    pub(crate) fn with_capacity_of(mut self, like: &Self) -> Self {
        self.capacity = self.capacity.max(like.capacity);
        self
    }

    /// The memory that its tensors take.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes_for(self.rows.len(), self.allocated)
    }

    /// The memory that its tensors would take for `row_count` rows of `length` tokens.
    pub(crate) fn bytes_for(&self, row_count: usize, length: usize) -> usize {
        let dims = |past: &super::Past| past.state.dims(row_count, length);
        self.pasts().iter().map(|past| past.bytes(dims(past).iter().product())).sum()
    }

    /// Whether each pass allocates new tensors for all of it.
    pub(crate) fn is_copied_each_step(&self) -> bool {
        !self.is_in_place()
    }

    /// Sets the length to which it next grows.
    pub(crate) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
    }

    /// Whether it should be gathered anew before it grows, since all its rows may be padded.
    pub(crate) fn is_full(&self) -> bool {
        if self.is_in_place() { self.width() >= self.allocated } else { self.padding > 0 }
    }

    /// Hides a row's tokens, so that attention has nothing to read there.
    pub(crate) fn vacate_row(&mut self, row: usize) {
        self.set_tokens(row, Vec::new());
    }

    /// Puts the one sequence of `source` in a row's place, if it fits, and says whether it did.
    pub(crate) fn replace_row(&mut self, row: usize, source: &Self) -> Result<bool> {
        let count = source.width();
        if count > if self.is_ragged() { self.allocated } else { self.width() } {
            return Ok(false);
        }
        let mut transfer = Transfer::default();
        // A masked position has weight 0, and 0 times a NaN that the previous row left is NaN.
        let pasts = self.layout.iter().flat_map(|layout| &layout.pasts);
        for (past, tensor) in pasts.zip(&mut self.tensors) {
            let row_bytes = past.bytes(past.state.dims(1, self.allocated).iter().product());
            transfer.fill_zeros(tensor, row * row_bytes..(row + 1) * row_bytes)?;
        }
        self.copy_row(row, (source, 0, count), &mut transfer)?;
        transfer.finish()?;
        self.set_tokens(row, source.tokens().to_vec());
        Ok(true)
    }

    fn set_tokens(&mut self, row: usize, tokens: Vec<u32>) {
        let width = self.width();
        self.rows[row] = tokens;
        self.padding = if self.is_ragged() { 0 } else { width - self.longest() };
    }
}
