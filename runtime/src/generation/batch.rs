//! Several prompts at once. Each is read alone, so no work goes into padding; then their caches are
//! stacked, and every pass gives each unfinished reply one token.

use super::engine::Engine;
use super::sequence::Sequence;
use super::settings::GenerationSettings;
use crate::{Cache, Result};

/// Runs every sequence to its end, unless interrupted.
pub(super) fn decode_together(
    engine: &mut Engine,
    sequences: &mut [Sequence],
    settings: &GenerationSettings,
) -> Result<()> {
    let (mut active, mut caches) = (Vec::new(), Vec::new());
    for sequence in sequences.iter_mut().filter(|sequence| sequence.stop.is_none()) {
        let mut cache = engine.new_cache(sequence, settings);
        let Some(logits) = engine.read_prompt(&mut cache, &sequence.tokens, settings)? else {
            return Ok(());
        };
        let token = sequence.choose(logits.last(), settings)?;
        sequence.accept(token, &engine.tokenizer, settings)?;
        if sequence.stop.is_none() {
            active.push(sequence);
            caches.push(cache);
        }
    }
    let mut cache = Cache::stack(&caches.iter().map(|cache| (cache, 0)).collect::<Vec<_>>())?;
    drop(caches);
    while !active.is_empty() && !engine.is_interrupted() {
        let latest: Vec<_> =
            active.iter().filter_map(|sequence| sequence.tokens.last().copied()).collect();
        let logits = engine.decoder.step(&mut cache, &latest)?;
        for (sequence, logits) in active.iter_mut().zip(logits.rows()) {
            let token = sequence.choose(logits, settings)?;
            sequence.accept(token, &engine.tokenizer, settings)?;
        }
        if active.iter().any(|sequence| sequence.stop.is_some()) {
            cache = cache.select((0..active.len()).filter(|&row| active[row].stop.is_none()))?;
            active.retain(|sequence| sequence.stop.is_none());
        }
    }
    Ok(())
}
