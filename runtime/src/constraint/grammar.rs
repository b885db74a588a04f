//! A compiled constraint, and its state in one reply.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::StopReason;
use llguidance::{TokenParser, panic_utils};

use super::refused;
use crate::{Error, Result};

/// A lexer builds its automaton lazily, and keeps every state that a mask visits. Past this total
/// for one model, replies discard the states that their own text did not reach. It is llguidance's
/// count; the allocations are up to three times as large.
const MAX_TOTAL_LEXER_BYTES: usize = 24 << 20;
/// Past that total, a lexer fails if it is over this size without any states to discard.
const GUARANTEED_LEXER_BYTES: usize = 4 << 20;
/// A lexer is rebuilt only after it has grown by this much.
const MIN_DISCARDED_BYTES: usize = 1 << 20;

/// A [`Constraint`](super::Constraint) that a [`Vocabulary`](super::Vocabulary) has compiled, with
/// a position in one reply. Clones share the compiled form until they are first used.
#[derive(Clone)]
pub struct Grammar {
    compiled: Arc<Mutex<MeteredParser>>,
    parser: Option<Box<MeteredParser>>,
    /// The reply so far, from which `parser` can be rebuilt.
    tokens: Vec<u32>,
    /// The size of the lexer when it was compiled or last rebuilt.
    baseline_bytes: usize,
}

/// A parser whose lexer's size counts towards a shared total until it is dropped.
struct MeteredParser {
    parser: TokenParser,
    bytes: usize,
    total_bytes: Arc<AtomicUsize>,
}

impl Grammar {
    /// `total_bytes` is shared by all grammars of one model.
    pub(super) fn new(parser: TokenParser, total_bytes: Arc<AtomicUsize>) -> Result<Self> {
        let mut parser = MeteredParser { parser, bytes: 0, total_bytes };
        parser.run_operation(|parser| {
            parser.start_without_prompt();
            // Some errors only show in the first mask.
            parser.compute_mask().map_err(|error| error.to_string())
        })?;
        let baseline_bytes = parser.check_size()?;
        Ok(Self {
            compiled: Arc::new(Mutex::new(parser)),
            parser: None,
            tokens: Vec::new(),
            baseline_bytes,
        })
    }

    /// Gives `forbidden` to each token that may not come next.
    pub(crate) fn mask(&mut self, scores: &mut [f32], forbidden: f32) -> Result<()> {
        let allowed = self.parser_mut().run_operation(|parser| match parser.stop_reason() {
            StopReason::NotStopped => parser.compute_mask().map_err(|error| error.to_string()),
            _ => Ok(parser.token_env.tok_trie().eos_token_set()),
        })?;
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (scores, &word) in scores.chunks_mut(32).zip(words) {
            for (bit, score) in scores.iter_mut().enumerate() {
                *score = if word >> bit & 1 == 1 { *score } else { forbidden };
            }
        }
        Ok(())
    }

    /// Moves past `token`, and says whether nothing can follow it.
    pub(crate) fn advance(&mut self, token: u32) -> Result<bool> {
        self.tokens.push(token);
        let rebuild_bytes = self.baseline_bytes + MIN_DISCARDED_BYTES;
        let parser = self.parser_mut();
        if parser.bytes < rebuild_bytes || !parser.is_over_total_limit() {
            return parser.consume_tokens(&[token]);
        }
        self.parser = None;
        let tokens = self.tokens.clone();
        let is_complete = self.parser_mut().consume_tokens(&tokens)?;
        self.baseline_bytes = self.parser_mut().check_size()?;
        Ok(is_complete)
    }

    fn parser_mut(&mut self) -> &mut MeteredParser {
        self.parser.get_or_insert_with(|| {
            Box::new(self.compiled.lock().unwrap_or_else(PoisonError::into_inner).clone())
        })
    }
}

impl MeteredParser {
    /// Returns whether nothing can follow `tokens`.
    fn consume_tokens(&mut self, tokens: &[u32]) -> Result<bool> {
        self.run_operation(|parser| {
            for &token in tokens {
                let result = parser.consume_token(token).and_then(|_| parser.check_stop());
                result.map_err(|error| error.to_string())?;
            }
            Ok(parser.stop_reason() != StopReason::NotStopped)
        })
    }

    fn is_over_total_limit(&self) -> bool {
        self.total_bytes.load(Ordering::Relaxed) > MAX_TOTAL_LEXER_BYTES
    }

    /// Returns the size of a lexer that has no states to discard, if that is within the limits.
    fn check_size(&self) -> Result<usize> {
        if self.bytes <= GUARANTEED_LEXER_BYTES || !self.is_over_total_limit() {
            return Ok(self.bytes);
        }
        Err(Error::Constraint(format!(
            "its automaton takes {} MB, and those of all replies may take {} MB together",
            self.bytes >> 20,
            MAX_TOTAL_LEXER_BYTES >> 20
        )))
    }

    /// Updates the lexer's size after `operation`. A panic inside llguidance is an error.
    fn run_operation<T>(
        &mut self,
        operation: impl FnOnce(&mut TokenParser) -> Result<T, String>,
    ) -> Result<T> {
        let result =
            panic_utils::catch_unwind(AssertUnwindSafe(|| Ok(operation(&mut self.parser))));
        let value = result.map_err(refused)?.map_err(refused)?;
        let growth = self.parser.parser.lexer_stats().num_bytes.saturating_sub(self.bytes);
        self.bytes += growth;
        self.total_bytes.fetch_add(growth, Ordering::Relaxed);
        Ok(value)
    }
}

impl Clone for MeteredParser {
    fn clone(&self) -> Self {
        // A plain clone shares the lexer, and so its limit on states.
        Self { parser: self.parser.deep_clone(), bytes: 0, total_bytes: self.total_bytes.clone() }
    }
}

impl Drop for MeteredParser {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
