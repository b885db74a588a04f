//! Guesses from a smaller model, which rests for as long as they do not pay.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use ortq_graph::Model;

use crate::generation::engine::Engine;
use crate::generation::scores;
use crate::generation::sequence::Sequence;
use crate::generation::settings::GenerationSettings;
use crate::{Cache, Decoder, Error, Keep, Result, Runtime, SessionOptions, Tokenizer};

// Costs are in steps of the model that is guessed for.

/// What one more token in a pass costs, beside a pass of one.
const EXTRA_TOKEN: f32 = 0.2;
/// What each token of the reply lets the draft model spend on finding out whether it pays again.
const ALLOWANCE: f32 = 0.02;
const MOST_CREDIT: f32 = 8.0;
/// How far each outcome moves the estimate of acceptance.
const LEARNING_RATE: f32 = 0.1;

pub(super) struct DraftModel {
    engine: Engine,
    cache: Cache,
    /// The size of its weights.
    bytes: f32,
    /// How many tokens the other model has rows for.
    target_vocabulary: usize,
    budget: Budget,
    /// Its guesses that are still to be judged.
    pending: VecDeque<u32>,
    scores: Vec<f32>,
}

impl DraftModel {
    pub fn open(runtime: &Runtime, path: &Path, options: &SessionOptions) -> Result<Self> {
        let decoder = Decoder::open(runtime, path, options)?;
        let tokenizer = Tokenizer::open(&decoder.files().folder)?;
        Ok(Self {
            cache: decoder.cache(0),
            bytes: weight_bytes(&decoder)?,
            engine: Engine {
                decoder,
                tokenizer: tokenizer.into(),
                cache: None,
                interrupt: Arc::default(),
            },
            target_vocabulary: 0,
            budget: Budget::new(1.0),
            pending: VecDeque::new(),
            scores: Vec::new(),
        })
    }

    pub fn attach(&mut self, target: &Engine) -> Result<()> {
        let own = &self.engine.decoder;
        let [own_tokens, target_tokens] = [&self.engine, target].map(|engine| &*engine.tokenizer);
        if !own_tokens.as_ref().shares_vocabulary(target_tokens.as_ref()) {
            let reason =
                "a draft model needs the same tokenizer as the model, and its tokens differ";
            return Err(Error::file(&own.files().folder, reason));
        }
        if let Some(obstacle) = own.obstacle_to_speculation() {
            return Err(Error::CannotSpeculate(format!("the draft model {obstacle}")));
        }
        // A step takes as long as its weights take to come from memory.
        self.budget = Budget::new(self.bytes / weight_bytes(&target.decoder)?);
        self.target_vocabulary = target.decoder.vocab_size().unwrap_or(usize::MAX);
        self.engine.interrupt = target.interrupt.clone();
        Ok(())
    }

    pub fn begin(&mut self, sequence: &Sequence, settings: &GenerationSettings) -> Result<()> {
        self.budget = Budget::new(self.budget.step);
        self.pending.clear();
        if sequence.cached_tokens == 0 {
            self.cache = self.engine.new_cache(sequence, settings);
        }
        self.engine.decoder.rewind(&mut self.cache, &sequence.tokens)?;
        let read = self.engine.read_prompt(&mut self.cache, &sequence.tokens, settings);
        within_reach(read).map(drop)
    }

    /// Call with each token that the other model chooses.
    pub fn observe(&mut self, token: u32) {
        let outcome = self.pending.pop_front().map(|guess| guess == token);
        if outcome == Some(false) {
            self.pending.clear();
        }
        self.budget.observe(outcome);
    }

