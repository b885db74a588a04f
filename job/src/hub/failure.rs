//! Why a request to the Hub failed, and what the user can do about it.
//!
//! No text that a server sent is kept here, since it could echo the token.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::settings::STALL_VARIABLE;

const LOG_IN: &str = "set HF_TOKEN or run `hf auth login`";

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{name} is gated: accept its terms at https://huggingface.co/{page}, then {LOG_IN}")]
    Gated { name: String, page: String },
    #[error("{name} has no branch, tag or commit {revision:?}")]
    NoRevision { name: String, revision: String },
    #[error(
        "{name} is not a path here, and the Hub does not serve it (HTTP {status}): check the name; for a private or gated one, {LOG_IN}"
    )]
    NotServed { name: String, status: u16 },
    #[error("the Hub answered with HTTP {status}")]
    Refused { status: u16, retry_after: Option<Duration> },
    #[error("the request to the Hub failed: {0}")]
    Connection(String),
    #[error("the Hub sent nothing for {0:?}; try again, or raise {STALL_VARIABLE} (seconds)")]
    Stalled(Duration),
    #[error("the Hub's answer is wrong: {0}")]
    Garbled(String),
    #[error(transparent)]
    Cancelled(#[from] crate::error::Error),
    #[error("{0}")]
    Setting(&'static str),
    #[error("cannot write {} in the Hugging Face cache", .0.display())]
    Cache(PathBuf, #[source] io::Error),
}

impl Failure {
    /// Whether trying again could help.
    pub fn is_passing(&self) -> bool {
        match self {
            Self::Refused { status, .. } => matches!(status, 408 | 429 | 500..),
            Self::Connection(_) | Self::Stalled(_) | Self::Garbled(_) => true,
            _ => false,
        }
    }
}
