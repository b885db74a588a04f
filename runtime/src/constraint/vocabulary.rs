//! A model's tokens as bytes, and the compiler of constraints over them.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::{Constraint, Grammar, lark, refused};
use crate::{CancelToken, Error, Result, Tokenizer};

/// What is needed to prepare a model's requests. Any thread can use it while the model runs.
pub struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<u32>,
    /// Both take a moment to build, and most replies need neither.
    bytes: OnceLock<Vec<Vec<u8>>>,
    compiler: OnceLock<Result<ParserFactory, String>>,
    /// The size of all live grammars' lexers.
    lexer_bytes: Arc<AtomicUsize>,
}

impl Vocabulary {
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, stop_tokens: Vec<u32>) -> Self {
        Self {
            tokenizer,
            stop_tokens,
            bytes: OnceLock::new(),
            compiler: OnceLock::new(),
            lexer_bytes: Arc::default(),
        }
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// For each id, what that token adds to a text. It may be part of a character.
    pub fn token_bytes(&self) -> &[Vec<u8>] {
        self.bytes.get_or_init(|| self.tokenizer().as_ref().token_bytes())
    }

    /// Fails if the constraint is malformed or too large, or if any part of it could not be enforced.
    pub fn compile(&self, constraint: &Constraint) -> Result<Grammar> {
        self.compile_cancellable(constraint, &CancelToken::new())
    }

    /// As [`Vocabulary::compile`], but fails with [`Error::Cancelled`] at the next stage once
    /// `cancel` is set. A limit on the constraint's complexity bounds each stage.
    pub fn compile_cancellable(
        &self,
        constraint: &Constraint,
        cancel: &CancelToken,
    ) -> Result<Grammar> {
        let check_cancelled = || if cancel.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) };
        check_cancelled()?;
        let source = lark::write(constraint, self.tokenizer().as_ref())?;
        let compiler = self.compiler.get_or_init(|| self.compiler()).as_ref().map_err(refused)?;
        check_cancelled()?;
        let parser = compiler.create_parser(TopLevelGrammar::from_lark(source)).map_err(refused)?;
        check_cancelled()?;
        Grammar::new(parser, self.lexer_bytes.clone())
    }

    fn compiler(&self) -> Result<ParserFactory, String> {
        let mut tokens = self.token_bytes().to_vec();
        let special = self.tokenizer().as_ref().special_tokens();
        for &token in special.iter().chain(&self.stop_tokens) {
            let bytes = tokens.get_mut(token as usize);
            if let Some(bytes) =
                bytes.filter(|own| own.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER))
            {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let mut ends = self.stop_tokens.clone();
        ends.retain(|&token| (token as usize) < tokens.len());
        if ends.is_empty() {
            // llguidance needs one. The model has no score for it, so it is never chosen.
            ends.push(tokens.len() as u32);
            tokens.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
        }
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, ends[0]), &tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut compiler = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        compiler.quiet().limits_mut().verbose_errors = false;
        Ok(compiler)
    }
}
