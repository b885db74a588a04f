//! Turns passages into token windows.

use std::cell::Cell;
use std::collections::{HashSet, VecDeque};

use ortq_data::{Conversation, Document};
use ortq_folder::ReplyFormat;
use ortq_runtime::{Chat, Tokenizer};
use sha2::{Digest, Sha256};

use super::pool::{Passage, Pool};
use crate::data_error::{DataError, Result};

pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    /// What the tokenizer puts before a text, such as BOS. Some models fail without it.
    opening: Vec<u32>,
    reply_format: ReplyFormat,
    /// Whether a chat had tools that the template did not write.
    lost_tools: Cell<bool>,
}

/// What the tokenizer puts before a text.
pub(super) fn opening(tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let (mut opening, bare) = (tokenizer.encode("a", true)?, tokenizer.encode("a", false)?);
    let text_start = opening.iter().position(|token| Some(token) == bare.first());
    opening.truncate(text_start.unwrap_or(0));
    Ok(opening)
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Result<Self> {
        let reply_format = ReplyFormat::of(tokenizer.as_ref());
        Ok(Self {
            tokenizer,
            opening: opening(tokenizer)?,
            reply_format,
            lost_tools: Cell::default(),
        })
    }

    /// About what has been encoded so far.
    pub fn warning(&self) -> Option<String> {
        let warning = "the model's chat template does not take the `tools` of some chats, so those were read without them";
        self.lost_tools.get().then(|| warning.to_owned())
    }

    fn encode(&self, passage: &Passage) -> Result<Vec<u32>> {
        let tokens = match &passage.document {
            Document::Text(text) => self.tokenizer.encode(text, true),
            Document::Conversation(conversation) => self.encode_chat(conversation),
        };
        tokens.map_err(|error| DataError::Row {
            place: passage.place.clone(),
            reason: error.to_string(),
        })
    }

    fn encode_chat(&self, conversation: &Conversation) -> ortq_runtime::Result<Vec<u32>> {
        if !self.tokenizer.has_chat_template() {
            return self.tokenizer.encode(&conversation.plain_text(), true);
        }
        let add_generation_prompt = conversation.awaits_reply();
        let chat =
            |messages, tools| Chat { messages, tools, add_generation_prompt, ..Chat::default() };
        let whole = chat(conversation.messages.clone(), conversation.tools.clone());
        // Rendered as by the server. A chat that the server would refuse is still calibration text.
        let prepared = self.reply_format.prepare(&whole).unwrap_or_else(|_| whole.clone());
        self.tokenizer.encode_chat(&prepared).or_else(|error| {
            self.lost_tools.set(self.lost_tools.get() || whole.tools.is_some());
            // Many templates refuse system or tool turns, or two turns of one speaker.
            let with_every_turn = self.tokenizer.as_ref().encode_chat(&whole);
            with_every_turn.or_else(|_| {
                self.tokenizer
                    .encode_chat(&chat(conversation.alternating(), None))
                    .map_err(|_| error)
            })
        })
    }

    pub fn windows(&self, passage: &Passage, length: usize) -> Result<Vec<Vec<u32>>> {
        Ok(self.cut(&self.encode(passage)?, length))
    }

    /// Consecutive windows, each with the opening tokens. A last one under half full is dropped.
    pub fn cut(&self, tokens: &[u32], length: usize) -> Vec<Vec<u32>> {
        let (first, rest) = tokens.split_at(length.min(tokens.len()));
        let later = rest
            .chunks(length.saturating_sub(self.opening.len()).max(1))
            .map(|chunk| [&self.opening, chunk].concat())
            .filter(|window| window.len() >= length / 2);
        std::iter::once(first.to_vec()).chain(later).filter(|window| !window.is_empty()).collect()
    }

    /// The passages as one run of at most `length` tokens.
    pub fn joined(&self, passages: &[Passage], length: usize) -> Result<Vec<u32>> {
        let separator = self.tokenizer.encode("\n\n", false)?;
        let mut joined = Vec::new();
        for passage in passages {
            if joined.len() >= length {
                break;
            }
            let tokens = self.encode(passage)?;
            if joined.is_empty() {
                joined = tokens;
            } else {
                joined.extend(&separator);
                joined.extend(tokens.strip_prefix(self.opening.as_slice()).unwrap_or(&tokens));
            }
        }
        joined.truncate(length);
        Ok(joined)
    }

    /// Up to `count` distinct windows. Each comes from the pool that is furthest behind its weight.
    pub fn samples(&self, pools: &[Pool], count: usize, length: usize) -> Result<Vec<Vec<u32>>> {
        let mut supplies: Vec<_> = pools.iter().map(Supply::new).collect();
        let (mut samples, mut distinct) = (Vec::new(), HashSet::new());
        while samples.len() < count
            && let Some((index, supply)) =
                supplies.iter_mut().enumerate().min_by(|(_, a), (_, b)| a.due().total_cmp(&b.due()))
        {
            match supply.next(self, length)? {
                Some(window)
                    if distinct
                        .insert(Sha256::digest(bytemuck::cast_slice::<u32, u8>(&window))) =>
                {
                    supply.given += 1;
                    samples.push(window);
                }
                Some(_) => {}
                None => drop(supplies.remove(index)),
            }
        }
        Ok(samples)
    }
}

/// Gives the first window of every passage before the second of any, for variety.
struct Supply<'a> {
    /// In the order of their turns.
    passages: VecDeque<Windows<'a>>,
    weight: f64,
    given: usize,
}

impl<'a> Supply<'a> {
    fn new(pool: &'a Pool) -> Self {
        let unread = |passage| Windows { passage, ready: VecDeque::new(), read: 0, is_read: false };
        let passages = pool.passages.iter().map(unread).collect();
        Self { passages, weight: pool.source.weight, given: 0 }
    }

    /// When its next turn comes. The half keeps small weights from being rounded away.
    fn due(&self) -> f64 {
        (self.given as f64 + 0.5) / self.weight
    }

    fn next(&mut self, encoder: &Encoder, length: usize) -> Result<Option<Vec<u32>>> {
        while let Some(mut windows) = self.passages.pop_front() {
            if let Some(window) = windows.next(encoder, length)? {
                self.passages.push_back(windows);
                return Ok(Some(window));
            }
        }
        Ok(None)
    }
}

/// One passage's windows. Most are never asked for, and together they would outweigh the samples.
/// So it holds no more than it has given, and tokenizes the passage again when those run out.
struct Windows<'a> {
    passage: &'a Passage,
    ready: VecDeque<Vec<u32>>,
    /// How many have been given or are ready, and whether that is all.
    read: usize,
    is_read: bool,
}

impl Windows<'_> {
    fn next(&mut self, encoder: &Encoder, length: usize) -> Result<Option<Vec<u32>>> {
        if self.ready.is_empty() && !self.is_read {
            let mut unread = encoder.windows(self.passage, length)?.into_iter().skip(self.read);
            self.ready.extend(unread.by_ref().take(self.read.max(1)));
            self.read += self.ready.len();
            self.is_read = unread.next().is_none();
        }
        Ok(self.ready.pop_front())
    }
}
