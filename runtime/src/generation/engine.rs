//! What every way of generating shares: the model, its tokenizer and the reading of a prompt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::sequence::Sequence;
use super::settings::GenerationSettings;
use crate::{Cache, Decoder, Keep, Logits, Result, Tokenizer};

/// The most new tokens that a cache has room for at first. It grows if the reply does.
const FIRST_ROOM: usize = 256;

pub(super) struct Engine {
    pub decoder: Decoder,
    pub tokenizer: Arc<Tokenizer>,
    /// That of the last finished generation.
    pub cache: Option<Cache>,
    pub interrupt: Arc<AtomicBool>,
}

impl Engine {
    pub fn new_cache(&self, sequence: &Sequence, settings: &GenerationSettings) -> Cache {
        let start = sequence.prompt_length;
        let serves = settings.num_beams == 1
            || self.decoder.steps_together(start, start + sequence.limit, false);
        if settings.use_cache && serves {
            self.decoder.cache(start + sequence.limit.min(FIRST_ROOM))
        } else {
            Cache::recomputing()
        }
    }

    /// Feeds the part of `prompt` that `cache` lacks. Gives the last logits, or `None` if interrupted.
    pub fn read_prompt(
        &mut self,
        cache: &mut Cache,
        prompt: &[u32],
        settings: &GenerationSettings,
    ) -> Result<Option<Logits>> {
        let in_chunks = cache.keeps_past() && self.decoder.reads_chunks();
        let mut logits = None;
        for chunk in prompt[cache.tokens().len()..].chunks(if in_chunks {
            settings.prefill_chunk_size
        } else {
            usize::MAX
        }) {
            if self.is_interrupted() {
                return Ok(None);
            }
            logits = Some(self.decoder.feed(cache, chunk, Keep::Last)?);
        }
        Ok(logits)
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed)
    }
}
