//! The replies that share one cache, a row each.
//!
//! Rebuilding the cache copies every row. So a row that is left stays vacant while a newcomer is
//! likely, who is then copied into it alone.

use super::super::engine::Engine;
use super::memory::MemoryLimit;
use super::request::{Active, Ticket, Update};
use crate::{Cache, Result};

/// A vacant row costs as much a step as any other, so it is not kept for longer than this.
const VACANT_STEPS: usize = 4;
/// The capacity of a new or rebuilt cache beyond its longest row.
pub(super) const SPARE_TOKENS: usize = 256;

#[derive(Default)]
pub(super) struct Rows {
    /// `None` if there are no members.
    cache: Option<Cache>,
    members: Vec<Option<Active>>,
    /// They get their rows at the next step.
    newcomers: Vec<(Active, Cache)>,
    vacant_steps: usize,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.members.iter().flatten().count() + self.newcomers.len()
    }

    pub fn join(&mut self, active: Active, cache: Cache) {
        self.newcomers.push((active, cache));
    }

    pub fn into_members(self) -> impl Iterator<Item = Active> {
        self.members.into_iter().flatten().chain(self.newcomers.into_iter().map(|new| new.0))
    }

    pub fn members(&self) -> impl Iterator<Item = &Active> {
        self.members.iter().flatten().chain(self.newcomers.iter().map(|(active, _)| active))
    }

    /// Each member, with the cache and the row that hold its tokens.
    pub fn rows(&self) -> impl Iterator<Item = (&Active, &Cache, usize)> {
        let members = self.members.iter().enumerate();
        let shared =
            members.filter_map(|(row, member)| Some((member.as_ref()?, self.cache.as_ref()?, row)));
        shared.chain(self.newcomers.iter().map(|(active, cache)| (active, cache, 0)))
    }

    /// The only member, if its cache has no other row.
    pub fn single_member(&self) -> Option<(&Active, &Cache)> {
        let (active, cache, _) = self.rows().next()?;
        (self.members.len() + self.newcomers.len() == 1).then_some((active, cache))
    }

    pub fn bytes(&self) -> usize {
        self.cache
            .iter()
            .chain(self.newcomers.iter().map(|(_, cache)| cache))
            .map(Cache::bytes)
            .sum()
    }

    /// Takes these members out, each with a cache of its own.
    pub fn remove(&mut self, leaves: impl Fn(&Active) -> bool) -> Vec<(Active, Result<Cache>)> {
        let newcomers = self.newcomers.extract_if(.., |(active, _)| leaves(active));
        let mut left: Vec<_> = newcomers.map(|(active, cache)| (active, Ok(cache))).collect();
        let is_single = self.members.len() == 1;
        for (row, member) in self.members.iter_mut().enumerate() {
            let Some(active) = member.take_if(|active| leaves(active)) else { continue };
            let own = match self.cache.take_if(|_| is_single) {
                Some(whole) => Some(Ok(whole)),
                None => self.cache.as_ref().map(|shared| Cache::gather(&[(shared, row)], 0)),
            };
            left.extend(own.map(|own| (active, own)));
        }
        if self.members.iter().all(Option::is_none) {
            (self.cache, self.members) = (None, Vec::new());
        }
        left
    }

    /// `expects_more` says that other requests are on their way here.
    pub fn step(
        &mut self,
        engine: &mut Engine,
        expects_more: bool,
        memory_limit: &MemoryLimit,
        updates: &mut Vec<(Ticket, Update)>,
    ) -> Result<()> {
        self.arrange(expects_more)?;
        let Some(cache) = &mut self.cache else { return Ok(()) };
        if let [Some(active)] = &self.members[..]
            && cache.is_full()
        {
            cache.set_capacity(memory_limit.plan_growth(active));
        }
        let latest = self.members.iter().map(|member| member.as_ref().map_or(0, Active::latest));
        let logits = engine.decoder.step(cache, &latest.collect::<Vec<_>>())?;
        for (member, logits) in self.members.iter_mut().zip(logits.rows()) {
            if let Some(active) = member {
                active.advance(logits, &engine.tokenizer, updates);
            }
        }
        Ok(())
    }

    fn arrange(&mut self, expects_more: bool) -> Result<()> {
        if let Some(cache) = &mut self.cache {
            for (row, member) in
                self.members.iter_mut().enumerate().filter(|(_, own)| own.is_none())
            {
                match self.newcomers.last() {
                    Some((_, own)) if cache.replace_row(row, own)? => {
                        *member = self.newcomers.pop().map(|(active, _)| active);
                        self.vacant_steps = 0;
                    }
                    _ => cache.vacate_row(row),
                }
            }
        }
        let vacant = self.members.iter().filter(|member| member.is_none()).count();
        self.vacant_steps = if vacant > 0 { self.vacant_steps + 1 } else { 0 };
        let patience = if expects_more { 4 * VACANT_STEPS } else { VACANT_STEPS };
        let is_full = self.members.len() > 1 && self.cache.as_ref().is_some_and(Cache::is_full);
        if self.newcomers.is_empty() && self.vacant_steps <= patience && !is_full {
            return Ok(());
        }
        if self.members.is_empty() && self.newcomers.len() == 1 {
            let (active, cache) = self.newcomers.remove(0);
            (self.cache, self.members) = (Some(cache), vec![Some(active)]);
            return Ok(());
        }
        let rows: Vec<_> = self.rows().map(|(_, cache, row)| (cache, row)).collect();
        self.cache = Some(Cache::gather(&rows, SPARE_TOKENS)?);
        self.members.retain(Option::is_some);
        self.members.extend(self.newcomers.drain(..).map(|(active, _)| Some(active)));
        self.vacant_steps = 0;
        Ok(())
    }
}
