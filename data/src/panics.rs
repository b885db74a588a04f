//! Turns the panics of a library that asserts on bad input into errors.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });

/// Whether a panic on this thread, at this moment, will be caught and returned as an error.
///
/// The Parquet library panics on some damaged files. Rust runs the panic hook before a panic is
/// caught, so the default hook prints it. A program that wants only the error sets its own:
///
/// ```
/// let report = std::panic::take_hook();
/// std::panic::set_hook(Box::new(move |panic| {
///     if !ortq_data::is_catching_panics() {
///         report(panic);
///     }
/// }));
/// ```
pub fn is_catching_panics() -> bool {
    IS_CATCHING.get()
}

/// `None` if `work` panics. What it was working on must not be used again.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Option<T> {
    let before = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(before);
    result.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_panics_that_will_be_caught_are_marked() {
        assert_eq!(catch(is_catching_panics), Some(true));
        assert_eq!(catch(|| panic!("damaged")), None::<()>);
        assert!(!is_catching_panics());
    }
}
