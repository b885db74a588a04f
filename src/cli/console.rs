//! Writing to stdout and stderr. `println!` panics on a closed pipe, so nothing else prints.

use std::io::{self, Write};

use crate::one_line;

/// Writes a result to stdout. A reader that has left is no failure, so the exit code still
/// describes the result.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match writeln!(stdout, "{}", text.trim_end_matches('\n')).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Writes one line to stderr. If that fails there is nowhere left to say so.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr().lock(), "{}", one_line(text));
}
