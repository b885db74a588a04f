//! Asking for memory before it is read.
//!
//! A processor may drop a request while too many are under way. So they are spread among real
//! reads, and never made in a long burst.

#![allow(unsafe_code)]

/// The bytes that one request brings.
pub(crate) const CACHE_LINE: usize = 64;
/// How far ahead weights are fetched. The processor's own prefetcher stops at every page.
const WEIGHTS_AHEAD: usize = 6 << 10;

/// Asks for a cache line, and does not wait. Any address will do. It goes only as far as the second
/// cache, since the first can wait for too few lines at once.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // SAFETY: likewise on ARM64.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Whether weights stay in the last cache once they are read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Caching {
    #[default]
    Temporal,
    /// They leave it to the KV cache and the small steps' constants.
    NonTemporal,
}

impl Caching {
    /// For a thread that reads this many bytes before it reads the first again.
    pub fn of_stream(bytes: usize) -> Self {
        match victim_cache_bytes().is_some_and(|cache| bytes > cache) {
            true => Self::NonTemporal,
            false => Self::Temporal,
        }
    }

    /// Asks for the weights that are some way after those at `address`.
    #[inline(always)]
    pub fn fetch_ahead(self, address: *const u8) {
        let address = address.wrapping_add(WEIGHTS_AHEAD);
        #[cfg(target_arch = "x86_64")]
        if self == Self::NonTemporal {
            use std::arch::x86_64::{_MM_HINT_NTA, _mm_prefetch};
            // SAFETY: as in `prefetch`.
            return unsafe { _mm_prefetch::<_MM_HINT_NTA>(address.cast()) };
        }
        prefetch(address);
    }
}

/// The third cache of an AMD core, which non-temporal lines pass by. Intel's pass by the second too,
/// and so arrive too few at a time.
#[cfg(target_arch = "x86_64")]
fn victim_cache_bytes() -> Option<usize> {
    // Under a hypervisor, each question takes longer than a MatMul.
    static BYTES: std::sync::LazyLock<Option<usize>> = std::sync::LazyLock::new(|| {
        let processor = raw_cpuid::CpuId::new();
        processor.get_vendor_info().filter(|vendor| vendor.as_str() == "AuthenticAMD")?;
        let third = processor.get_cache_parameters()?.find(|cache| cache.level() == 3)?;
        let lines = third.sets() * third.associativity() * third.physical_line_partitions();
        Some(lines * third.coherency_line_size())
    });
    *BYTES
}

#[cfg(not(target_arch = "x86_64"))]
fn victim_cache_bytes() -> Option<usize> {
    None
}
