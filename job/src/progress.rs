//! The link between running work and its caller: events go out, and cancellation comes in.

use std::fmt;
use std::sync::Arc;

use ortq_runtime::CancelToken;

use crate::error::Error;

/// What an observer hears. Its `Display` is a line for a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A stage is under way. Another name means that the stage before it has ended.
    #[non_exhaustive]
    Progress {
        /// What is being done, in words.
        stage: &'a str,
        /// The steps done so far.
        done: usize,
        /// The steps in all, or 0 if that is not known.
        total: usize,
    },
    /// Something that the user may like to know, such as that a cached result was used.
    Note(&'a str),
    /// Something went wrong that does not stop the work.
    Warning(&'a str),
}

impl fmt::Display for Event<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Progress { stage, total: 0, .. } => write!(out, "{stage} ..."),
            Self::Progress { stage, done, total } => write!(out, "{stage}: {done} of {total}"),
            Self::Note(text) => out.write_str(text),
            Self::Warning(text) => write!(out, "warning: {text}"),
        }
    }
}

type Observer = dyn Fn(Event<'_>) + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub observer: Option<Arc<Observer>>,
    pub cancel: CancelToken,
}

impl Progress {
    /// Starts a stage of unknown length.
    pub fn stage(&self, stage: &str) {
        self.update(stage, 0, 0);
    }

    pub fn update(&self, stage: &str, done: usize, total: usize) {
        self.tell(Event::Progress { stage, done, total });
    }

    pub fn tell(&self, event: Event<'_>) {
        self.observer.iter().for_each(|observer| observer(event));
    }

    pub fn warn(&self, text: &str) {
        self.tell(Event::Warning(text));
    }

    pub fn check_cancelled(&self) -> Result<(), Error> {
        if self.cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }
}

#[cfg(feature = "full")]
impl Progress {
    pub fn note(&self, text: &str) {
        self.tell(Event::Note(text));
    }

    /// Sleeps, unless the work is cancelled meanwhile.
    pub fn pause(&self, length: std::time::Duration) -> Result<(), Error> {
        const SLICE: std::time::Duration = std::time::Duration::from_millis(50);
        for _ in 0..length.as_millis().div_ceil(SLICE.as_millis()) {
            self.check_cancelled()?;
            std::thread::sleep(SLICE);
        }
        self.check_cancelled()
    }
}
