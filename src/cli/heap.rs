//! Tunes the C allocator for jobs. A library may not, since that holds for the whole process.

/// A job frees and allocates matrices of some megabytes all the time. By default glibc gives each
/// back to the system, and the page faults of getting it again take a tenth of the job.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn reuse_large_blocks() {
    use std::ffi::c_int;
    const M_TRIM_THRESHOLD: c_int = -1;
    const M_TOP_PAD: c_int = -2;
    const M_MMAP_THRESHOLD: c_int = -3;
    // SAFETY: this is glibc's signature. The function takes no pointer, and accepts any values.
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    mallopt(M_TOP_PAD, 64 << 20);
}

/// Only glibc needs telling.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn reuse_large_blocks() {}
