//! VNNI on 256-bit registers. The one instruction has two encodings, and a processor may have either.

use std::arch::x86_64::*;

use super::simd::{Dot, Method};
use super::ymm::{Pair, Ymm};

macro_rules! dot {
    ($kernel:ty, $features:literal, $instruction:ident) => {
        impl Dot for $kernel {
            type Registers = Ymm;

            const METHOD: Method = Method::UnsignedBySigned;

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn dot(sums: Pair, step: Pair, word: i32) -> Pair {
                let word = _mm256_set1_epi32(word);
                [$instruction(sums[0], step[0], word), $instruction(sums[1], step[1], word)]
            }
        }
    };
}

/// For processors without AVX-512, which have 16 registers.
pub(super) struct AvxVnni;

super::x86::kernel!(
    AvxVnni, "avx-vnni", features: ["avx2", "fma", "f16c", "avxvnni"], rows: 4
);
dot!(AvxVnni, "avxvnni", _mm256_dpbusd_avx_epi32);

/// Every processor that has it has the 512-bit form too, which is preferred. It is there to be
/// asked for, where 512-bit registers slow the clock.
pub(super) struct Avx512Vnni256;

super::x86::kernel!(
    Avx512Vnni256,
    "avx512-vnni-256",
    features: ["avx512f", "avx512bw", "avx512vl", "avx512vnni"],
    rows: 8
);
dot!(Avx512Vnni256, "avx512vl,avx512vnni", _mm256_dpbusd_epi32);
