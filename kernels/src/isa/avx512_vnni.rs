//! AVX-512 with VNNI, where one instruction multiplies 64 bytes and adds them to 32-bit sums.

use std::arch::x86_64::*;

use super::simd::{Dot, Method};
use super::zmm::Zmm;

pub(super) struct Avx512Vnni;

super::x86::kernel!(
    Avx512Vnni, "avx512-vnni", features: ["avx512f", "avx512bw", "avx512vnni"], rows: 8
);

impl Dot for Avx512Vnni {
    type Registers = Zmm;

    const METHOD: Method = Method::UnsignedBySigned;

    #[inline]
    #[target_feature(enable = "avx512vnni")]
    unsafe fn dot(sums: __m512i, step: __m512i, word: i32) -> __m512i {
        _mm512_dpbusd_epi32(sums, step, _mm512_set1_epi32(word))
    }
}
