//! The state that the tokens read so far have left, for one sequence or a batch.

mod sharing;

use std::ops::Range;
use std::sync::Arc;

use ort::session::{IoBinding, Session};
use ort::value::DynTensor;

use super::layout::Layout;
use super::state::Past;
use crate::session::{Allocation, TensorPool, Transfer, values};
use crate::{Error, Result};

/// A ragged cache's length is a power of two and at least this, so that few shapes need a CUDA graph.
const MIN_RAGGED_LENGTH: usize = 64;

/// What a [`Decoder`](crate::Decoder) has read of a sequence. [`Decoder::cache`](crate::Decoder::cache) makes one.
pub struct Cache {
    /// `None` if nothing is kept but the tokens, which each pass then reads again.
    pub(super) layout: Option<Arc<Layout>>,
    /// The tokens of each sequence. In the tensors, shorter ones are padded on the left, unless
    /// the layout is ragged.
    pub(super) rows: Vec<Vec<u32>>,
    /// The padding of the longest row, which a longer one has left behind.
    padding: usize,
    /// One for each past input. They stay on the provider's device from pass to pass.
    pub(super) tensors: Vec<DynTensor>,
    /// The length that `tensors` are shaped for: more than the rows', if they are updated in place.
    pub(super) allocated: usize,
    /// Holds `tensors` as both past and present, from one step to the next.
    pub(super) binding: Option<IoBinding>,
    /// The device memory of `tensors`, if they are updated in place.
    allocation: Allocation,
    /// The length to allocate for.
    pub(super) capacity: usize,
}

impl Cache {
    pub(super) fn new(layout: Option<Arc<Layout>>, capacity: usize) -> Self {
        Self {
            layout,
            rows: vec![Vec::new()],
            padding: 0,
            tensors: Vec::new(),
            allocated: 0,
            binding: None,
            allocation: Allocation::default(),
            capacity,
        }
    }

    /// A cache that keeps only the tokens.
    pub(crate) fn recomputing() -> Self {
        Self::new(None, 0)
    }

    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        self.rows.first().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn keeps_past(&self) -> bool {
        self.layout.is_some()
    }

    /// The columns in use.
    pub(super) fn width(&self) -> usize {
        self.padding + self.longest()
    }

    pub(super) fn can_cut_back(&self) -> bool {
        self.pasts().iter().all(|past| past.state.can_cut_back())
    }

    pub(super) fn longest(&self) -> usize {
        self.rows.iter().map(Vec::len).max().unwrap_or(0)
    }

