//! The scheduler's limit on the memory of its KV caches.
//!
//! Requests are admitted by their current length, since most end long before their token limit.
//! When the running ones outgrow the limit, the newest is preempted: its cache is released, and
//! its tokens are prefilled again once it fits.

use super::Scheduler;
use super::request::Active;
use super::rows::SPARE_TOKENS;
use crate::{Cache, Decoder};

/// The limit, with the size of one model's cache as a function of its length.
#[derive(Clone, Copy)]
pub(super) struct MemoryLimit {
    max_bytes: usize,
    /// The size of a row without tokens: its recurrent states.
    row_bytes: usize,
    token_bytes: usize,
}

impl MemoryLimit {
    /// The limit is at least what one request of `context_length` tokens needs.
    pub fn new(decoder: &Decoder, max_bytes: usize, context_length: usize) -> Self {
        let cache = decoder.cache(0);
        let row_bytes = cache.bytes_for(1, 0);
        let limit = Self { max_bytes, row_bytes, token_bytes: cache.bytes_for(1, 1) - row_bytes };
        let copy_count = if cache.is_copied_each_step() { 2 } else { 1 };
        Self { max_bytes: max_bytes.max(limit.cache_bytes(copy_count, context_length)), ..limit }
    }

    fn cache_bytes(&self, row_count: usize, length: usize) -> usize {
        length
            .saturating_mul(self.token_bytes)
            .saturating_add(self.row_bytes)
            .saturating_mul(row_count)
    }

    /// The capacity for a cache of this request alone, with `spare_tokens` beyond its length.
    pub fn plan_capacity(&self, active: &Active, spare_tokens: usize) -> usize {
        let sequence = &active.sequence;
        let max_length = sequence.prompt_length.saturating_add(sequence.limit);
        let capacity = (sequence.tokens.len() + spare_tokens).min(max_length);
        // A cache grows by a copy. Where two would not fit, it gets its final size now.
        if self.cache_bytes(2, capacity) > self.max_bytes { max_length } else { capacity }
    }

    /// The capacity to which this request's own cache grows once it is full.
    pub fn plan_growth(&self, active: &Active) -> usize {
        let capacity =
            self.plan_capacity(active, (active.sequence.tokens.len() / 2).max(SPARE_TOKENS));
        match self.cache_bytes(2, capacity) > self.max_bytes {
            true => self.plan_capacity(active, SPARE_TOKENS),
            false => capacity,
        }
    }

    /// What the next step allocates for a cache of this request alone.
    fn step_bytes(&self, active: &Active, cache: &Cache) -> usize {
        match cache.is_copied_each_step() {
            true => self.cache_bytes(1, active.sequence.tokens.len()),
            false if cache.is_full() => self.cache_bytes(1, self.plan_growth(active)),
            false => 0,
        }
    }
}

impl Scheduler {
    /// Moves waiting requests, in order, to the free slots while their caches fit.
    pub(super) fn admit_requests(&mut self) {
        while self.running() < self.slots
            && let Some(active) = self.waiting.pop_front()
        {
            self.reading.push((active, None));
            if self.running() > 1 && self.count_free_bytes().is_none() {
                self.reading
                    .pop()
                    .into_iter()
                    .for_each(|(active, _)| self.waiting.push_front(active));
                break;
            }
        }
    }

    /// Preempts requests until the next step fits, and evicts the prefixes that do not fit beside it.
    pub(super) fn enforce_memory_limit(&mut self) {
        loop {
            if let Some(free_bytes) = self.count_free_bytes() {
                return self.prefixes.evict_to(free_bytes);
            }
            // A single request that has no cache yet cannot need less.
            let is_minimal = self.running() == 1 && !self.reading.is_empty();
            let newest =
                self.running_requests().map(|active| active.ticket).max_by_key(|ticket| ticket.0);
            self.prefixes.evict_to(0);
            match newest.filter(|_| !is_minimal).and_then(|ticket| self.remove_running(ticket)) {
                Some((active, _)) => self.waiting.push_front(active),
                None => return,
            }
        }
    }

    fn running_requests(&self) -> impl Iterator<Item = &Active> {
        let reading = self.reading.iter().map(|(active, _)| active);
        reading.chain(self.alone.iter().map(|(active, _)| active)).chain(self.together.members())
    }

    /// What the limit leaves beside the running requests' caches and the next step's copies.
    /// `None` if those exceed it.
    fn count_free_bytes(&self) -> Option<usize> {
        let limit = &self.memory_limit;
        let lengths = self.running_requests().map(|active| active.sequence.tokens.len());
        let row_length = lengths.max().unwrap_or(0) + SPARE_TOKENS;
        // Every row of a batch is as long as the longest, and rebuilding it needs two copies.
        if self.running() > 1 && limit.cache_bytes(2 * self.running(), row_length) > limit.max_bytes
        {
            return None;
        }
        let reading = self.reading.iter().map(|(active, cache)| {
            let allocated = cache.as_ref().map_or(0, Cache::bytes);
            let is_sufficient = allocated >= limit.cache_bytes(1, active.sequence.tokens.len());
            let planned = limit.cache_bytes(1, limit.plan_capacity(active, SPARE_TOKENS));
            allocated.saturating_add(if is_sufficient { 0 } else { planned })
        });
        let alone = self
            .alone
            .iter()
            .map(|(active, cache)| cache.bytes() + limit.step_bytes(active, cache));
        let batch_copy = match self.together.single_member() {
            Some((active, cache)) => limit.step_bytes(active, cache),
            None => limit.cache_bytes(self.together.len(), row_length),
        };
        let required = reading.chain(alone).chain([self.together.bytes(), batch_copy]);
        limit.max_bytes.checked_sub(required.fold(0, usize::saturating_add))
    }
}
