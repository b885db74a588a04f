//! `tokenizer.model`: SentencePiece's protobuf, turned into a tokenizer as transformers turns it.

use std::path::Path;

use prost::Message;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern::Regex;
use tokenizers::normalizers::{Precompiled, Replace};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, ModelWrapper, SplitDelimiterBehavior};

use super::definition::Definition;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::files;

pub(super) const FILE: &str = "tokenizer.model";

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNIGRAM: i32 = 1;

/// The fields that matter here, by the numbers and defaults of `sentencepiece_model.proto`.
#[derive(Message)]
pub(super) struct Pieces {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, required, tag = "3", default = "1")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, required, tag = "3", default = "1")]
    algorithm: i32,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(int32, tag = "40")]
    unk_id: i32,
    #[prost(int32, required, tag = "41", default = "1")]
    bos_id: i32,
    #[prost(int32, required, tag = "42", default = "2")]
    eos_id: i32,
    #[prost(string, required, tag = "45", default = "<unk>")]
    unk_piece: String,
    #[prost(string, required, tag = "46", default = "<s>")]
    bos_piece: String,
    #[prost(string, required, tag = "47", default = "</s>")]
    eos_piece: String,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    adds_space: bool,
    #[prost(bool, required, tag = "4", default = "true")]
    trims_spaces: bool,
    #[prost(bool, required, tag = "5", default = "true")]
    escapes_spaces: bool,
}

