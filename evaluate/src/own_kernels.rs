//! The gate's check of the kernels that ortq itself runs a model on, against the stock ones.

use ndarray::{ArrayView2, s};
use ortq_runtime::Decoder;
use serde::{Deserialize, Serialize};

use crate::passes::score_prompt_and_steps;
use crate::verify::failure;
use crate::{Divergence, Error, TokenScores};

const PROMPT_TOKENS: usize = 128;
const STEPS: usize = 32;
pub(crate) const PROMPT_PASS: &str = "prompt on ortq's kernels";
pub(crate) const STEPS_PASS: &str = "cached steps on ortq's kernels";
/// Kernels that round in another order give another KL on so few tokens, but not this many times.
const MOST_TIMES_STOCK: f64 = 2.0;

/// The same tokens, scored against the float model on two sets of kernels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// How the tokens were read.
    pub pass: String,
    /// On the kernels that `ortq generate` uses here.
    pub own: Divergence,
    /// In the gate's prompt pass, on ONNX Runtime's own.
    pub stock: Divergence,
}

impl KernelCheck {
    /// How many of a window's first tokens [`Self::run`] reads.
    pub const TOKENS: usize = PROMPT_TOKENS + STEPS;

    /// Reads the start of `window` as a prompt and then, if `with_steps`, a token at a time.
    ///
    /// `scores` must hold the window's prompt pass, and gains these passes. `reference` has the
    /// float logits of at least the tokens that are read.
    pub fn run(
        decoder: &mut Decoder,
        (source, window): (&str, &[u32]),
        reference: ArrayView2<f32>,
        with_steps: bool,
        scores: &mut TokenScores,
    ) -> Result<Vec<Self>, Error> {
        let stock = scores.of(window).ok_or(Error::NothingScored)?.clone();
        let length = window.len().min(reference.nrows()).min(Self::TOKENS);
        let steps = if with_steps && decoder.has_cache() { STEPS.min(length / 2) } else { 0 };
        let (prompt, reference) = (length - steps, reference.slice(s![..length, ..]));
        let own = score_prompt_and_steps(decoder, &window[..length], reference, prompt)?;

        let passes = [(PROMPT_PASS, 0..prompt), (STEPS_PASS, prompt..length)];
        let scored = passes.into_iter().filter(|(_, positions)| !positions.is_empty());
        let checks = scored.map(|(pass, positions)| {
            let own = own.part(positions.clone());
            scores.record(pass, (source, window), positions.start, &own);
            let stock = stock.part(positions).summary()?;
            Ok(Self { pass: pass.to_owned(), own: own.summary()?, stock })
        });
        checks.collect()
    }

    /// How the pass misses `max_kl`, if it does and the kernels are to blame. So few tokens can be
    /// over the limit on any kernels.
    pub fn failure(&self, max_kl: f64) -> Option<String> {
        let is_worse = self.own.kl > MOST_TIMES_STOCK * self.stock.kl;
        let failure = failure(&self.pass, &self.own, max_kl).filter(|_| is_worse)?;
        Some(format!("{failure}, where stock kernels give {:.5}", self.stock.kl))
    }
}
