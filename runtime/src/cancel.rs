//! Asking work on other threads to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A flag that any thread can set to stop work, given to [`Runtime::with_cancel`](crate::Runtime::with_cancel).
///
/// Clones share the flag. Once set, it stays set.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// A token that is not yet set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the token, and returns without waiting for the work to stop.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether this token, or a clone of it, has been set.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