impl Pieces {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let model = Self::decode(files::bytes(&path)?.as_slice()).ok();
        model.filter(|model| !model.pieces.is_empty()).ok_or_else(|| {
            let problem = "it is not a SentencePiece model; if it is tiktoken's, load it with \
                           transformers, whose `save_pretrained` writes a tokenizer.json";
            Error::invalid(&path, problem)
        })
    }

    /// The tokens for the roles that the file itself fills.
    pub fn default_tokens(&self) -> Vec<(&'static str, &str)> {
        let trainer = &self.trainer;
        let roles = [
            ("bos_token", trainer.bos_id, &trainer.bos_piece),
            ("eos_token", trainer.eos_id, &trainer.eos_piece),
            ("unk_token", trainer.unk_id, &trainer.unk_piece),
        ];
        roles
            .into_iter()
            .filter(|(_, id, _)| *id >= 0)
            .map(|(role, _, text)| (role, &**text))
            .collect()
    }

    /// For Llama's and Gemma's classes, which build their own steps and rank merges by id.
    pub fn for_class(&self, settings: &mut Settings) -> tokenizers::Result<Definition> {
        self.add_tokens(&[CONTROL, USER_DEFINED], settings);
        let vocabulary: Vocab =
            self.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect();
        let texts = self.pieces.iter().map(|piece| &*piece.text);
        let merges = merges(texts, |text| vocabulary.contains_key(text));
        Ok(Definition::of_model(
            BPE::builder().vocab_and_merges(vocabulary, merges).build()?.into(),
        ))
    }

    /// For the generic class, which takes every step from the file.
    pub fn as_saved(&self, settings: &mut Settings) -> tokenizers::Result<Definition> {
        let Normalizer { character_map, adds_space, trims_spaces, escapes_spaces } =
            &self.normalizer;
        self.add_tokens(&[CONTROL], settings);
        if *adds_space {
            settings.listed.values_mut().for_each(|token| token.normalized = false);
        }
        let texts = self.texts(settings);
        let mut whole: Vec<_> = self.of_kind(&texts, USER_DEFINED).map(|(text, _)| text).collect();
        whole.sort_by_key(|text| std::cmp::Reverse(text.chars().count()));
        let is_legacy = settings.config["legacy"] != false;

        let mut normalizers = Vec::new();
        if !character_map.is_empty() {
            normalizers.push(Precompiled::from(character_map)?.into());
        }
        let replacements = [
            (*trims_spaces, r"\A +| +\z", ""),
            (*trims_spaces, " {2,}", " "),
            (*escapes_spaces, " ", "▁"),
            (*adds_space && is_legacy, r"\A▁", "▁▁"),
        ];
        for (_, pattern, by) in replacements.into_iter().filter(|(applies, ..)| *applies) {
            normalizers.push(Replace::new(Regex(pattern.into()), by)?.into());
        }
        let scheme = if is_legacy { PrependScheme::Always } else { PrependScheme::First };
        let mut splits =
            Vec::from_iter(adds_space.then(|| Metaspace::new('▁', scheme, false).into()));
        if !whole.is_empty() {
            let pattern = whole.iter().map(|text| literal(text)).collect::<Vec<_>>().join("|");
            let pattern = SplitPattern::Regex(pattern);
            splits.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        let mut decoders = vec![Replace::new("▁", " ")?.into()];
        decoders.extend(self.trainer.byte_fallback.then(|| ByteFallback::new().into()));
        decoders.push(Fuse::new().into());
        decoders.extend(adds_space.then(|| Strip::new(' ', 1, 0).into()));

        Ok(Definition {
            normalizer: Some(tokenizers::normalizers::Sequence::new(normalizers).into()),
            pre_tokenizer: Some(tokenizers::pre_tokenizers::sequence::Sequence::new(splits).into()),
            decoder: Some(tokenizers::decoders::sequence::Sequence::new(decoders).into()),
            ..Definition::of_model(self.model(&texts, !whole.is_empty())?)
        })
    }

    fn model(&self, texts: &[&str], has_whole_pieces: bool) -> tokenizers::Result<ModelWrapper> {
        let Trainer { algorithm, byte_fallback, unk_id, unk_piece, .. } = &self.trainer;
        if *algorithm == UNIGRAM {
            let scored = self.pieces.iter().map(|piece| (piece.text.clone(), piece.score.into()));
            let unknown = usize::try_from(*unk_id).ok();
            return Ok(Unigram::from(scored.collect(), unknown, *byte_fallback)?.into());
        }
        let mut normal: Vec<_> = self.of_kind(texts, NORMAL).collect();
        normal.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let parts: std::collections::HashSet<_> = normal.iter().map(|(text, _)| *text).collect();
        let merges = merges(normal.iter().map(|(text, _)| *text), |text| parts.contains(text));
        let vocabulary: Vocab = texts.iter().map(|&text| text.to_owned()).zip(0..).collect();
        let model =
            BPE::builder().vocab_and_merges(vocabulary, merges).unk_token(unk_piece.clone());
        let model =
            model.fuse_unk(true).byte_fallback(*byte_fallback).ignore_merges(has_whole_pieces);
        Ok(model.build()?.into())
    }

    /// By id. A config may give a spare piece of a BPE model another text.
    fn texts<'a>(&'a self, settings: &'a Settings) -> Vec<&'a str> {
        let mut texts: Vec<_> = self.pieces.iter().map(|piece| &*piece.text).collect();
        let kept = (0..).zip(&texts).filter(|(id, _)| !settings.listed.contains_key(id));
        let kept: std::collections::HashSet<_> = kept.map(|(_, text)| *text).collect();
        for (&id, token) in settings.listed.iter().filter(|_| self.trainer.algorithm != UNIGRAM) {
            if let Some(text) =
                texts.get_mut(id as usize).filter(|_| !kept.contains(&*token.content))
            {
                *text = &token.content;
            }
        }
        texts
    }

    /// Each with its score.
    fn of_kind<'a>(&self, texts: &[&'a str], kind: i32) -> impl Iterator<Item = (&'a str, f32)> {
        let pieces = texts.iter().zip(&self.pieces).filter(move |(_, piece)| piece.kind == kind);
        pieces.map(|(text, piece)| (*text, piece.score))
    }

    /// A config's own list of special tokens takes the place of the file's.
    fn add_tokens(&self, kinds: &[i32], settings: &mut Settings) {
        if settings.extra.is_empty() {
            let pieces = self.pieces.iter().filter(|piece| kinds.contains(&piece.kind));
            let token = |piece: &Piece| AddedToken::from(&piece.text, piece.kind == CONTROL);
            settings.extra.extend(pieces.map(|piece| token(piece).normalized(false)));
        }
    }
}

/// SentencePiece stores no merges: any two pieces that spell one of `ranked` make it.
fn merges<'a>(ranked: impl Iterator<Item = &'a str>, is_part: impl Fn(&str) -> bool) -> Merges {
    let splits = |text: &'a str| text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
    let pairs = ranked.flat_map(splits).filter(|(left, right)| is_part(left) && is_part(right));
    pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// A pattern that matches just this text.
fn literal(text: &str) -> String {
    let escaped = |one: char| [r"\.+*?()|[]{}^$".contains(one).then_some('\\'), Some(one)];
    text.chars().flat_map(escaped).flatten().collect()
}
