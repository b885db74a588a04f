//! Static quantization of language models for ONNX Runtime, checked against the float model.
//!
//! ```no_run
//! use ortq::{Context, Generator, Job, Preset, Provider};
//!
//! # fn main() -> Result<(), ortq::Error> {
//! let context = Context::new().with_observer(|event| eprintln!("{event}"));
//! let mut job = Job::new("HuggingFaceTB/SmolLM2-135M-Instruct");
//! job.quantization.preset = Preset::W8;
//! let outcome = ortq::quantize(&job, "out/smollm2", &context)?;
//! assert!(outcome.passed(), "{outcome}");
//!
//! let runtime = context.runtime(Provider::Cpu)?;
//! let mut generator = Generator::open(&runtime, &outcome.folder, &context.session_options())?;
//! let prompt = generator.tokenizer().encode_prompt("Why is the sky blue?")?;
//! let settings = generator.defaults().greedy();
//! println!("{}", generator.generate(&prompt, &settings)?.finish()?.text);
//! # Ok(())
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Quantize one model | [`quantize`] a [`Job`], for an [`Outcome`] |
//! | Run a job file | [`Batch`] |
//! | Generate text | [`Generator`], held to a schema by a [`Constraint`] |
//! | Serve OpenAI's API | [`Server`] |
//! | Embed, rerank or classify | [`Encoder`] |
//! | Judge any quantized model | [`Compare`], [`Doctor`], [`Bench`] |
//! | Read what a job wrote | [`Report::open`], [`BatchSummary::open`] |
//! | Export, calibrate or ship | [`export`], [`calibrate`], [`Bundle`] |
//!
//! Every operation takes a [`Context`], which carries an observer of progress and a [`CancelToken`].
//! Nothing here prints, exits or installs a handler. Loading ONNX Runtime sets
//! `ORT_DISABLE_TELEMETRY=1` in the process's environment.
//!
//! Without the default feature `full`, the crate only runs, serves, times and diagnoses models that
//! are on disk, and downloads nothing.

#![warn(missing_docs)]

/// No part of the API: it prints, exits and installs handlers.
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "full")]
pub use ortq_calibrate::{CalibrationSettings, Source};
#[cfg(feature = "full")]
pub use ortq_data::is_catching_panics;
pub use ortq_evaluate::task::{Flip, TaskScore, TaskVerdict};
pub use ortq_evaluate::{
    Change, Diagnosis, Divergence, EncoderScore, EncoderSpeed, EncoderWorkload, Finding, ReplyKind,
    Severity, Verification,
};
pub use ortq_job::*;
#[cfg(feature = "full")]
pub use ortq_quantize::{
    KvCache, Precision, Preset, RangeMethod, Rounding, Settings as QuantizationSettings,
    SiteSummary, Summary as QuantizationSummary, Target,
};
pub use ortq_runtime::{
    Aggregation, Answer, Answers, CancelToken, Chat, Classified, Constraint, Drafter,
    EarlyStopping, Embeddings, EncodeOptions, Encoder, EncoderTask, Entity, Error as RuntimeError,
    Framer, Generation, GenerationSettings, Generator, Label, Loop, Piece, Provider, Reply,
    Runtime, Scores, SessionOptions, Speculated, StopReason, Text, TokenLabel, Tokenizer,
    Truncation, to_character_span,
};
pub use ortq_serve::{Error as ServerError, Server, Settings as ServerSettings};
