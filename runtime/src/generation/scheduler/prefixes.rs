//! The caches of finished requests, for prompts of the same cache scope that start as those did.

use std::collections::VecDeque;

use super::request::Active;
use crate::{Cache, Decoder, Result};

/// Beyond this many, looking through them would cost more than small ones save.
const MAX_CACHES: usize = 32;
/// A conversation's cache is moved, not copied, if no more than this fraction (1/8) of it is lost.
/// Templates often rewrite the end of a reply.
const LOST_FRACTION_DIVISOR: usize = 8;

pub(super) struct Prefixes {
    /// The least recently used first.
    entries: VecDeque<Entry>,
    max_bytes: usize,
}

struct Entry {
    scope: String,
    cache: Cache,
    bytes: usize,
}

impl Prefixes {
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: VecDeque::new(), max_bytes }
    }

    /// Stores the cache of `active`, unless that request opted out.
    pub fn store(&mut self, active: &Active, cache: Cache) {
        let (Some(scope), bytes) = (&active.cache_scope, cache.bytes()) else { return };
        if !cache.keeps_past() || bytes > self.max_bytes {
            return;
        }
        self.entries.retain(|old| old.scope != *scope || old.cache.tokens() != cache.tokens());
        self.entries.push_back(Entry { scope: scope.clone(), cache, bytes });
        self.evict_to(self.max_bytes);
    }

    pub fn bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.bytes).sum()
    }

    pub fn evict_to(&mut self, max_bytes: usize) {
        while self.entries.len() > MAX_CACHES || self.bytes() > max_bytes {
            self.entries.pop_front();
        }
    }

    /// A cache with the longest prefix of `prompt` that is stored under `scope` or `in_use`; else `empty`.
    pub fn find<'a>(
        &mut self,
        decoder: &Decoder,
        scope: &str,
        prompt: &[u32],
        in_use: impl Iterator<Item = (&'a Cache, usize)>,
        empty: Cache,
    ) -> Result<Cache> {
        let usable = |(cache, row): (&Cache, usize)| decoder.reusable(cache, row, prompt);
        let running = in_use.map(|source| (usable(source), source)).max_by_key(|found| found.0);
        let stored = self.entries.iter().enumerate().filter(|(_, entry)| entry.scope == scope);
        let stored = stored.map(|(index, entry)| (usable((&entry.cache, 0)), index)).max();
        let stored = stored
            .filter(|&(length, _)| length > 0 && running.is_none_or(|running| length >= running.0));
        if let Some((length, index)) = stored
            && let Some(mut entry) = self.entries.remove(index)
        {
            let stored_length = entry.cache.tokens().len();
            if (stored_length - length) * LOST_FRACTION_DIVISOR <= stored_length {
                decoder.rewind(&mut entry.cache, prompt)?;
                return Ok(entry.cache.with_capacity_of(&empty));
            }
            let copy = entry.cache.start_of_row(0, length, &empty);
            self.entries.push_back(entry);
            return copy;
        }
        match running {
            Some((length @ 1.., (cache, row))) => cache.start_of_row(row, length, &empty),
            _ => Ok(empty),
        }
    }
}
