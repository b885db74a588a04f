//! Exit codes, and how an error becomes one line and a code.

use std::io;

use crate::cli::console;
use crate::{Error, Status};

pub const HELP: &str = "Exit codes: 0 good, 1 failed, 2 bad arguments or job file, 3 the model missed its quality gate.";

/// Prints the error, if there is one, and gives the code to exit with.
pub fn conclude(result: anyhow::Result<Status>) -> u8 {
    let status = match result {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => Status::Good,
        Err(error) => {
            let error = Error::from(error);
            console::note(&format!("error: {error}"));
            error.status()
        }
    };
    status as u8
}

/// Only a bare I/O error counts, as streaming to stdout gives. One that a library wrapped is a
/// broken connection or child process, which is a failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|cause| cause.downcast_ref::<io::Error>());
    outermost.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_broken_connection_is_not_a_closed_stdout() {
        let broken = || anyhow!(io::Error::from(io::ErrorKind::BrokenPipe));
        assert!(is_closed_pipe(&broken()));
        assert!(!is_closed_pipe(&broken().context("cannot download")));
    }
}
