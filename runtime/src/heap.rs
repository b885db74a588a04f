//! Gives freed memory back to the system.

/// Gives freed memory back to the system, between two stages that each need much.
///
/// Sampling frees text in proportion to the samples, and a tokenizer frees far more. glibc keeps
/// all that for the thread that freed it, so the threads that run the model would add theirs on top.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn release_freed_memory() {
    // SAFETY: this is glibc's signature. The function takes no pointer, accepts any value, and may
    // be called from any thread.
    unsafe extern "C" {
        safe fn malloc_trim(kept_bytes: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
}

/// Only glibc needs telling.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn release_freed_memory() {}
