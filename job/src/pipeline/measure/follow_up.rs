//! The gate's follow-up pass. If exactly one text has a token over the default `max_token_kl`, more
//! text of the same kind is scored: a second such token is a fault, and none makes it an outlier.

use std::path::Path;

use anyhow::Result;
use ortq_calibrate::{Workspace, rare_inputs, reference_logits, release_freed_memory};
use ortq_evaluate::{ScoredToken, TokenScores, VerificationText, verify_tokens};
use ortq_runtime::{Decoder, SessionOptions, Tokenizer};

use super::gate::Texts;
use crate::pipeline::inputs::Inputs;
use crate::report::FollowUp;

/// The pass reads about this many times the tokens that the gate first read of that kind.
const TOKEN_MULTIPLE: usize = 4;
/// A source with less unread text than this, or than it first gave, cannot clear the token.
const MIN_TOKENS: usize = 512;
/// This many equal tokens identify a text. A chat template alone can give fewer.
const IDENTIFYING_TOKENS: usize = 48;
/// Differs from the seeds of the gate's first rare inputs and of calibration's.
const RARE_SEED: u64 = u64::from_be_bytes(*b"followup");

/// Text of the same kind as one token's, to be read in the same way.
pub struct FollowUpPass {
    source: String,
    text: VerificationText,
    stock_kernels: bool,
    required_tokens: usize,
}

impl FollowUpPass {
    pub fn plan(
        token: &ScoredToken,
        texts: &Texts,
        inputs: &Inputs,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let Texts { ordinary, rare, rare_rounds } = texts;
        let is_same_kind = |source: &str| token.is_in_long_window() || source == token.source;
        let is_rare = rare.windows.iter().any(|(source, _)| source == token.source);
        let (scored, mut windows) = if is_rare {
            let rounds = TOKEN_MULTIPLE * rare_rounds;
            let kinds = rare_inputs(tokenizer, &ordinary.sequences(), rounds, RARE_SEED)?;
            (rare, super::gate::name_windows(kinds))
        } else {
            let gate_tokens = ordinary.windows.iter().map(|(_, window)| window.len()).sum();
            let token_count = ordinary.long_window.len().max(gate_tokens).max(MIN_TOKENS);
            (*ordinary, inputs.draw_gate_windows((TOKEN_MULTIPLE + 1) * token_count)?)
        };
        let is_scored = |window: &[u32]| {
            let mut earlier = scored.windows.iter().map(|(_, tokens)| tokens);
            earlier.any(|tokens| window.starts_with(tokens) || tokens.starts_with(window))
                // The long window joins texts, so it has no opening token before each.
                || window.get(1..).is_some_and(|text| contains_start(&scored.long_window, text))
        };
        windows.retain(|(source, window)| is_same_kind(source) && !is_scored(window));

        let same_kind = scored.windows.iter().filter(|(source, _)| is_same_kind(source));
        let scored_tokens: usize = same_kind.map(|(_, window)| window.len()).sum();
        let mut text = VerificationText::default();
        if token.is_in_long_window() {
            let tokens = windows.into_iter().flat_map(|(_, window)| window);
            text.long_window = tokens.take(ordinary.long_window.len()).collect();
            // `verify_tokens` requires a prompt pass.
            let start: Vec<_> = text.long_window.iter().copied().take(2).collect();
            text.windows.extend((!start.is_empty()).then(|| (token.source.to_owned(), start)));
        } else {
            text.windows = windows;
        }
        if token.is_decode_step() {
            text.decode_steps = TOKEN_MULTIPLE * ordinary.decode_steps;
        }
        let first_tokens =
            if token.is_in_long_window() { ordinary.long_window.len() } else { scored_tokens };
        Ok(Self {
            source: token.source.to_owned(),
            text,
            stock_kernels: !token.used_custom_kernels(),
            required_tokens: first_tokens.min(MIN_TOKENS),
        })
    }

    /// Adds the text's tokens to `scores`.
    pub fn run(
        self,
        inputs: &Inputs,
        (graph, options): (&Path, &SessionOptions),
        workspace: &Workspace,
        scores: &mut TokenScores,
    ) -> Result<FollowUp> {
        let Self { source, text, stock_kernels, required_tokens } = self;
        let mut follow_up = FollowUp { source, tokens: 0, required_tokens, kl_max: None };
        if text.windows.is_empty() {
            return Ok(follow_up);
        }
        release_freed_memory();
        let reference = reference_logits(&inputs.source.load()?, &text.sequences(), workspace)?;
        let options = SessionOptions { stock_kernels, ..options.clone() };
        let mut decoder = Decoder::open(workspace.runtime, graph, &options)?;
        let float_logits = |index| anyhow::Ok(reference.window(index)?);
        let progress = |done, total| (workspace.progress)("scoring more text", done, total);
        let verification = verify_tokens(&mut decoder, &text, float_logits, &progress, scores)?;
        follow_up.tokens = verification.long.as_ref().unwrap_or(&verification.prompt).positions;
        follow_up.kl_max = verification.passes().map(|(_, pass)| pass.kl_max).reduce(f64::max);
        Ok(follow_up)
    }
}

fn contains_start(tokens: &[u32], text: &[u32]) -> bool {
    let start = &text[..text.len().min(IDENTIFYING_TOKENS)];
    !start.is_empty() && tokens.windows(start.len()).any(|run| run == start)
}