    /// Up to `most` tokens. They are drawn with the random numbers that the other model is about to
    /// use, so that the two agree as often as their distributions allow.
    pub fn guess(
        &mut self,
        sequence: &Sequence,
        settings: &GenerationSettings,
        most: usize,
    ) -> Result<Vec<u32>> {
        self.engine.decoder.rewind(&mut self.cache, &sequence.tokens)?;
        let unread = sequence.tokens.len() - self.cache.tokens().len();
        let count = self.budget.spend(unread, most);
        if count == 0 {
            return Ok(Vec::new());
        }
        let (mut tokens, mut random) = (sequence.tokens.clone(), sequence.random.clone());
        for _ in 0..count {
            let unread = &tokens[self.cache.tokens().len()..];
            let read = self.engine.decoder.feed(&mut self.cache, unread, Keep::Last);
            let Some(logits) = within_reach(read)? else { break };
            let known = logits.vocab_size().min(self.target_vocabulary);
            logits.last()[..known].clone_into(&mut self.scores);
            let chosen = scores::choose(
                &mut self.scores,
                &tokens,
                sequence.prompt_length,
                settings,
                &mut random,
            );
            let Some(token) = chosen else { break };
            tokens.push(token);
        }
        let guesses = tokens.split_off(sequence.tokens.len());
        self.pending = guesses.clone().into();
        Ok(guesses)
    }
}

fn weight_bytes(decoder: &Decoder) -> Result<f32> {
    Ok(Model::load(&decoder.files().graph)?.graph.weight_bytes().max(1) as f32)
}

/// A draft model with a shorter context or a smaller table cannot guess, which is no failure.
fn within_reach<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::ContextExceeded { .. } | Error::UnknownToken { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Decides how many tokens are worth guessing.
struct Budget {
    /// What a step of the draft model costs.
    step: f32,
    /// The share of recent guesses that were accepted.
    acceptance: f32,
    /// The steps that guessing has saved, less those that it has cost, plus the allowances.
    credit: f32,
}

impl Budget {
    fn new(step: f32) -> Self {
        Self { step, acceptance: 0.75, credit: 1.5 }
    }

    /// `outcome` is `None` for a token that was not guessed.
    fn observe(&mut self, outcome: Option<bool>) {
        if let Some(is_accepted) = outcome {
            self.acceptance += LEARNING_RATE * (f32::from(is_accepted) - self.acceptance);
        }
        self.credit = (self.credit + ALLOWANCE + f32::from(outcome == Some(true))).min(MOST_CREDIT);
    }

    /// The guesses that promise the most tokens for their cost, or else one to learn from, as far
    /// as the credit goes. The draft model must first read `unread` tokens.
    fn spend(&mut self, unread: usize, most: usize) -> usize {
        let catching_up = self.step * EXTRA_TOKEN * unread.saturating_sub(1) as f32;
        let each = self.step + EXTRA_TOKEN;
        let pace = |count: usize| {
            let tokens: f32 = (0..=count).map(|place| self.acceptance.powi(place as i32)).sum();
            tokens / (1.0 + each * count as f32)
        };
        let paying = (1..=most).take_while(|&count| pace(count) > pace(count - 1));
        let affordable = ((self.credit - catching_up) / each) as usize;
        let count = paying.count().max(1).min(affordable).min(most);
        if count > 0 {
            self.credit -= catching_up + each * count as f32;
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// The steps that 1,000 tokens cost, if a draft model of this cost is right where `is_right` says.
    fn cost(step: f32, is_right: impl Fn(usize) -> bool) -> f32 {
        let (mut budget, mut cost, mut length, mut read) = (Budget::new(step), 0.0, 0, 0);
        while length < 1000 {
            let count = budget.spend(length + 1 - read, 15);
            let accepted = (length..length + count).take_while(|&at| is_right(at)).count();
            cost += 1.0 + count as f32 * (step + EXTRA_TOKEN);
            if count > 0 {
                cost += step * EXTRA_TOKEN * (length - read) as f32;
                read = length + count.min(accepted + 1);
            }
            (0..accepted).for_each(|_| budget.observe(Some(true)));
            budget.observe((accepted < count).then_some(false));
            length += accepted + 1;
        }
        cost
    }

    #[test]
    fn a_poor_draft_model_costs_little_and_a_good_one_pays() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let draws: Vec<f32> = (0..1100).map(|_| random.random()).collect();
        for step in [0.02, 0.1, 0.4, 1.0, 3.0] {
            for share in [0.0, 0.2, 0.5] {
                let cost = cost(step, |at| draws[at] < share);
                assert!(cost < 1030.0, "{step} {share}: {cost}");
            }
        }
        // The best fixed number of guesses, five, would cost 533.
        assert!(cost(0.1, |at| draws[at] < 0.9) < 620.0);
        assert!(cost(0.05, |at| at > 200) < 700.0, "it never woke again");
    }
}
