//! Speculative decoding: guess the next tokens cheaply, and check them all in one pass.
//!
//! Every token is still chosen from the model's own logits, in the usual way and with the usual
//! random numbers. A guess only makes the logits after it ready early, so the reply is the one that
//! plain decoding gives.
//!
//! How much is guessed follows from the tokens alone, never from a clock: passes of other lengths
//! add their floats in other orders, and a seed would no longer repeat a reply.

mod draft_model;
mod ngrams;

use std::path::Path;

use self::draft_model::DraftModel;
use self::ngrams::Ngrams;
use super::engine::Engine;
use super::reply::Speculated;
use super::sequence::Sequence;
use super::settings::GenerationSettings;
use crate::{Cache, Error, Keep, Logits, Result, Runtime, SessionOptions};

/// The most tokens that one pass checks, after the one that is certain.
const MOST_GUESSES: usize = 15;

/// What guesses tokens for speculative decoding.
/// [`Generator::set_drafter`](crate::Generator::set_drafter) puts it to work.
pub struct Drafter {
    ngrams: Ngrams,
    model: Option<DraftModel>,
    /// The last pass, while its guesses hold.
    checked: Option<Checked>,
}

struct Checked {
    /// Row 0 follows the certain token, and each later row a guess.
    logits: Logits,
    guesses: Vec<u32>,
    /// How many guesses have come true.
    accepted: usize,
}

impl Drafter {
    /// Guesses that the text goes on as it did where its last tokens came before. It needs no model,
    /// and pays where a reply quotes or edits its prompt.
    pub fn ngrams() -> Self {
        Self { ngrams: Ngrams::new(), model: None, checked: None }
    }

    /// As [`Drafter::ngrams`], but where the text repeats nothing, a smaller model with the same
    /// tokenizer guesses. `path` is an `.onnx` file, or a folder that holds one.
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &SessionOptions,
    ) -> Result<Self> {
        let model = DraftModel::open(runtime, path.as_ref(), options)?;
        Ok(Self { model: Some(model), ..Self::ngrams() })
    }

    /// Checks that it can serve this model.
    pub(super) fn attach(&mut self, target: &Engine) -> Result<()> {
        if let Some(obstacle) = target.decoder.obstacle_to_speculation() {
            return Err(Error::CannotSpeculate(format!("the model {obstacle}")));
        }
        self.model.as_mut().map_or(Ok(()), |model| model.attach(target))
    }

    /// Forgets what it learnt of the last reply, and reads the prompt of a new one.
    pub(super) fn begin(
        &mut self,
        sequence: &mut Sequence,
        settings: &GenerationSettings,
    ) -> Result<()> {
        (self.ngrams, self.checked) = (Ngrams::new(), None);
        sequence.speculated = Some(Speculated::default());
        self.model.as_mut().map_or(Ok(()), |model| model.begin(sequence, settings))
    }

    /// Chooses the token after the sequence's latest, with a pass only if that one was not guessed.
    pub(super) fn next_token(
        &mut self,
        engine: &mut Engine,
        cache: &mut Cache,
        sequence: &mut Sequence,
        settings: &GenerationSettings,
    ) -> Result<u32> {
        self.ngrams.observe(&sequence.tokens);
        let mut checked = match self.checked.take() {
            Some(checked) => checked,
            None => self.check(engine, cache, sequence, settings)?,
        };
        let row = checked.logits.rows().nth(checked.accepted).unwrap_or_default();
        let token = sequence.choose(row, settings)?;
        let is_guessed = checked.guesses.get(checked.accepted) == Some(&token);
        if let Some(model) = &mut self.model {
            model.observe(token);
        }
        if is_guessed {
            checked.accepted += 1;
            sequence.speculated.get_or_insert_default().accepted += 1;
            self.checked = Some(checked);
        }
        Ok(token)
    }

    fn check(
        &mut self,
        engine: &mut Engine,
        cache: &mut Cache,
        sequence: &mut Sequence,
        settings: &GenerationSettings,
    ) -> Result<Checked> {
        let decoder = &mut engine.decoder;
        decoder.rewind(cache, &sequence.tokens)?;
        let (past, end) = (cache.tokens().len(), sequence.prompt_length + sequence.limit);
        // The pass gives one token more than it guesses.
        let room = (end - sequence.tokens.len()).min(decoder.longest_pass(past)).saturating_sub(1);
        let most = room.min(MOST_GUESSES);
        let mut guesses = self.ngrams.guess(&sequence.tokens, most);
        if let Some(model) = self.model.as_mut().filter(|_| guesses.is_empty()) {
            guesses = model.guess(sequence, settings, most)?;
        }
        sequence.speculated.get_or_insert_default().guessed += guesses.len();
        let logits =
            decoder.feed(cache, &[&sequence.tokens[past..], &guesses].concat(), Keep::All)?;
        Ok(Checked { logits, guesses, accepted: 0 })
    }
}
