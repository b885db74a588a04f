//! What a scheduler is asked for, what it reports, and a request while it runs.

use ortq_folder::{ReplyParser, ReplyPart};

use super::super::sequence::{Sequence, check_finite};
use super::super::{GenerationSettings, Generator, Piece, Reply, StopReason, scores};
use crate::{Decoder, Error, Grammar, Logits, Result, Tokenizer};

/// One reply to generate.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// How to decode. Beam search is not batched, and is refused.
    pub settings: GenerationSettings,
    /// As for [`Generator::set_continues_text`].
    pub continues_text: bool,
    /// The form that the reply must have.
    pub grammar: Option<Grammar>,
    /// Added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Report each token's log-probability, with this many of the likeliest beside it.
    pub logprobs: Option<usize>,
    /// Report them for the prompt's tokens too. The whole prompt is then read afresh.
    pub scores_prompt: bool,
    /// Start from a cache that holds the start of the prompt, if there is one. If `false`, no
    /// other request starts from this one's cache either, and it is not stored.
    pub reuses_cache: bool,
    /// Identifies the client. Requests share caches only if their scopes are equal.
    pub cache_scope: String,
    /// Splits the reply into [`Update::Parts`], and ends it at the parser's own stop strings.
    pub parser: Option<ReplyParser>,
}

impl Request {
    /// A request for a new text, with nothing else asked for.
    pub fn new(prompt: Vec<u32>, settings: GenerationSettings) -> Self {
        Self {
            prompt,
            settings,
            continues_text: false,
            grammar: None,
            logit_bias: Vec::new(),
            logprobs: None,
            scores_prompt: false,
            reuses_cache: true,
            cache_scope: String::new(),
            parser: None,
        }
    }
}

/// Names a request that a scheduler has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(super) u64);

/// What has come of a request. Its last update is `Finished` or `Failed`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Update {
    /// The next of the prompt's tokens, from its second on.
    PromptToken(Logprobs),
    /// What the request's parser made of the token in the next update.
    Parts(Vec<ReplyPart>),
    /// A new token.
    Token(Piece, Option<Logprobs>),
    /// The whole reply.
    Finished(Reply),
    /// Why there is none.
    Failed(Error),
}

/// The model's own probabilities at one position, before any penalty, temperature or constraint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that stands there, with the logarithm of its probability.
    pub chosen: (u32, f32),
    /// The likeliest tokens, in order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Of `token` under these logits, with the `count` likeliest.
    pub fn of(logits: &[f32], token: u32, count: usize) -> Self {
        let mut all = logits.to_vec();
        scores::log_softmax(&mut all);
        let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
        for (token, &logprob) in (0..).zip(&all) {
            if top.len() < count || top.last().is_some_and(|last| logprob > last.1) {
                top.insert(top.partition_point(|other| other.1 >= logprob), (token, logprob));
                top.truncate(count);
            }
        }
        Self { chosen: (token, all.get(token as usize).copied().unwrap_or(scores::FORBIDDEN)), top }
    }
}

pub(super) struct Active {
    pub ticket: Ticket,
    pub sequence: Sequence,
    pub settings: GenerationSettings,
    /// `None` if the request opted out of cache sharing.
    pub cache_scope: Option<String>,
    /// The prompt tokens that have been scored or skipped. A preempted request reads them again.
    scored_length: usize,
    parser: Option<ReplyParser>,
    logprobs: Option<usize>,
    failure: Option<Error>,
}

impl Active {
    pub fn new(ticket: Ticket, request: Request, generator: &Generator) -> Result<Self> {
        if request.settings.num_beams > 1 {
            return Err(Error::Setting { name: "num_beams", requirement: "1 in a shared batch" });
        }
        let settings = generator.resolve(&request.settings)?;
        let biased = request.logit_bias.iter().map(|(token, _)| *token);
        let named: Vec<_> = request.prompt.iter().copied().chain(biased).collect();
        generator.engine.decoder.check_tokens(&named)?;
        let mut sequence = generator.start_with(
            &request.prompt,
            &settings,
            request.continues_text,
            request.grammar,
        )?;
        sequence.logit_bias = request.logit_bias;
        Ok(Self {
            ticket,
            sequence,
            settings,
            cache_scope: request.reuses_cache.then_some(request.cache_scope),
            scored_length: if request.scores_prompt { 1 } else { usize::MAX },
            parser: request.parser,
            logprobs: request.logprobs,
            failure: None,
        })
    }

    /// The token that the next pass reads.
    pub fn latest(&self) -> u32 {
        self.sequence.tokens.last().copied().unwrap_or_default()
    }

    /// Whether prompt tokens remain to be scored.
    pub fn scores_prompt(&self) -> bool {
        self.scored_length < self.sequence.prompt_length
    }

    pub fn can_batch(&self, decoder: &Decoder) -> bool {
        decoder.steps_together(0, self.sequence.tokens.len(), true)
    }

    pub fn has_ended(&self) -> bool {
        self.sequence.stop.is_some() || self.has_failed()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// `logits` follow the prompt's tokens from `start` on.
    pub fn score_prompt(
        &mut self,
        start: usize,
        logits: &Logits,
        updates: &mut Vec<(Ticket, Update)>,
    ) -> Result<()> {
        let following = self.sequence.tokens.iter().enumerate().skip(start + 1);
        for (logits, (length, &token)) in logits.rows().zip(following) {
            if length != self.scored_length || length >= self.sequence.prompt_length {
                continue;
            }
            self.scored_length += 1;
            check_finite(logits, length, length)?;
            let logprobs = Logprobs::of(logits, token, self.logprobs.unwrap_or(0));
            updates.push((self.ticket, Update::PromptToken(logprobs)));
        }
        Ok(())
    }

    /// Chooses the next token. A failure ends this request alone.
    pub fn advance(
        &mut self,
        logits: &[f32],
        tokenizer: &Tokenizer,
        updates: &mut Vec<(Ticket, Update)>,
    ) {
        let Self { sequence, settings, .. } = self;
        let token = sequence.choose(logits, settings);
        match token.and_then(|token| sequence.accept(token, tokenizer, settings)) {
            Ok(piece) => {
                if let Some(parser) = &mut self.parser {
                    let parts = parser.push(&piece.text, self.sequence.stop.is_some());
                    updates.push((self.ticket, Update::Parts(parts)));
                    if parser.is_stopped() {
                        self.sequence.stop = Some(StopReason::StopString);
                    }
                }
                let logprobs = self.logprobs.map(|count| Logprobs::of(logits, piece.token, count));
                updates.push((self.ticket, Update::Token(piece, logprobs)));
            }
            Err(error) => self.fail(error),
        }
    }

    pub fn finish(self) -> (Ticket, Update) {
        let finished = || Update::Finished(self.sequence.into_reply());
        (self.ticket, self.failure.map_or_else(finished, Update::Failed))
    }
}
