//! The gate's passes over the written file, and its verdict.

use std::path::Path;

use anyhow::{Context, Result};
use ndarray::{Array2, s};
use ortq_calibrate::{ReferenceLogits, SourceWindows, Workspace, rare_inputs};
use ortq_evaluate::{
    KernelCheck, Kernels, SourceDivergence, TokenScores, Verification, VerificationText,
    verify_tokens,
};
use ortq_runtime::{Decoder, SessionOptions, Tokenizer};

use super::follow_up::FollowUpPass;
use super::tail::{self, Verdict};
use crate::pipeline::inputs::Inputs;
use crate::report::GateResult;
use crate::request::Job;

const TOKENS_A_RARE_ROUND: usize = 2048;
/// Far from the seeds that people give calibration, whose rare inputs must be others.
const RARE_SEED: u64 = u64::from_be_bytes(*b"the gate");

/// What the gate reads.
pub struct Texts<'a> {
    pub ordinary: &'a VerificationText,
    /// Windows named by their kind.
    pub rare: VerificationText,
    pub rare_rounds: usize,
}

/// A gate that is under way. It holds no model.
pub struct Gate<'a> {
    job: &'a Job,
    verification: Verification,
    rare_inputs: Vec<SourceDivergence>,
    own_kernels: Vec<KernelCheck>,
    texts: Texts<'a>,
    scores: TokenScores,
    /// The window that ortq's kernels read too, with the float logits of its start.
    checked: (&'a (String, Vec<u32>), Array2<f32>),
}

impl<'a> Texts<'a> {
    /// Adds rare inputs that are made of pieces of `ordinary`, in proportion to its length.
    pub fn new(ordinary: &'a VerificationText, tokenizer: &Tokenizer) -> Result<Self> {
        let text: Vec<_> = ordinary.windows.iter().map(|(_, tokens)| tokens.clone()).collect();
        let rounds = text.iter().map(Vec::len).sum::<usize>().div_ceil(TOKENS_A_RARE_ROUND);
        let windows = name_windows(rare_inputs(tokenizer, &text, rounds, RARE_SEED)?);
        let rare = VerificationText { windows, ..Default::default() };
        Ok(Self { ordinary, rare, rare_rounds: rounds })
    }

    /// All that needs float logits, in the order that [`Gate::on_stock_kernels`] asks for them.
    pub fn sequences(&self) -> Vec<Vec<u32>> {
        [self.ordinary.sequences(), self.rare.sequences()].concat()
    }
}

/// Pairs each window with the name of its source.
pub fn name_windows(sources: Vec<SourceWindows>) -> Vec<(String, Vec<u32>)> {
    let name_each = |SourceWindows { source, windows }| {
        windows.into_iter().map(move |tokens| (source.clone(), tokens))
    };
    sources.into_iter().flat_map(name_each).collect()
}

