//! AVX-512 without VNNI: the method of AVX2, on registers twice as wide and twice as many.

use std::arch::x86_64::*;

use super::simd::{Dot, Method};
use super::zmm::Zmm;

pub(super) struct Avx512;

super::x86::kernel!(Avx512, "avx512", features: ["avx512f", "avx512bw"], rows: 8);

impl Dot for Avx512 {
    type Registers = Zmm;

    const METHOD: Method = Method::Widened;

    #[inline]
    #[target_feature(enable = "avx512bw")]
    unsafe fn widen(step: __m512i) -> [__m512i; 2] {
        [_mm512_and_si512(step, _mm512_set1_epi16(255)), _mm512_srli_epi16::<8>(step)]
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    unsafe fn dot(sums: __m512i, step: __m512i, word: i32) -> __m512i {
        _mm512_add_epi32(sums, _mm512_madd_epi16(step, _mm512_set1_epi32(word)))
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    unsafe fn dot_short(short: __m512i, step: __m512i, word: i32) -> __m512i {
        _mm512_add_epi16(short, _mm512_maddubs_epi16(step, _mm512_set1_epi32(word)))
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    unsafe fn add_short(sums: __m512i, short: __m512i) -> __m512i {
        _mm512_add_epi32(sums, _mm512_madd_epi16(short, _mm512_set1_epi16(1)))
    }
}
