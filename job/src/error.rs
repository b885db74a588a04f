//! The one error that callers see. Inside the crate, errors gather context through `anyhow`.

use std::fmt;

use crate::status::Status;

/// What this crate's operations return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation gave no result. It displays as one line that names the cause.
pub struct Error {
    kind: ErrorKind,
    cause: anyhow::Error,
}

/// Marks an error from reading the user's rows, whose message may quote them.
#[cfg(feature = "full")]
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct RowError(#[source] Error);

/// What a caller can tell apart without reading the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is at fault: a setting, a job file, or an output that may not be replaced.
    Usage,
    /// The context's token was cancelled. Nothing was published.
    Cancelled,
    /// The model, the data, the network or the machine is at fault.
    Failed,
}

impl Error {
    /// A mistake in a request.
    pub fn usage(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Usage, cause: anyhow::Error::msg(message.into()) }
    }

    pub(crate) fn cancelled() -> Self {
        Self { kind: ErrorKind::Cancelled, cause: anyhow::Error::msg("the work was cancelled") }
    }

    /// Marks `cause` as [quoting rows](Self::may_quote_rows). Its message and kind do not change.
    #[cfg(feature = "full")]
    pub(crate) fn in_rows(cause: anyhow::Error) -> anyhow::Error {
        RowError(cause.into()).into()
    }

    /// Whether the message may hold text from the user's rows.
    #[cfg(feature = "full")]
    pub(crate) fn may_quote_rows(&self) -> bool {
        self.cause.chain().any(|cause| {
            cause.is::<RowError>()
                || matches!(cause.downcast_ref(), Some(ortq_evaluate::Error::TaskRow { .. }))
        })
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The status that a command ends with for this error.
    pub fn status(&self) -> Status {
        if self.kind == ErrorKind::Usage { Status::BadUsage } else { Status::Failed }
    }
}

impl From<anyhow::Error> for Error {
    fn from(cause: anyhow::Error) -> Self {
        let kind = cause.chain().find_map(|cause| cause.downcast_ref().map(Self::kind));
        #[cfg(feature = "full")]
        let kind = kind.or_else(|| {
            cause
                .downcast_ref()
                .is_some_and(ortq_quantize::Error::is_usage)
                .then_some(ErrorKind::Usage)
        });
        Self { kind: kind.unwrap_or(ErrorKind::Failed), cause }
    }
}

impl From<ortq_runtime::Error> for Error {
    fn from(cause: ortq_runtime::Error) -> Self {
        match cause {
            ortq_runtime::Error::Cancelled => Self::cancelled(),
            other => anyhow::Error::from(other).into(),
        }
    }
}

/// The error and its causes on one line, leaving out a cause that its parent already quotes.
impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut line = String::new();
        for cause in self.cause.chain() {
            let text = cause.to_string();
            let parts: Vec<_> =
                text.lines().map(str::trim).filter(|part| !part.is_empty()).collect();
            if !line.contains(&parts.join(" ")) {
                line += if line.is_empty() { "" } else { ": " };
                line += &parts.join(" ");
            }
        }
        out.write_str(&line)
    }
}

/// Readable, since it is what a `main` that returns this error shows.
impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{self} ({:?})", self.kind)
    }
}

/// The chain of sources holds the typed errors of the crates below, for downcasting.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.cause.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn causes_share_one_line_and_are_not_repeated() {
        let error = anyhow!("disk\n  full").context("cannot write: disk full").context("job 1");
        assert_eq!(Error::from(error).to_string(), "job 1: cannot write: disk full");
    }

    #[test]
    fn a_usage_error_keeps_its_kind_under_context() {
        let error = Error::from(anyhow!(Error::usage("bad key")).context("job.yaml"));
        assert_eq!(
            (error.status(), error.to_string()),
            (Status::BadUsage, "job.yaml: bad key".into())
        );
        assert_eq!(Error::from(anyhow!("other")).status(), Status::Failed);
    }
}