    fn is_in_place(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| layout.in_place)
    }

    fn is_ragged(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| layout.is_ragged)
    }

    /// Where the first `count` tokens of a row of `length` tokens lie in the tensors.
    fn locate_tokens(&self, length: usize, count: usize) -> Range<usize> {
        let start = if self.is_ragged() { 0 } else { self.width() - length };
        start..start + count
    }

    fn pasts(&self) -> &[Past] {
        self.layout.as_ref().map_or(&[], |layout| &layout.pasts)
    }

    /// Makes an in-place cache at least `length` long.
    pub(super) fn reserve(&mut self, length: usize) -> Result<()> {
        if self.allocated < length {
            self.capacity =
                if length <= self.capacity { self.capacity } else { length + length / 2 };
            *self = self.select(0..self.rows.len())?;
        }
        Ok(())
    }

    /// Binds each tensor that is updated in place as both past and present.
    pub(super) fn bind_tensors(&mut self, session: &Session) -> Result<IoBinding> {
        let mut binding = session.create_binding().map_err(Error::run)?;
        let names = self.layout.iter().flat_map(|layout| layout.pasts.iter().zip(&layout.presents));
        for ((past, present), tensor) in names.zip(&mut self.tensors) {
            if past.state.updates_in_place() {
                binding.bind_input(&past.name, tensor).map_err(Error::run)?;
                binding.bind_output(present, tensor).map_err(Error::run)?;
            }
        }
        Ok(binding)
    }

    /// Forgets all but the first `length` tokens of a single sequence, or all of them if a state
    /// cannot be cut back.
    pub(super) fn truncate(&mut self, length: usize) -> Result<()> {
        if length >= self.width() {
            return Ok(());
        }
        if !self.can_cut_back() {
            *self = Self::new(self.layout.clone(), self.capacity);
            return Ok(());
        }
        self.rows.iter_mut().for_each(|row| row.truncate(length));
        if !self.is_in_place() {
            *self = self.select([0])?;
        }
        Ok(())
    }

    /// A cache of these rows, which may repeat.
    pub(crate) fn select(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::stack(&rows.into_iter().map(|row| (self, row)).collect::<Vec<_>>())
    }

    /// One cache of a row from each of several that share a decoder.
    pub(crate) fn stack(sources: &[(&Self, usize)]) -> Result<Self> {
        let capacity = sources.iter().map(|(cache, _)| cache.capacity).max().unwrap_or(0);
        let whole = sources.iter().map(|&(cache, row)| (cache, row, cache.rows[row].len()));
        Self::copy(&whole.collect::<Vec<_>>(), capacity)
    }

    /// A cache of the first so many tokens of each of these rows.
    fn copy(sources: &[(&Self, usize, usize)], capacity: usize) -> Result<Self> {
        let layout = sources.first().and_then(|(cache, ..)| cache.layout.clone());
        let rows = sources.iter().map(|&(cache, row, count)| cache.rows[row][..count].to_vec());
        let mut stacked = Self { rows: rows.collect(), ..Self::new(layout.clone(), capacity) };
        stacked.allocate_tensors()?;
        let mut transfer = Transfer::default();
        for (row, &(source, source_row, count)) in sources.iter().enumerate() {
            stacked.copy_row(row, (source, source_row, count), &mut transfer)?;
        }
        transfer.finish()?;
        Ok(stacked)
    }

    fn allocate_tensors(&mut self) -> Result<()> {
        let Some(layout) = &self.layout else { return Ok(()) };
        let (host_pool, length) = (TensorPool::default(), self.capacity.max(self.width()));
        let (pool, length) = match (layout.in_place, layout.is_ragged) {
            (false, _) => (&host_pool, self.width()),
            (true, false) => (&layout.pool, length),
            (true, true) => (&layout.pool, length.next_power_of_two().max(MIN_RAGGED_LENGTH)),
        };
        let specs =
            layout.pasts.iter().map(|past| (past.dtype, past.state.dims(self.rows.len(), length)));
        (self.tensors, self.allocation) = pool.allocate(&specs.collect::<Vec<_>>())?;
        self.allocated = length;
        Ok(())
    }

    /// Writes the state of the first `count` tokens of a row of `source` to `row`.
    fn copy_row(
        &mut self,
        row: usize,
        (source, source_row, count): (&Self, usize, usize),
        transfer: &mut Transfer,
    ) -> Result<()> {
        let to = self.locate_tokens(count, count);
        let from = source.locate_tokens(source.rows[source_row].len(), count);
        let pasts = self.layout.iter().flat_map(|layout| &layout.pasts);
        for ((past, target), tensor) in pasts.zip(&mut self.tensors).zip(&source.tensors) {
            let to = past.byte_spans(self.allocated, row, to.clone());
            let from = past.byte_spans(source.allocated, source_row, from.clone());
            transfer.copy_spans(target, tensor, to.zip(from))?;
        }
        Ok(())
    }

    /// Makes row `i` continue row `parents[i]`. All rows are equally long and share `common` tokens,
    /// so only what follows those is moved.
    pub(crate) fn reorder(&mut self, parents: &[usize], common: usize) -> Result<()> {
        if parents.len() != self.rows.len() || self.tensors.iter().any(values::is_on_device) {
            *self = self.select(parents.iter().copied())?;
            return Ok(());
        }
        let positions = common..self.width();
        let moves: Vec<_> =
            parents.iter().copied().enumerate().filter(|(row, parent)| row != parent).collect();
        let mut saved = Vec::new();
        let pasts = self.layout.iter().flat_map(|layout| &layout.pasts);
        for (past, tensor) in pasts.zip(&mut self.tensors) {
            let spans = |row| past.byte_spans(self.allocated, row, positions.clone());
            let bytes = values::bytes_mut(tensor);
            saved.clear();
            for span in moves.iter().flat_map(|&(_, parent)| spans(parent)) {
                saved.extend_from_slice(&bytes[span]);
            }
            let mut rest = saved.as_slice();
            for span in moves.iter().flat_map(|&(row, _)| spans(row)) {
                let part;
                (part, rest) = rest.split_at(span.len());
                bytes[span].copy_from_slice(part);
            }
        }
        self.rows = parents.iter().map(|&parent| self.rows[parent].clone()).collect();
        Ok(())
    }
}