impl<'a> Gate<'a> {
    /// Scores the file as any client runs it, and counts the kernels that it gets.
    pub fn on_stock_kernels(
        job: &'a Job,
        texts: Texts<'a>,
        reference: ReferenceLogits,
        (graph, options): (&Path, &SessionOptions),
        workspace: &Workspace,
    ) -> Result<(Self, Kernels)> {
        let Workspace { runtime, scratch, progress, .. } = *workspace;
        let (ordinary, rare) = (texts.ordinary, &texts.rare);
        progress("loading the quantized model", 0, 0);
        let stock = SessionOptions { stock_kernels: true, ..options.clone() };
        let (mut decoder, kernels) = Kernels::open_and_count(runtime, graph, &stock, scratch)?;

        let windows = ordinary.windows.iter().enumerate().rev();
        let longest = windows.max_by_key(|(_, (_, tokens))| tokens.len().min(KernelCheck::TOKENS));
        let (checked_index, window) = longest.context("the gate has no text")?;
        let mut checked = (window, Array2::default((0, 0)));
        let float_logits = |index| {
            let logits = reference.window(index)?;
            if index == checked_index {
                let rows = logits.nrows().min(KernelCheck::TOKENS);
                checked.1 = logits.slice(s![..rows, ..]).to_owned();
            }
            anyhow::Ok(logits)
        };
        let rare_tokens: usize = rare.windows.iter().map(|(_, tokens)| tokens.len()).sum();
        let ordinary_work = std::cell::Cell::new(0);
        let verifying = |done, total| {
            ordinary_work.set(total);
            progress("verifying", done, total + rare_tokens)
        };
        let mut scores = TokenScores::default();
        let verification =
            verify_tokens(&mut decoder, ordinary, float_logits, &verifying, &mut scores)?;

        let mut rare_inputs = Vec::new();
        if !rare.windows.is_empty() {
            let (first, before) = (ordinary.sequences().len(), ordinary_work.get());
            let float_logits = |index| anyhow::Ok(reference.window(first + index)?);
            let verifying = |done, total| progress("verifying", before + done, before + total);
            rare_inputs =
                verify_tokens(&mut decoder, rare, float_logits, &verifying, &mut scores)?.sources;
        }
        let own_kernels = Vec::new();
        let gate = Self { job, verification, rare_inputs, own_kernels, texts, scores, checked };
        Ok((gate, kernels))
    }

    /// Scores a prompt and some steps on `decoder`, which is opened as `ortq generate` opens it.
    pub fn on_own_kernels(&mut self, decoder: &mut Decoder) -> Result<()> {
        let ((source, tokens), reference) = (self.checked.0, std::mem::take(&mut self.checked.1));
        let (window, with_steps) = ((&**source, &**tokens), self.job.gate.decode_steps > 0);
        self.own_kernels =
            KernelCheck::run(decoder, window, reference.view(), with_steps, &mut self.scores)?;
        Ok(())
    }

    /// The verdict, and a warning if a token came near its limit. It may load both models again.
    pub fn judge(
        self,
        inputs: &Inputs,
        (graph, options): (&Path, &SessionOptions),
        workspace: &Workspace,
    ) -> Result<(GateResult, Option<String>)> {
        let Self { job, verification, rare_inputs, own_kernels, texts, mut scores, .. } = self;
        let (max_kl, max_token_kl) = (job.max_kl(), job.max_token_kl());
        let mut failures = verification.failures(max_kl);
        failures.extend(own_kernels.iter().filter_map(|check| check.failure(max_kl)));

        let tokenizer = Tokenizer::open(&inputs.source.folder)?;
        let can_pass = failures.is_empty() && job.gate.max_token_kl.is_none();
        let outlier = tail::find_lone_outlier(&scores, max_token_kl).filter(|_| can_pass);
        let pass = outlier.map(|token| FollowUpPass::plan(&token, &texts, inputs, &tokenizer));
        let follow_up =
            pass.map(|pass| pass?.run(inputs, (graph, options), workspace, &mut scores));
        let follow_up = follow_up.transpose()?;

        let mut worst_tokens = tail::describe(&scores, tokenizer.as_ref())?;
        tail::trace(&mut worst_tokens, &scores, max_token_kl, graph, workspace)?;
        let mut warning = None;
        match tail::judge(&worst_tokens, max_token_kl, follow_up.as_ref()) {
            // Where a whole pass is bad, its worst token is no further news.
            _ if !failures.is_empty() => {}
            Verdict::Failure(sentence) => failures.push(sentence),
            Verdict::Warning(sentence) => warning = Some(sentence),
            Verdict::Good => {}
        }
        let result = GateResult {
            max_kl,
            max_token_kl: Some(max_token_kl),
            failures,
            verification,
            rare_inputs,
            own_kernels,
            worst_tokens,
            follow_up,
            encoder: None,
            task: None,
        };
        Ok((result, warning))
    }
}
