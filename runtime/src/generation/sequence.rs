//! One reply in the making: choosing its next token, turning tokens into text, and stopping.

use ortq_folder::{TextStream, certain_length, find_stop_string};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::loops::{Loop, LoopDetector};
use super::reply::{Piece, Reply, Speculated, StopReason};
use super::scores;
use super::settings::GenerationSettings;
use crate::{Error, Grammar, Result, Tokenizer};

/// `settings.stop_tokens` here and below already includes the model's own.
pub(super) struct Sequence {
    /// The prompt, then the reply.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub cached_tokens: usize,
    pub speculated: Option<Speculated>,
    /// The most tokens the reply may have, and what sets that limit.
    pub limit: usize,
    limit_reason: StopReason,
    pub stop: Option<StopReason>,
    pub random: ChaCha8Rng,
    pub grammar: Option<Grammar>,
    pub logit_bias: Vec<(u32, f32)>,
    scores: Vec<f32>,
    stream: TextStream,
    text: String,
    /// How many bytes of `text` have been given out.
    given: usize,
    detector: LoopDetector,
    repetition: Option<Loop>,
}

impl Sequence {
    pub fn new(
        prompt: &[u32],
        settings: &GenerationSettings,
        context: Option<usize>,
        stream: TextStream,
    ) -> Result<Self> {
        let context = context.unwrap_or(usize::MAX);
        if prompt.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        if prompt.len() >= context {
            return Err(Error::ContextExceeded { tokens: prompt.len(), context });
        }
        let (limit, limit_reason) = match context - prompt.len() {
            room if room < settings.max_new_tokens => (room, StopReason::ContextLength),
            _ => (settings.max_new_tokens, StopReason::MaxNewTokens),
        };
        Ok(Self {
            tokens: prompt.to_vec(),
            prompt_length: prompt.len(),
            cached_tokens: 0,
            speculated: None,
            limit,
            limit_reason,
            stop: (limit == 0).then_some(limit_reason),
            random: ChaCha8Rng::seed_from_u64(settings.seed),
            grammar: None,
            logit_bias: Vec::new(),
            scores: Vec::new(),
            stream,
            text: String::new(),
            given: 0,
            detector: LoopDetector::new(),
            repetition: None,
        })
    }

    pub fn choose(&mut self, logits: &[f32], settings: &GenerationSettings) -> Result<u32> {
        check_finite(logits, self.tokens.len(), self.prompt_length)?;
        logits.clone_into(&mut self.scores);
        for &(token, bias) in &self.logit_bias {
            self.scores.iter_mut().skip(token as usize).take(1).for_each(|score| *score += bias);
        }
        if let Some(grammar) = &mut self.grammar {
            grammar.mask(&mut self.scores, scores::FORBIDDEN)?;
        }
        let Self { scores, tokens, prompt_length, random, .. } = self;
        let token = scores::choose(scores, tokens, *prompt_length, settings, random);
        token.ok_or(Error::NoTokenAllowed { step: self.tokens.len() - self.prompt_length + 1 })
    }

    pub fn accept(
        &mut self,
        token: u32,
        tokenizer: &Tokenizer,
        settings: &GenerationSettings,
    ) -> Result<Piece> {
        self.tokens.push(token);
        let reply = &self.tokens[self.prompt_length..];
        self.repetition = self.repetition.or_else(|| self.detector.observe(reply));
        if settings.stop_tokens.contains(&token) {
            self.stop = Some(StopReason::StopToken);
        } else {
            self.text += &self.stream.push(tokenizer.as_ref(), token)?;
            if self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.advance(token))? {
                self.stop = Some(StopReason::Complete);
            } else if settings.stop_on_loop && self.repetition.is_some() {
                self.stop = Some(StopReason::Loop);
            } else if reply.len() >= self.limit {
                self.stop = Some(self.limit_reason);
            }
        }

        let mut settled = self.text.len();
        if self.stop.is_some() || !settings.stop_strings.is_empty() {
            // A stop string can end in text that the stream still holds, such as a newline's byte token.
            self.text += &self.stream.held_back(tokenizer.as_ref(), &[])?;
            if let Some(start) = find_stop_string(&self.text[self.given..], &settings.stop_strings)
            {
                self.stop = Some(StopReason::StopString);
                settled = self.given + start;
            } else if self.stop.is_some() {
                settled = self.text.len();
            }
            self.text.truncate(settled);
        }
        let fresh = &self.text[self.given..];
        let length = if self.stop.is_some() {
            fresh.len()
        } else {
            certain_length(fresh, &settings.stop_strings)
        };
        self.given += length;
        Ok(Piece { token, text: fresh[..length].to_owned() })
    }

    /// Whether `reply` would end this sequence, which has accepted no token yet.
    pub fn is_ended_by(
        &self,
        reply: &[u32],
        tokenizer: &Tokenizer,
        settings: &GenerationSettings,
    ) -> Result<bool> {
        let stops = &settings.stop_strings;
        Ok(reply.last().is_some_and(|token| settings.stop_tokens.contains(token))
            || !stops.is_empty()
                && find_stop_string(&self.stream.held_back(tokenizer.as_ref(), reply)?, stops)
                    .is_some())
    }

    pub fn into_reply(mut self) -> Reply {
        self.text.truncate(self.given);
        Reply {
            text: self.text,
            token_ids: self.tokens.split_off(self.prompt_length),
            stop_reason: self.stop.unwrap_or(StopReason::Interrupted),
            repetition: self.repetition,
            prompt_tokens: self.prompt_length,
            cached_tokens: self.cached_tokens,
            speculated: self.speculated,
        }
    }
}

/// `logits` are those after `length` tokens.
pub(super) fn check_finite(logits: &[f32], length: usize, prompt_length: usize) -> Result<()> {
    // No early exit, so that the loop vectorizes.
    if logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return Ok(());
    }
    Err(Error::NonFiniteLogits { step: length - prompt_length + 1, position: length - 1 })
}
