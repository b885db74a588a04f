//! AVX2, whose 8-bit instruction can saturate. Where it might, weights are multiplied in 16 bits.

use std::arch::x86_64::*;

use super::simd::{Dot, Method};
use super::ymm::{Pair, Ymm};

pub(super) struct Avx2;

super::x86::kernel!(Avx2, "avx2", features: ["avx2", "fma", "f16c"], rows: 4);

impl Dot for Avx2 {
    type Registers = Ymm;

    const METHOD: Method = Method::Widened;

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn widen([left, right]: Pair) -> [Pair; 2] {
        let even = |bytes| _mm256_and_si256(bytes, _mm256_set1_epi16(255));
        [[even(left), even(right)], [_mm256_srli_epi16::<8>(left), _mm256_srli_epi16::<8>(right)]]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn dot(sums: Pair, step: Pair, word: i32) -> Pair {
        let word = _mm256_set1_epi32(word);
        let sum = |half: usize| _mm256_add_epi32(sums[half], _mm256_madd_epi16(step[half], word));
        [sum(0), sum(1)]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn dot_short(short: Pair, step: Pair, word: i32) -> Pair {
        let word = _mm256_set1_epi32(word);
        let sum =
            |half: usize| _mm256_add_epi16(short[half], _mm256_maddubs_epi16(step[half], word));
        [sum(0), sum(1)]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn add_short(sums: Pair, short: Pair) -> Pair {
        let ones = _mm256_set1_epi16(1);
        let sum = |half: usize| _mm256_add_epi32(sums[half], _mm256_madd_epi16(short[half], ones));
        [sum(0), sum(1)]
    }
}
