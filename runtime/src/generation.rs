//! Prompts to replies.

mod batch;
mod beams;
mod engine;
mod iterator;
mod loops;
mod reply;
mod scheduler;
mod scores;
mod sequence;
mod settings;
mod speculation;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ortq_folder::{GenerationConfig, TextStream};

use crate::{
    Constraint, Decoder, Error, Grammar, Result, Runtime, SessionOptions, Tokenizer, Vocabulary,
};
use engine::Engine;
pub use iterator::Generation;
pub use loops::Loop;
pub use reply::{Piece, Reply, Speculated, StopReason};
pub use scheduler::{Logprobs, Request, Scheduler, Ticket, Update};
use sequence::Sequence;
pub use settings::{EarlyStopping, GenerationSettings};
pub use speculation::Drafter;

/// A model with its tokenizer, stop tokens and default settings.
pub struct Generator {
    engine: Engine,
    drafter: Option<Drafter>,
    defaults: GenerationSettings,
    ignored_keys: Vec<&'static str>,
    stop_tokens: Vec<u32>,
    continues_text: bool,
    vocabulary: Arc<Vocabulary>,
    grammar: Option<Grammar>,
}

impl Generator {
    /// Opens an `.onnx` file, or a folder that holds one, with the tokenizer and configs beside it.
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &SessionOptions,
    ) -> Result<Self> {
        Self::new(Decoder::open(runtime, path, options)?)
    }

    /// Reads the tokenizer and configs from the decoder's folder.
    pub fn new(decoder: Decoder) -> Result<Self> {
        let folder = &decoder.files().folder;
        let tokenizer = Tokenizer::open(folder)?;
        let config = GenerationConfig::read(folder)?;
        let (defaults, ignored_keys) = (config.settings()?, config.ignored_keys());
        let declared = decoder.config().stop_tokens(&config).into_iter();
        let stop_tokens = distinct(declared.chain(tokenizer.as_ref().stop_tokens()));
        let continues_text = !tokenizer.has_chat_template();
        let tokenizer = Arc::new(tokenizer);
        let vocabulary = Arc::new(Vocabulary::new(tokenizer.clone(), stop_tokens.clone()));
        let engine = Engine { decoder, tokenizer, cache: None, interrupt: Arc::default() };
        Ok(Self {
            engine,
            drafter: None,
            defaults,
            ignored_keys,
            stop_tokens,
            continues_text,
            vocabulary,
            grammar: None,
        })
    }

    /// The model's tokenizer, which turns text and chats into prompts.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.engine.tokenizer
    }

    /// The model itself, for logits without generating.
    pub fn decoder_mut(&mut self) -> &mut Decoder {
        &mut self.engine.decoder
    }

    /// The settings in the model's `generation_config.json`.
    pub fn defaults(&self) -> &GenerationSettings {
        &self.defaults
    }

    /// The keys of `generation_config.json` that would change transformers' output and not ours.
    pub fn ignored_keys(&self) -> &[&'static str] {
        &self.ignored_keys
    }

    /// Every token that the model's configs or its chat template end a reply with.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// While this flag is set, from any thread, generations end after their current pass.
    pub fn interrupt_flag(&self) -> Arc<AtomicBool> {
        self.engine.interrupt.clone()
    }

    /// Says whether prompts are texts that a reply continues, or chats that it answers. A continuation
    /// keeps the space before its first word, which SentencePiece drops from a new text.
    ///
    /// At first they are chats if the model has a chat template, as for [`Tokenizer::encode_prompt`].
    pub fn set_continues_text(&mut self, continues: bool) {
        self.continues_text = continues;
    }

    /// What other threads need in order to prepare requests for a [`Scheduler`].
    pub fn vocabulary(&self) -> Arc<Vocabulary> {
        self.vocabulary.clone()
    }

    /// Holds every later reply to `constraint`, or to none. It does not go with beams. A reply that
    /// ends by a limit or a stop string may be unfinished, and so invalid.
    pub fn set_constraint(&mut self, constraint: Option<&Constraint>) -> Result<()> {
        self.grammar = constraint.map(|own| self.vocabulary.compile(own)).transpose()?;
        Ok(())
    }

    /// Turns on speculative decoding, which gives the same replies in fewer passes. It does not go
    /// with beams or without the cache, and prompts that are decoded together do not use it.
    ///
    /// Fails with [`Error::CannotSpeculate`] if either model cannot forget a wrong guess, as one
    /// with a recurrent state cannot. The generator then works as before.
    pub fn set_drafter(&mut self, mut drafter: Drafter) -> Result<()> {
        drafter.attach(&self.engine)?;
        self.drafter = Some(drafter);
        Ok(())
    }

    /// Turns speculative decoding off, and gives back what guessed for it.
    pub fn take_drafter(&mut self) -> Option<Drafter> {
        self.drafter.take()
    }

    /// Starts a reply to `prompt`. Earlier replies have no effect on it.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        settings: &GenerationSettings,
    ) -> Result<Generation<'_>> {
        self.engine.cache = None;
        self.resume(prompt, settings)
    }

    /// As [`Generator::generate`], but reuses the cache of the last generation that was
    /// [finished](Generation::finish), as far as `prompt` starts with the same tokens: for a chat's next turn.
    pub fn resume(
        &mut self,
        prompt: &[u32],
        settings: &GenerationSettings,
    ) -> Result<Generation<'_>> {
        let settings = self.resolve(settings)?;
        let mut sequence = self.start(prompt, &settings)?;
        let mut cache = self.engine.new_cache(&sequence, &settings);
        if let Some(kept) =
            self.engine.cache.take().filter(|kept| kept.keeps_past() && cache.keeps_past())
        {
            cache = kept;
            self.engine.decoder.rewind(&mut cache, prompt)?;
            sequence.cached_tokens = cache.tokens().len();
        }
        Ok(Generation::new(&mut self.engine, self.drafter.as_mut(), settings, sequence, cache))
    }

    /// The reply to each prompt, as [`Generator::generate`] gives it, seed included.
    ///
    /// With beams, without the cache, or where the graph cannot pad, the prompts take turns.
    pub fn generate_batch(
        &mut self,
        prompts: &[Vec<u32>],
        settings: &GenerationSettings,
    ) -> Result<Vec<Reply>> {
        let resolved = self.resolve(settings)?;
        let mut sequences = prompts
            .iter()
            .map(|prompt| self.start(prompt, &resolved))
            .collect::<Result<Vec<_>>>()?;
        let shortest = prompts.iter().map(Vec::len).min().unwrap_or(0);
        let longest = sequences
            .iter()
            .map(|sequence| sequence.prompt_length + sequence.limit)
            .max()
            .unwrap_or(0);
        let padded = prompts.iter().any(|prompt| prompt.len() != shortest);
        if settings.num_beams > 1
            || !settings.use_cache
            || self.drafter.is_some() && prompts.len() == 1
            || !self.engine.decoder.steps_together(shortest, longest, padded)
        {
            return prompts
                .iter()
                .map(|prompt| self.generate(prompt, settings)?.finish())
                .collect();
        }
        batch::decode_together(&mut self.engine, &mut sequences, &resolved)?;
        Ok(sequences.into_iter().map(Sequence::into_reply).collect())
    }

    fn start(&self, prompt: &[u32], settings: &GenerationSettings) -> Result<Sequence> {
        self.start_with(prompt, settings, self.continues_text, self.grammar.clone())
    }

    fn start_with(
        &self,
        prompt: &[u32],
        settings: &GenerationSettings,
        continues_text: bool,
        grammar: Option<Grammar>,
    ) -> Result<Sequence> {
        if grammar.is_some() && (settings.num_beams > 1 || settings.ignore_eos) {
            let requirement = "used with one beam and the model's stop tokens";
            return Err(Error::Setting { name: "a constraint", requirement });
        }
        // A grammar counts the space that SentencePiece drops from a new text.
        let earlier = if continues_text || grammar.is_some() { prompt } else { &[] };
        let stream = TextStream::continuing(self.tokenizer().as_ref(), earlier)?;
        let context = self.engine.decoder.context_length();
        let mut sequence = Sequence::new(prompt, settings, context, stream)?;
        sequence.grammar = grammar;
        Ok(sequence)
    }

    /// Checked settings whose stop tokens include the model's.
    fn resolve(&self, settings: &GenerationSettings) -> Result<GenerationSettings> {
        settings.validate()?;
        if self.drafter.is_some() && (settings.num_beams > 1 || !settings.use_cache) {
            let requirement = "used with one beam and the cache";
            return Err(Error::Setting { name: "speculative decoding", requirement });
        }
        let own = self.stop_tokens.iter().filter(|_| !settings.ignore_eos);
        Ok(GenerationSettings {
            stop_tokens: distinct(own.chain(&settings.stop_tokens).copied()),
            ..settings.clone()
        })
    }
}

fn distinct(tokens: impl Iterator<Item = u32>) -> Vec<u32> {
    tokens.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
