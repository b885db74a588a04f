//! Continuous batching: replies join and leave a shared pass between steps.

mod memory;
mod prefixes;
mod request;
mod rows;

use std::collections::VecDeque;

use self::memory::MemoryLimit;
use self::prefixes::Prefixes;
use self::request::Active;
pub use self::request::{Logprobs, Request, Ticket, Update};
use self::rows::{Rows, SPARE_TOKENS};
use super::Generator;
use super::sequence::check_finite;
use crate::{Cache, Error, Keep, Result};

/// The tokens of a prompt that one step reads while others wait for it.
const SHARED_CHUNK: usize = 64;

/// Decodes many requests together, each with its own settings.
///
/// On ortq's kernels a reply is exactly what [`Generator::generate`] gives, whatever runs beside it.
///
/// ```no_run
/// use ortq_runtime::{Generator, Request, Scheduler, Update};
///
/// # fn run(generator: Generator, prompt: Vec<u32>) -> Result<(), ortq_runtime::Error> {
/// let settings = generator.defaults().clone();
/// let mut scheduler = Scheduler::new(generator, 8, 512 << 20);
/// scheduler.submit(Request::new(prompt, settings))?;
/// while !scheduler.is_idle() {
///     for (_ticket, update) in scheduler.step() {
///         if let Update::Finished(reply) = update {
///             println!("{}", reply.text);
///         }
///     }
/// }
/// # Ok(())
/// # }
/// ```
pub struct Scheduler {
    generator: Generator,
    slots: usize,
    issued: u64,
    waiting: VecDeque<Active>,
    /// Those whose prompts are being read, the oldest first.
    reading: Vec<(Active, Option<Cache>)>,
    /// Turns at reading go by turns to the oldest prompt and to the one nearest its end.
    is_oldests_turn: bool,
    /// Replies that share a cache, and those that the graph cannot batch.
    together: Rows,
    alone: Vec<(Active, Cache)>,
    prefixes: Prefixes,
    memory_limit: MemoryLimit,
    updates: Vec<(Ticket, Update)>,
}

impl Scheduler {
    /// At most `slots` requests run at once. Finished ones leave up to `cache_bytes` of their
    /// caches, for later prompts that start alike.
    pub fn new(generator: Generator, slots: usize, cache_bytes: usize) -> Self {
        Self {
            memory_limit: MemoryLimit::new(&generator.engine.decoder, usize::MAX, 0),
            generator,
            slots: slots.max(1),
            issued: 0,
            waiting: VecDeque::new(),
            reading: Vec::new(),
            is_oldests_turn: false,
            together: Rows::default(),
            alone: Vec::new(),
            prefixes: Prefixes::new(cache_bytes),
            updates: Vec::new(),
        }
    }

    /// Limits all KV caches together, of running and of finished requests, to `max_bytes`, or to
    /// what one request of `context_length` tokens needs if that is more. Requests that do not fit
    /// wait. There is no limit by default.
    pub fn set_memory_limit(&mut self, max_bytes: usize, context_length: usize) {
        self.memory_limit =
            MemoryLimit::new(&self.generator.engine.decoder, max_bytes, context_length);
    }

    /// The memory that all KV caches take now.
    pub fn cache_bytes(&self) -> usize {
        let reading = self.reading.iter().filter_map(|(_, cache)| cache.as_ref());
        let single = reading.chain(self.alone.iter().map(|(_, cache)| cache));
        single.map(Cache::bytes).sum::<usize>() + self.together.bytes() + self.prefixes.bytes()
    }

    /// The model, for what is not batched.
    pub fn generator_mut(&mut self) -> &mut Generator {
        &mut self.generator
    }

    /// Checks a request and queues it.
    pub fn submit(&mut self, request: Request) -> Result<Ticket> {
        let active = Active::new(Ticket(self.issued), request, &self.generator)?;
        self.issued += 1;
        let ticket = active.ticket;
        self.waiting.push_back(active);
        Ok(ticket)
    }

