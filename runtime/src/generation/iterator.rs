//! One reply, a token at a time.

use super::beams;
use super::engine::Engine;
use super::reply::{Piece, Reply, StopReason};
use super::sequence::Sequence;
use super::settings::GenerationSettings;
use super::speculation::Drafter;
use crate::{Cache, Keep, Result};

/// A reply being generated: an iterator that computes one token a step, and ends after an error.
///
/// Beam search gives its first piece only when the search is over.
#[must_use = "nothing is generated until this is iterated or finished"]
pub struct Generation<'a> {
    engine: &'a mut Engine,
    drafter: Option<&'a mut Drafter>,
    settings: GenerationSettings,
    sequence: Sequence,
    cache: Cache,
    /// The rest of beam search's result.
    found: Option<std::vec::IntoIter<u32>>,
}

impl<'a> Generation<'a> {
    pub(super) fn new(
        engine: &'a mut Engine,
        drafter: Option<&'a mut Drafter>,
        settings: GenerationSettings,
        sequence: Sequence,
        cache: Cache,
    ) -> Self {
        Self { engine, drafter, settings, sequence, cache, found: None }
    }

    /// Generates what is left, and gives the whole reply.
    pub fn finish(mut self) -> Result<Reply> {
        self.try_for_each(|piece| piece.map(drop))?;
        if self.drafter.is_some() {
            // Guesses past the reply's end may be left in it.
            self.engine.decoder.rewind(&mut self.cache, &self.sequence.tokens)?;
        }
        self.engine.cache = Some(self.cache);
        Ok(self.sequence.into_reply())
    }

    /// `None` if interrupted.
    fn next_token(&mut self) -> Result<Option<u32>> {
        let Self { engine, drafter, settings, sequence, cache, found } = self;
        if let Some(tokens) = found {
            return Ok(tokens.next());
        }
        let logits = match (sequence.tokens[sequence.prompt_length..].last(), drafter) {
            (None, drafter) => {
                drafter.as_mut().map_or(Ok(()), |drafter| drafter.begin(sequence, settings))?;
                engine.read_prompt(cache, &sequence.tokens, settings)?
            }
            _ if engine.is_interrupted() => None,
            (_, Some(drafter)) => {
                return drafter.next_token(engine, cache, sequence, settings).map(Some);
            }
            (Some(&latest), None) => Some(engine.decoder.feed(cache, &[latest], Keep::Last)?),
        };
        let Some(logits) = logits else { return Ok(None) };
        if settings.num_beams > 1 {
            return Ok(found
                .insert(beams::search(engine, sequence, cache, logits, settings)?.into_iter())
                .next());
        }
        sequence.choose(logits.last(), settings).map(Some)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        if self.sequence.stop.is_some() {
            return None;
        }
        let token = self.next_token().transpose();
        let piece =
            token.map(|token| self.sequence.accept(token?, &self.engine.tokenizer, &self.settings));
        if !matches!(piece, Some(Ok(_))) {
            self.sequence.stop = Some(StopReason::Interrupted);
        }
        piece
    }
}
