//! A seeded choice of passages from a stream of any length.
//!
//! Keeping the passages whose content has the lowest hashes takes fixed memory, is a uniform
//! sample, and drops duplicates.

use std::collections::{BTreeMap, HashSet};

use ortq_data::{Document, Item, Place, Selector, Visitor};
use ortq_runtime::CancelToken;
use sha2::{Digest, Sha256};

use super::columns::Contents;
use crate::data_error::{DataError, Result};
use crate::source::Source;

/// Few texts take more bytes a token than this, so a passage of long text fills its window.
const BYTES_A_TOKEN: usize = 8;

pub(super) type Key = [u8; 32];

/// A seeded hash of the content alone, so neither a file's format nor its order matters.
pub(super) fn key(document: &Document, seed: u64) -> Key {
    let hash = Sha256::new().chain_update(seed.to_le_bytes());
    match document {
        Document::Text(text) => hash.chain_update(text),
        Document::Conversation(conversation) => hash.chain_update(conversation.plain_text()),
    }
    .finalize()
    .into()
}

/// A row, or a stretch of a long text.
pub(super) struct Passage {
    pub key: Key,
    pub document: Document,
    /// Where it came from, for errors.
    pub place: String,
}

/// Passages in a random order, so that any leading part is a fair sample.
pub(super) struct Pool {
    pub source: Source,
    pub passages: Vec<Passage>,
    pub contents: Contents,
}

pub(super) struct Request<'a> {
    pub source: &'a Source,
    pub selector: Selector<'a>,
    pub seed: u64,
    pub capacity: usize,
    /// The tokens that a passage should hold.
    pub window: usize,
    pub cancel: &'a CancelToken,
}

impl Pool {
    /// Passages that come from no file.
    pub fn new(source: Source, passages: Vec<Passage>) -> Self {
        Self { source, passages, contents: Contents::default() }
    }

    /// Returns the pool and warnings.
    pub fn read(request: &Request) -> Result<(Self, Vec<String>)> {
        let mut sampler = Sampler::new(request);
        let warnings = ortq_data::read(&request.source.origin, request.selector, &mut sampler)?;
        Ok((sampler.finish(&warnings)?, warnings))
    }

    /// Returns how many passages had one of the keys.
    pub fn remove(&mut self, keys: &HashSet<Key>) -> usize {
        let before = self.passages.len();
        self.passages.retain(|passage| !keys.contains(&passage.key));
        before - self.passages.len()
    }
}

pub(super) struct Sampler<'a> {
    request: &'a Request<'a>,
    kept: BTreeMap<Key, Passage>,
    uncut: String,
    contents: Contents,
}

impl<'a> Sampler<'a> {
    pub fn new(request: &'a Request) -> Self {
        Self { request, kept: BTreeMap::new(), uncut: String::new(), contents: Contents::default() }
    }

    pub fn finish(self, warnings: &[String]) -> Result<Pool> {
        let source = self.request.source.clone();
        match warnings.first() {
            _ if !self.kept.is_empty() => Ok(Pool {
                source,
                passages: self.kept.into_values().collect(),
                contents: self.contents,
            }),
            Some(skipped) => Err(DataError::File {
                path: source.to_string().into(),
                reason: format!("no text; {skipped}"),
            }),
            None => Err(DataError::Empty(source.to_string())),
        }
    }

    fn offer(&mut self, document: Document, place: Place) {
        if matches!(&document, Document::Text(text) if text.trim().is_empty()) {
            return;
        }
        let key = key(&document, self.request.seed);
        let is_full = self.kept.len() >= self.request.capacity;
        if is_full && self.kept.last_key_value().is_some_and(|(last, _)| key >= *last) {
            return;
        }
        self.kept.entry(key).or_insert_with(|| Passage { key, document, place: place.to_string() });
        if self.kept.len() > self.request.capacity {
            self.kept.pop_last();
        }
    }

    /// Cuts off passages for as long as a whole one would remain.
    fn add_text(&mut self, text: &str, place: Place) {
        let size = self.request.window.saturating_mul(BYTES_A_TOKEN);
        let mut uncut = std::mem::take(&mut self.uncut);
        uncut.push_str(text);
        let mut rest = uncut.as_str();
        while rest.len() / 5 >= size / 2 {
            let (passage, after) = rest.split_at(cut_point(rest, size));
            self.offer(Document::Text(passage.to_owned()), place);
            rest = after;
        }
        uncut.drain(..uncut.len() - rest.len());
        self.uncut = uncut;
    }

    fn end_text(&mut self, place: Place) {
        let last = std::mem::take(&mut self.uncut);
        self.offer(Document::Text(last.trim_end().to_owned()), place);
    }
}

impl Visitor for Sampler<'_> {
    fn is_cancelled(&self) -> bool {
        self.request.cancel.is_cancelled()
    }

    fn visit(&mut self, item: Item, place: Place) {
        self.contents.rows |= matches!(item, Item::Row(_));
        self.contents.plain_text |= matches!(item, Item::Text(_));
        match item {
            Item::Text(piece) => self.add_text(piece, place),
            Item::EndOfText => self.end_text(place),
            Item::Row(Document::Text(text)) => {
                self.add_text(&text, place);
                self.end_text(place);
            }
            Item::Row(conversation) => self.offer(conversation, place),
        }
    }
}

/// The first line end soon after `size` bytes; failing that a space, or any character's edge.
fn cut_point(text: &str, size: usize) -> usize {
    let start = text.ceil_char_boundary(size);
    let near = &text[start..text.ceil_char_boundary(size + size / 2).max(start)];
    start + near.find('\n').map(|end| end + 1).or_else(|| near.find(' ')).unwrap_or(0)
}