    /// Frees the request's place. Nothing more is heard of it.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.retain(|active| active.ticket != ticket);
        if let Some((active, Some(cache))) = self.remove_running(ticket) {
            self.prefixes.store(&active, cache);
        }
    }

    fn remove_running(&mut self, ticket: Ticket) -> Option<(Active, Option<Cache>)> {
        let reading = self.reading.extract_if(.., |(active, _)| active.ticket == ticket).next();
        let alone = self.alone.extract_if(.., |(active, _)| active.ticket == ticket).next();
        let batched = self.together.remove(|active| active.ticket == ticket).pop();
        reading
            .or(alone.map(|(active, cache)| (active, Some(cache))))
            .or(batched.map(|(active, cache)| (active, cache.ok())))
    }

    /// How many requests have a slot.
    pub fn running(&self) -> usize {
        self.reading.len() + self.together.len() + self.alone.len()
    }

    /// How many wait for one.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.running() + self.waiting() == 0
    }

    /// Gives each running reply a token, and reads a part of one prompt.
    pub fn step(&mut self) -> Vec<(Ticket, Update)> {
        self.enforce_memory_limit();
        self.decode();
        self.admit_requests();
        if !self.reading.is_empty() {
            self.enforce_memory_limit();
        }
        self.read();
        std::mem::take(&mut self.updates)
    }

    fn decode(&mut self) {
        let (engine, updates) = (&mut self.generator.engine, &mut self.updates);
        let expects_more = !self.reading.is_empty() || !self.waiting.is_empty();
        if let Err(error) = self.together.step(engine, expects_more, &self.memory_limit, updates) {
            for active in std::mem::take(&mut self.together).into_members() {
                updates.push((active.ticket, Update::Failed(Error::run(&error))));
            }
        }
        for (active, cache) in &mut self.alone {
            if cache.is_full() {
                cache.set_capacity(self.memory_limit.plan_growth(active));
            }
            let logits = engine.decoder.step(cache, &[active.latest()]);
            match logits {
                Ok(logits) => active.advance(logits.last(), &engine.tokenizer, updates),
                Err(error) => active.fail(error),
            }
        }
        let decoder = &engine.decoder;
        let left = self.together.remove(|active| active.has_ended() || !active.can_batch(decoder));
        let ended: Vec<_> = self.alone.extract_if(.., |(active, _)| active.has_ended()).collect();
        let ended = ended.into_iter().map(|(active, cache)| (active, Ok(cache)));
        left.into_iter().chain(ended).for_each(|(active, cache)| self.place(active, cache));
    }

    fn read(&mut self) {
        self.is_oldests_turn ^= true;
        let unread = |(active, cache): &(Active, Option<Cache>)| {
            active.sequence.tokens.len() - cache.as_ref().map_or(0, |cache| cache.tokens().len())
        };
        let nearest = (0..self.reading.len()).min_by_key(|&index| unread(&self.reading[index]));
        let Some(nearest) = nearest else { return };
        let index = if self.is_oldests_turn { 0 } else { nearest };
        let (mut active, cache) = self.reading.remove(index);
        let cache = cache.map_or_else(|| self.first_cache(&mut active), Ok);
        let length = active.sequence.tokens.len();
        match cache.and_then(|cache| self.read_chunk(&mut active, cache)) {
            Ok(cache) if cache.tokens().len() < length => {
                self.reading.insert(index, (active, Some(cache)));
            }
            cache => self.place(active, cache),
        }
    }

    /// With as much of the prompt as any other cache has.
    fn first_cache(&mut self, active: &mut Active) -> Result<Cache> {
        let engine = &self.generator.engine;
        let mut empty = engine.new_cache(&active.sequence, &active.settings);
        empty.set_capacity(self.memory_limit.plan_capacity(active, SPARE_TOKENS));
        let is_reusable = empty.keeps_past() && !active.scores_prompt();
        let Some(scope) = active.cache_scope.as_ref().filter(|_| is_reusable) else {
            return Ok(empty);
        };
        let reading =
            self.reading.iter().filter_map(|(other, cache)| Some((other, cache.as_ref()?, 0)));
        let alone = self.alone.iter().map(|(other, cache)| (other, cache, 0));
        let in_use = reading.chain(alone).chain(self.together.rows());
        let in_use = in_use.filter(|(other, ..)| other.cache_scope == active.cache_scope);
        let in_use = in_use.map(|(_, cache, row)| (cache, row));
        let sequence = &mut active.sequence;
        let cache = self.prefixes.find(&engine.decoder, scope, &sequence.tokens, in_use, empty)?;
        // A preempted request keeps the count of its first prefill.
        if sequence.tokens.len() == sequence.prompt_length {
            sequence.cached_tokens = cache.tokens().len();
        }
        Ok(cache)
    }

    fn read_chunk(&mut self, active: &mut Active, mut cache: Cache) -> Result<Cache> {
        // Scoring keeps a row of logits for each token of a chunk.
        let uses_small_chunks = self.running() > 0 || active.scores_prompt();
        let engine = &mut self.generator.engine;
        let size = match cache.keeps_past() && engine.decoder.reads_chunks() {
            true if uses_small_chunks => active.settings.prefill_chunk_size.min(SHARED_CHUNK),
            true => active.settings.prefill_chunk_size,
            false => usize::MAX,
        };
        let (start, length) = (cache.tokens().len(), active.sequence.tokens.len());
        let end = start.saturating_add(size).min(length);
        let keep = if active.scores_prompt() { Keep::All } else { Keep::Last };
        let logits = engine.decoder.feed(&mut cache, &active.sequence.tokens[start..end], keep)?;
        match keep {
            Keep::All => active.score_prompt(start, &logits, &mut self.updates)?,
            // Fail now, before another request copies a prefix that has a NaN.
            Keep::Last => check_finite(logits.last(), end, end.min(active.sequence.prompt_length))?,
        }
        if end == length && !active.has_ended() {
            active.advance(logits.last(), &engine.tokenizer, &mut self.updates);
        }
        Ok(cache)
    }

    /// Sends a request whose prompt is read to where it goes on, or ends it.
    fn place(&mut self, mut active: Active, cache: Result<Cache>) {
        match cache {
            Err(error) => active.fail(error),
            Ok(_) if active.has_failed() => {}
            Ok(cache) if active.has_ended() => self.prefixes.store(&active, cache),
            Ok(cache) if cache.keeps_past() && active.can_batch(&self.generator.engine.decoder) => {
                return self.together.join(active, cache);
            }
            Ok(cache) => return self.alone.push((active, cache)),
        }
        self.updates.push(active.finish());
    }
}
