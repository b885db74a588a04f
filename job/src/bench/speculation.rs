//! Speculative decoding timed against plain decoding, by turns in one process.

use anyhow::Result;
use ortq_evaluate::{ReplyKind, SpeculationTiming, time_speculation};
use ortq_runtime::{Generator, SessionOptions, Speculated};
use serde::Serialize;

use super::round::Workload;
use super::spread::Spread;
use crate::context::Context;
use crate::runnable::Runnable;
use crate::speculation::Speculation;

/// One model's speed on one kind of reply, with speculation and without.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TimedSpeculation {
    /// The model, as it was named.
    pub model: String,
    /// What it wrote.
    pub reply: ReplyKind,
    /// Without speculation.
    pub plain_tokens_per_second: Option<Spread>,
    /// With it.
    pub speculative_tokens_per_second: Option<Spread>,
    /// The second over the first, round by round.
    pub speedup: Option<Spread>,
    /// The guesses of one round; all rounds make the same.
    #[serde(flatten)]
    pub speculated: Speculated,
}

/// Empty if the model declines to speculate.
pub(super) fn time(
    (name, model): (&String, &Runnable),
    speculation: &Speculation,
    rounds: u16,
    workload: &Workload,
    context: &Context,
) -> Result<Vec<TimedSpeculation>> {
    let Workload { provider, stock_kernels, new_tokens, .. } = *workload;
    let options = SessionOptions { provider, stock_kernels, ..context.session_options() };
    let mut generator = Generator::open(&context.runtime(provider)?, &model.onnx, &options)?;
    if !speculation.start(&mut generator, &options, context)? {
        return Ok(Vec::new());
    }
    let timed = |reply| {
        let round = |done: u16| {
            context.progress.update("timing speculation", done.into(), rounds.into());
            time_speculation(&mut generator, reply, new_tokens)
        };
        let timings = (0..rounds).map(round).collect::<Result<Vec<_>, _>>()?;
        let spread = |figure: fn(&SpeculationTiming) -> f64| {
            Spread::of(timings.iter().map(figure).collect())
        };
        Ok(TimedSpeculation {
            model: name.clone(),
            reply,
            plain_tokens_per_second: spread(|one| one.plain_tokens_per_second),
            speculative_tokens_per_second: spread(|one| one.speculative_tokens_per_second),
            speedup: spread(|one| one.speculative_tokens_per_second / one.plain_tokens_per_second),
            speculated: timings.first().map(|one| one.speculated).unwrap_or_default(),
        })
    };
    [ReplyKind::Copied, ReplyKind::Free].into_iter().map(timed).collect()
}
