//! All that ortq does with a model but generate: quantization jobs, batches, comparisons and reports.
//!
//! Applications use this through the `ortq` crate. Each operation takes a typed request and a
//! [`Context`], reports progress to the context's observer, stops when its token is cancelled, and
//! returns a typed result whose `Display` is the text that the command line shows. Nothing here
//! prints, exits, installs a handler or changes the environment.

#![warn(missing_docs)]

mod bench;
mod context;
mod doctor;
mod environment;
mod error;
mod gate_record;
mod manifest;
mod progress;
mod runnable;
mod speculation;
mod status;
mod text;
mod unfinished;
mod units;

pub use bench::{Bench, BenchReport, Round, Spread, Timed, TimedSpeculation, Workload};
pub use context::Context;
pub use doctor::{Doctor, DoctorReport};
pub use environment::Environment;
pub use error::{Error, ErrorKind, Result};
pub use ortq_evaluate::Verdict;
pub use progress::Event;
pub use runnable::Runnable;
pub use speculation::Speculation;
pub use status::Status;

pub use unfinished::abandon_unfinished;
pub use units::{duration, one_line};

/// Marks what the edge build leaves out.
macro_rules! full {
    ($($item:item)*) => {$(#[cfg(feature = "full")] $item)*};
}

#[cfg(feature = "full")]
mod batch;
#[cfg(feature = "full")]
mod bundle;
#[cfg(feature = "full")]
mod cache;
#[cfg(feature = "full")]
mod calibrate;
#[cfg(feature = "full")]
mod compare;
#[cfg(feature = "full")]
mod digest;
#[cfg(feature = "full")]
mod export;
#[cfg(feature = "full")]
mod files;
#[cfg(feature = "full")]
mod html;
#[cfg(feature = "full")]
mod hub;
#[cfg(feature = "full")]
mod local_paths;
#[cfg(feature = "full")]
mod model_card;
#[cfg(feature = "full")]
mod model_kind;
#[cfg(feature = "full")]
mod output;
#[cfg(feature = "full")]
mod pipeline;
#[cfg(feature = "full")]
mod redaction;
#[cfg(feature = "full")]
mod report;
#[cfg(feature = "full")]
mod request;
#[cfg(feature = "full")]
mod source;
#[cfg(feature = "full")]
mod stack;
#[cfg(feature = "full")]
mod summary;
#[cfg(feature = "full")]
mod task;
#[cfg(feature = "full")]
mod watch;
#[cfg(feature = "full")]
mod yaml;

full! {
    pub use batch::{Batch, BatchOutcome, DryRun, Estimate, EstimatedJob, Shard};
    pub use bundle::{Bundle, Bundled, Platform};
    pub use cache::{CacheEntry, CacheListing, StageCache};
    pub use calibrate::{Calibrated, calibrate};
    pub use compare::{Candidate, Compare, CompareReport, Contender, Footprint};
    pub use export::{Exported, export};
    pub use pipeline::{Outcome, PlannedJob, quantize};
    pub use report::{
        CalibrationSize, Clipping, FollowUp, GateResult, Report, Sample, Seconds, Trial, WorstToken,
    };
    pub use request::{GateSettings, Job, Preference, ShipLimits, TrialSettings, job_schema};
    pub use summary::{BatchSummary, GroupRecommendation, JobRecord, JobState, Recommendation};
}
