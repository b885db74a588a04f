//! From texts and pairs to the token ids that an encoder reads.

use std::path::Path;

use ortq_folder::{EncoderConfig, EncoderTokenizer, Framed, InputRole, TokenizedText};
use rayon::prelude::*;

use crate::{EncoderTask, Error, Result, SECOND_TEXT};

/// Waking the thread pool would be a fair part of one query's latency.
const MIN_PARALLEL_TEXTS: usize = 4;

/// A text, or a pair such as a query with a passage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Text {
    /// The text, or a pair's first.
    pub first: String,
    /// A pair's second.
    pub second: Option<String>,
}

impl Text {
    /// One text.
    pub fn new(text: impl Into<String>) -> Self {
        Self { first: text.into(), second: None }
    }

    /// Two texts that the model reads together.
    pub fn pair(first: impl Into<String>, second: impl Into<String>) -> Self {
        Self { first: first.into(), second: Some(second.into()) }
    }

    pub(super) fn as_input(&self) -> Input<'_> {
        (&self.first, self.second.as_deref())
    }
}

/// A borrowed [`Text`].
pub(super) type Input<'a> = (&'a str, Option<&'a str>);

/// How the texts of one call are framed.
#[derive(Clone, Copy)]
pub(super) struct Framing<'a> {
    pub prompt: &'a str,
    pub role: Option<InputRole>,
    /// The caller's limit. The model's own applies too.
    pub max_tokens: usize,
}

impl<'a> Framing<'a> {
    fn new(prompt: &'a str, max_tokens: usize) -> Self {
        Self { prompt, role: None, max_tokens }
    }
}

/// An encoder's tokenizer, with what its folder says of prompts, case and length. It needs no graph.
pub struct Framer {
    tokenizer: EncoderTokenizer,
    config: EncoderConfig,
    task: EncoderTask,
}

impl Framer {
    /// Reads the folder of a model of this task.
    pub fn open(folder: impl AsRef<Path>, task: EncoderTask) -> Result<Self> {
        let config = EncoderConfig::read(&folder)?;
        Ok(Self { tokenizer: EncoderTokenizer::open(folder, &config)?, config, task })
    }

    /// What the model gives.
    pub fn task(&self) -> EncoderTask {
        self.task
    }

    /// The model's labels, prompts and length limit.
    pub fn config(&self) -> &EncoderConfig {
        &self.config
    }

    pub(super) fn tokenizer(&self) -> &EncoderTokenizer {
        &self.tokenizer
    }

    /// The text of the model's prompt of this name, such as `query`.
    pub fn prompt(&self, name: &str) -> Result<&str> {
        self.config.prompts.get(name).map(String::as_str).ok_or_else(|| Error::UnknownPrompt {
            name: name.to_owned(),
            known: self.config.prompts.keys().cloned().collect(),
        })
    }

    pub(super) fn default_prompt(&self) -> &str {
        let name = self.config.default_prompt.as_deref();
        name.and_then(|name| self.prompt(name).ok()).unwrap_or_default()
    }

    /// The ids of `text` after `prompt`, in at most `max_tokens`, as [`Task::feeds`](crate::Task::feeds)
    /// and [`Encoder::run`](crate::Encoder::run) take them: see [`SECOND_TEXT`].
    pub fn sample(&self, text: &Text, prompt: &str, max_tokens: usize) -> Result<Vec<u32>> {
        Ok(sample_of(&self.frame(text.as_input(), None, Framing::new(prompt, max_tokens))?))
    }

    /// A sample as text, to show to a person. Case and spacing may have been lost.
    pub fn show(&self, sample: &[u32]) -> Result<String> {
        let ids: Vec<_> = sample.iter().map(|token| token & !SECOND_TEXT).collect();
        let texts = ids.split_inclusive(|id| Some(id) == ids.last() && self.is_special(*id));
        let texts = texts.map(|text| self.tokenizer.decode(text));
        let mut texts = texts.collect::<ortq_folder::Result<Vec<_>>>()?;
        texts.retain(|text| !text.trim().is_empty());
        Ok(texts.join(" | "))
    }

