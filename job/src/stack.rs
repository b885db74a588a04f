//! Room for readers that recurse, whatever thread the caller is on.

use std::{io, panic, thread};

/// What a main thread has on Linux.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work` on a thread of its own, and waits for it.
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}
