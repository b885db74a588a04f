//! Measures how far a model is from its float reference, and how fast it runs.
//!
//! Everything here takes token ids and logits, so a build without data readers can use it.
//!
//! ```
//! use ndarray::array;
//!
//! let float = array![[2.0, 0.5, -1.0]];
//! let shifted = &float + 10.0; // the same distribution
//! assert!(ortq_evaluate::mean_kl(float.view(), shifted.view()) < 1e-9);
//! ```

#![warn(missing_docs)]

mod comparison;
mod divergence;
mod doctor;
mod encoder;
mod error;
mod fingerprint;
mod kernels;
pub mod max_kl;
mod own_kernels;
mod passes;
mod released;
mod replies;
pub mod sensitivity;
mod source_limit;
mod speed;
pub mod task;
mod token_scores;
mod verify;

pub use comparison::{
    Answer, Comparison, Replies, SourceComparison, check_same_vocabulary, compare,
};
pub use divergence::{Accumulator, Bin, Divergence};
pub use doctor::{
    Diagnosis, Examination, Finding, Gate, Grade, Kind, RankedSite, Ranking, Severity, Verdict,
    diagnose, grade,
};
pub use encoder::{Change, EncoderScore, EncoderTrial, check_same_tokens, measure_name};
pub use error::Error;
pub use fingerprint::Fingerprint;
pub use kernels::Kernels;
pub use own_kernels::KernelCheck;
pub use passes::{score_chunks, score_prompt, score_steps};
pub use released::*;
pub use replies::{CacheDifference, Difference, uncached_reply_agrees};
pub use source_limit::{SourceLimit, SourceVerdict};
pub use speed::{
    EncoderSpeed, EncoderWorkload, ReplyKind, SpeculationTiming, Speed, Timing, Workload,
    measure_speed, time_encoder, time_generation, time_speculation,
};
pub use token_scores::{ScoredToken, TokenScores};
pub use verify::{
    DecodeDivergence, SourceDivergence, Verification, VerificationText, verify, verify_tokens,
};