    fn is_special(&self, id: u32) -> bool {
        self.tokenizer.decode(&[id]).is_ok_and(|text| text.is_empty())
    }

    fn resolve_limit(&self, framing: Framing) -> usize {
        framing.max_tokens.min(self.config.max_tokens_for(framing.role))
    }

    fn tokenize_first(&self, first: &str, framing: Framing) -> Result<TokenizedText> {
        let text = match framing.prompt {
            "" => first,
            prompt => &format!("{prompt}{first}"),
        };
        Ok(self.tokenizer.tokenize_text(text, self.resolve_limit(framing))?)
    }

    /// `first_tokens` are those of the input's first text after the prompt, if they are known.
    fn frame(
        &self,
        (first, second): Input,
        first_tokens: Option<&TokenizedText>,
        framing: Framing,
    ) -> Result<Framed> {
        let (tokenizer, limit) = (&self.tokenizer, self.resolve_limit(framing));
        let framed = if tokenizer.uses_chat_template(second.is_some()) {
            tokenizer.frame_messages((first, second), (framing.prompt, framing.role), limit)?
        } else {
            let first_tokens = match first_tokens {
                Some(tokens) => tokens,
                None => &self.tokenize_first(first, framing)?,
            };
            let second_tokens =
                second.map(|text| tokenizer.tokenize_text(text, limit)).transpose()?;
            tokenizer.frame_tokens(first_tokens, second_tokens.as_ref(), limit)?
        };
        if framed.dropped > 0 && framed.spans.iter().all(Option::is_none) {
            let requirement = "more than the special tokens round a text";
            return Err(Error::Setting { name: "max_tokens", requirement });
        }
        Ok(framed)
    }

    /// Spans count from the start of each text, without the prompt. Consecutive pairs with the same
    /// first text, such as a reranker's query, tokenize it once.
    pub(super) fn frame_all(&self, inputs: &[Input], framing: Framing) -> Result<Vec<Framed>> {
        let prompt_bytes = framing.prompt.len();
        let frame = |input: &Input, first_tokens: Option<&TokenizedText>| {
            let mut framed = self.frame(*input, first_tokens, framing)?;
            for span in framed.spans.iter_mut().filter(|_| prompt_bytes > 0) {
                let in_text = span.take().filter(|span| span.end > prompt_bytes);
                *span = in_text
                    .map(|span| span.start.saturating_sub(prompt_bytes)..span.end - prompt_bytes);
            }
            Ok(framed)
        };
        let frame_group = |group: &&[Input]| -> Result<Vec<Framed>> {
            let is_shared = group.len() > 1 && !self.tokenizer.uses_chat_template(true);
            let shared = is_shared.then(|| self.tokenize_first(group[0].0, framing)).transpose()?;
            let inputs = group.par_iter().with_min_len(MIN_PARALLEL_TEXTS);
            inputs.map(|input| frame(input, shared.as_ref())).collect()
        };
        let groups: Vec<_> = inputs
            .chunk_by(|(previous, _), (next, _)| std::ptr::eq(*previous, *next) || previous == next)
            .collect();
        let groups = groups.par_iter().with_min_len(MIN_PARALLEL_TEXTS).map(frame_group);
        Ok(groups.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// The first tokens of a sample that pooling leaves out: the prompt's, and the opening ones.
    /// A prompt that the chat template renders is pooled, as in sentence-transformers.
    pub(super) fn prompt_length(&self, prompt: &str) -> Result<usize> {
        let is_pooled = self.config.pooling.as_ref().is_none_or(|pooling| pooling.include_prompt);
        if prompt.is_empty() || is_pooled || self.tokenizer.uses_chat_template(false) {
            return Ok(0);
        }
        let spans = self.frame((prompt, None), None, Framing::new("", usize::MAX))?.spans;
        Ok(spans.len() - usize::from(spans.last() == Some(&None)))
    }
}

pub(super) fn sample_of(framed: &Framed) -> Vec<u32> {
    let marked = |(id, kind): (&u32, &u32)| if *kind == 0 { *id } else { id | SECOND_TEXT };
    framed.ids.iter().zip(&framed.types).map(marked).collect()
}
