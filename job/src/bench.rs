//! Models timed in turns, so that a change in the machine's load falls on all alike.

mod round;
mod speculation;
mod spread;

use anyhow::Context as _;
use ortq_evaluate::EncoderWorkload;
use serde::Serialize;

pub use self::round::{Round, Workload};
pub use self::speculation::TimedSpeculation;
pub use self::spread::Spread;
use crate::context::Context;
use crate::environment::Environment;
use crate::error::Result;
use crate::runnable::Runnable;
use crate::speculation::Speculation;

/// Raised when a key changes its meaning or goes.
const VERSION: u32 = 1;

/// A request to time models: loading, prompts, decoding and memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bench {
    /// Folders, `.onnx` files or Hub ids.
    pub models: Vec<String>,
    /// How often each model is timed.
    pub rounds: u16,
    /// What each does in a round.
    pub workload: Workload,
    /// If given, speculative decoding is timed too, apart from the other figures.
    pub speculation: Option<Speculation>,
}

/// The timings of a [`Bench`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchReport {
    /// The version of the JSON format.
    pub version: u32,
    /// How often each model was timed.
    pub rounds: u16,
    /// Whether ortq's own kernels were left out.
    pub stock_kernels: bool,
    /// What they were timed on.
    pub environment: Environment,
    /// In the order given.
    pub models: Vec<Timed>,
    /// Each model on each kind of reply, if speculative decoding was asked for and it can.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub speculation: Vec<TimedSpeculation>,
}

/// One model's figures over all rounds; `None` where no round gave one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timed {
    /// The model, as it was named.
    pub model: String,
    /// The size of its graph and weights.
    pub bytes: u64,
    /// Fewer than were asked for where the model's context is short.
    pub prompt_tokens: usize,
    /// The tokens decoded after the prompt.
    pub new_tokens: usize,
    /// From the start until the model could generate.
    pub load_seconds: Option<Spread>,
    /// Of the first prompt after loading, which also pages in the weights.
    pub first_token_seconds: Option<Spread>,
    /// Of the second prompt.
    pub prompt_tokens_per_second: Option<Spread>,
    /// Through the KV cache.
    pub decode_tokens_per_second: Option<Spread>,
    /// When each step reads the whole sequence again.
    pub uncached_tokens_per_second: Option<Spread>,
    /// Known only with a [timing program](Context::with_timing_program).
    pub peak_memory_bytes: Option<Spread>,
    /// What an encoder read; `None` for a decoder, as are the next two.
    #[serde(flatten)]
    pub encoder: Option<EncoderWorkload>,
    /// Of an encoder's batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub texts_per_second: Option<Spread>,
    /// An encoder's latency for one query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query_seconds: Option<Spread>,
}

impl Bench {
    /// Five rounds of the default workload.
    pub fn new(models: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            models: models.into_iter().map(Into::into).collect(),
            rounds: 5,
            workload: Workload::default(),
            speculation: None,
        }
    }

    /// Times the models.
    pub fn run(&self, context: &Context) -> Result<BenchReport> {
        context.perform(|| {
            let models = self.models.iter().map(|model| Runnable::find(model, context));
            let models = models.collect::<Result<Vec<_>>>()?;
            let Workload { provider, stock_kernels, .. } = self.workload;
            let runtime = context.runtime(provider)?;
            let mut rounds = vec![Vec::new(); models.len()];
            let total = usize::from(self.rounds) * models.len();
            for (done, index) in (0..models.len()).cycle().take(total).enumerate() {
                context.progress.update("timing", done, total);
                let round = Round::apart(&models[index].onnx, &self.workload, context);
                rounds[index]
                    .push(round.with_context(|| format!("cannot time {}", self.models[index]))?);
            }
            let mut speculation = Vec::new();
            if let Some(asked) = &self.speculation {
                for model in self.models.iter().zip(&models) {
                    let timed =
                        speculation::time(model, asked, self.rounds, &self.workload, context);
                    speculation.extend(timed.with_context(|| format!("cannot time {}", model.0))?);
                }
            }
            let timed = self.models.iter().zip(&models).zip(&rounds);
            let timed =
                timed.map(|((name, model), rounds)| Ok(Timed::of(name, model.bytes()?, rounds)));
            Ok(BenchReport {
                version: VERSION,
                rounds: self.rounds,
                stock_kernels,
                environment: Environment::new(&runtime, provider, Some(context.threads())),
                models: timed.collect::<anyhow::Result<_>>()?,
                speculation,
            })
        })
    }
}

impl Timed {
    fn of(model: &str, bytes: u64, rounds: &[Round]) -> Self {
        let spread = |figure: fn(&Round) -> Option<f64>| {
            Spread::of(rounds.iter().filter_map(figure).collect())
        };
        Self {
            model: model.to_owned(),
            bytes,
            prompt_tokens: rounds.first().map_or(0, |round| round.timing.prompt_tokens),
            new_tokens: rounds.first().map_or(0, |round| round.timing.new_tokens),
            load_seconds: spread(|round| Some(round.load_seconds)),
            first_token_seconds: spread(|round| Some(round.timing.first_token_seconds)),
            prompt_tokens_per_second: spread(|round| Some(round.timing.prompt_tokens_per_second)),
            decode_tokens_per_second: spread(|round| round.timing.decode_tokens_per_second),
            uncached_tokens_per_second: spread(|round| round.timing.uncached_tokens_per_second),
            peak_memory_bytes: spread(|round| Some(round.peak_memory_bytes? as f64)),
            encoder: rounds.first().and_then(|round| Some(round.encoder?.workload)),
            texts_per_second: spread(|round| Some(round.encoder?.texts_per_second)),
            query_seconds: spread(|round| Some(round.encoder?.query_seconds)),
        }
    }
}
