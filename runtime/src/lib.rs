//! Run ONNX models: sessions, decoders and their state, generation, encoders, and the task that judges a model.
//!
//! ```no_run
//! use ortq_runtime::{Generator, Runtime, SessionOptions};
//!
//! # fn main() -> Result<(), ortq_runtime::Error> {
//! let mut generator = Generator::open(&Runtime::load()?, "model", &SessionOptions::default())?;
//! let prompt = generator.tokenizer().encode_prompt("Why is the sky blue?")?;
//! let settings = generator.defaults().clone();
//! for piece in generator.generate(&prompt, &settings)? {
//!     print!("{}", piece?.text);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! [`Generator`] turns prompts into replies, over a [`Decoder`], which turns token ids into logits,
//! over a [`Session`], which runs any graph. What a graph takes is read from its signature, so other
//! exporters' files run too. [`Encoder`] runs embedders, rerankers and classifiers.
//! A [`Constraint`] holds replies to a schema, and a [`Scheduler`] decodes many requests together.
//! [`find_task`] says how a graph is fed and compared, and
//! [`Runtime::with_cancel`] stops any of this from another thread.
//!
//! [`Runtime::load`] sets `ORT_DISABLE_TELEMETRY=1` in the process's environment. If other threads
//! may be reading the environment from C at that moment, set it yourself before starting them.

#![warn(missing_docs)]

mod cancel;
mod constraint;
mod decoder;
mod encoder;
mod error;
mod files;
mod generation;
mod heap;
mod host;
mod kl;
mod library;
mod provider;
mod released;
mod session;
mod task;
mod temporary;

pub use cancel::CancelToken;
pub use constraint::{Constraint, Grammar, Vocabulary};
pub use decoder::{
    Cache, Decoder, FINGERPRINT_FILE, Keep, Logits, batch_feeds, compute_coarse_kl, prompt_feeds,
};
pub use encoder::{
    Aggregation, Answer, Answers, Classified, Embeddings, EncodeOptions, Encoder, Entity, Framer,
    Label, Purpose, Scores, Text, TokenLabel, Truncation, rank_answer_spans, to_character_span,
};
pub use error::{Error, Result};
pub use files::ModelFiles;
pub use generation::{
    Drafter, EarlyStopping, Generation, GenerationSettings, Generator, Logprobs, Loop, Piece,
    Reply, Request, Scheduler, Speculated, StopReason, Ticket, Update,
};
pub use heap::release_freed_memory;
pub use host::{cache_folder, default_threads};
pub use kl::{LogitComparison, compare_logits, mean_kl};
pub use library::Runtime;
pub use provider::Provider;
pub use released::{Chat, Tokenizer, context_length};
pub use session::{OptimizedNode, Session, SessionOptions, optimized_nodes, processor_saturates};
pub use task::{EncoderTask, SECOND_TEXT, Task, find_task};
pub use temporary::TemporaryFolder;
