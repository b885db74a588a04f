//! The memory that activations may take before they spill to scratch files.
//!
//! The budget is the process's, like the memory: work that runs side by side shares it.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, Result};

const VARIABLE: &str = "ORTQ_ACTIVATION_MEMORY_GB";
const DEFAULT_GB: f64 = 0.8;

static HELD: AtomicUsize = AtomicUsize::new(0);

/// How many bytes of activations are kept in memory: `ORTQ_ACTIVATION_MEMORY_GB`, or else 0.8 GB.
pub fn activation_memory() -> Result<usize> {
    let gigabytes = match std::env::var(VARIABLE) {
        Ok(text) => text
            .trim()
            .parse()
            .ok()
            .filter(|limit| *limit >= 0.0)
            .ok_or(Error::Budget { variable: VARIABLE, text })?,
        Err(_) => DEFAULT_GB,
    };
    Ok((gigabytes * 1e9) as usize)
}

/// A share of the budget, which is given back when this is dropped.
#[derive(Default)]
pub(crate) struct Lease(usize);

impl Lease {
    /// Takes more, unless all leases together would then exceed `budget`.
    pub fn extend(&mut self, bytes: usize, budget: usize) -> bool {
        let grow = |held: usize| held.checked_add(bytes).filter(|total| *total <= budget);
        let fits = HELD.try_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_ok();
        self.0 += if fits { bytes } else { 0 };
        fits
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        HELD.fetch_sub(self.0, Ordering::Relaxed);
    }
}
