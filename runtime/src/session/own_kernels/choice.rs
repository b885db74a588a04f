//! Which of ortq's kernels a decoder gets, and for which of its MatMuls.

use std::ffi::OsStr;
use std::sync::LazyLock;

use ortq_kernels::{SupportedKernel, best_kernel, supported_kernels};

use crate::{Error, Result, host};

const VARIABLE: &str = "ORTQ_KERNEL";

#[derive(Clone, Copy, Debug)]
pub(in crate::session) struct Choice {
    pub kernel: SupportedKernel,
    /// Whether it also takes the static MatMuls whose weights are signed.
    pub with_signed: bool,
}

impl Choice {
    /// `None` if every MatMul is best left to ONNX Runtime.
    pub fn from_environment() -> Result<Option<Self>> {
        match host::variable(VARIABLE) {
            Some(name) => Self::forced(&name).map(Some),
            // ONNX Runtime has AMX kernels for those, and ortq has none. Unsigned weights would
            // reach them only as a second copy in memory.
            None => Ok(best_kernel().map(|kernel| Self { kernel, with_signed: !has_amx() })),
        }
    }

    pub(super) fn forced(name: &OsStr) -> Result<Self> {
        static REQUIREMENT: LazyLock<String> = LazyLock::new(|| {
            let names: Vec<_> = supported_kernels().map(SupportedKernel::name).collect();
            format!("one of the kernels that work on this processor: {}", names.join(", "))
        });
        let kernel = supported_kernels()
            .find(|kernel| name == kernel.name())
            .ok_or_else(|| Error::Setting { name: VARIABLE, requirement: &REQUIREMENT })?;
        Ok(Self { kernel, with_signed: true })
    }
}

/// The standard library does not detect AMX-INT8 yet. With AVX2, CPUID has the leaf that tells.
#[cfg(target_arch = "x86_64")]
fn has_amx() -> bool {
    is_x86_feature_detected!("avx2") && std::arch::x86_64::__cpuid_count(7, 0).edx & 1 << 25 != 0
}

#[cfg(not(target_arch = "x86_64"))]
fn has_amx() -> bool {
    false
}
