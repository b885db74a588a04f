//! [`Lanes`] in the registers of x86-64.
//!
//! The two types of lanes are private, and only the entry points here name them. Every `unsafe`
//! block needs just the instructions that the caller of those has promised.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Floats;
use super::attention::{self, Head};
use super::lanes::{LANES, Lanes};
use super::row::{self, RowWork};

macro_rules! entry_points {
    ($floats:ident, $lanes:ty, $features:literal) => {
        pub(crate) struct $floats;

        impl Floats for $floats {
            #[target_feature(enable = $features)]
            unsafe fn compute(&self, work: RowWork, output: &mut [f32]) {
                row::compute::<$lanes>(work, output);
            }

            #[target_feature(enable = $features)]
            unsafe fn attend(&self, head: &Head, span: usize, partials: &mut [f32]) {
                attention::attend::<$lanes>(head, span, partials);
            }
        }
    };
}

entry_points!(Floats512, One, "avx512f");
entry_points!(Floats256, Two, "avx2,fma");

#[derive(Clone, Copy)]
struct One(__m512);

impl Lanes for One {
    const ARE_PLENTY: bool = true;

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        // SAFETY: see the module's comment. The array is as long as the register.
        Self(unsafe { _mm512_loadu_ps(values.as_ptr()) })
    }

    #[inline(always)]
    fn widen(values: &[i8; LANES]) -> Self {
        // SAFETY: see the module's comment.
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values))) })
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: see the module's comment.
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        // SAFETY: any 64 bytes are a value of either type.
        unsafe { std::mem::transmute(self.0) }
    }

    #[inline(always)]
    fn swapped(self, distance: usize) -> Self {
        // SAFETY: see the module's comment.
        Self(unsafe {
            match distance {
                1 => _mm512_permute_ps::<0xb1>(self.0),
                2 => _mm512_permute_ps::<0x4e>(self.0),
                4 => _mm512_shuffle_f32x4::<0xb1>(self.0, self.0),
                _ => _mm512_shuffle_f32x4::<0x4e>(self.0, self.0),
            }
        })
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        // SAFETY: see the module's comment.
        Self(unsafe { _mm512_add_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: see the module's comment.
        Self(unsafe { _mm512_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: see the module's comment.
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn sums([Self(a), Self(b), Self(c), Self(d)]: [Self; 4]) -> [f32; 4] {
        // SAFETY: see the module's comment.
        unsafe {
            let ab = _mm512_shuffle_f32x4::<0x44>(a, b);
            let ab = _mm512_add_ps(ab, _mm512_shuffle_f32x4::<0xee>(a, b));
            let cd = _mm512_shuffle_f32x4::<0x44>(c, d);
            let cd = _mm512_add_ps(cd, _mm512_shuffle_f32x4::<0xee>(c, d));
            let all = _mm512_shuffle_f32x4::<0x88>(ab, cd);
            let all = _mm512_add_ps(all, _mm512_shuffle_f32x4::<0xdd>(ab, cd));
            let across = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let all = _mm512_permutexvar_ps(across, all);
            let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(all)));
            let pairs = _mm256_add_ps(_mm512_castps512_ps256(all), upper);
            cast(_mm_add_ps(_mm256_castps256_ps128(pairs), _mm256_extractf128_ps::<1>(pairs)))
        }
    }
}

#[derive(Clone, Copy)]
struct Two(__m256, __m256);

impl Two {
    /// Four sums of this one's lanes, and then four of the other's.
    #[inline(always)]
    fn quarters(self, other: Self) -> __m256 {
        // SAFETY: see the module's comment.
        unsafe {
            let (a, b) = (_mm256_add_ps(self.0, self.1), _mm256_add_ps(other.0, other.1));
            let lower = _mm256_permute2f128_ps::<0x20>(a, b);
            _mm256_add_ps(lower, _mm256_permute2f128_ps::<0x31>(a, b))
        }
    }
}

impl Lanes for Two {
    const ARE_PLENTY: bool = false;

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        let [lower, upper]: [__m256; 2] = cast(*values);
        Self(lower, upper)
    }

    #[inline(always)]
    fn widen(values: &[i8; LANES]) -> Self {
        let [lower, upper]: [i64; 2] = cast(*values);
        // SAFETY: see the module's comment.
        unsafe {
            Self(
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(lower))),
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(upper))),
            )
        }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: see the module's comment.
        unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast([self.0, self.1])
    }

    #[inline(always)]
    fn swapped(self, distance: usize) -> Self {
        let Self(a, b) = self;
        // SAFETY: see the module's comment.
        unsafe {
            match distance {
                1 => Self(_mm256_permute_ps::<0xb1>(a), _mm256_permute_ps::<0xb1>(b)),
                2 => Self(_mm256_permute_ps::<0x4e>(a), _mm256_permute_ps::<0x4e>(b)),
                4 => Self(_mm256_permute2f128_ps::<1>(a, a), _mm256_permute2f128_ps::<1>(b, b)),
                _ => Self(b, a),
            }
        }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        // SAFETY: see the module's comment.
        unsafe { Self(_mm256_add_ps(self.0, other.0), _mm256_add_ps(self.1, other.1)) }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: see the module's comment.
        unsafe { Self(_mm256_max_ps(self.0, other.0), _mm256_max_ps(self.1, other.1)) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: see the module's comment.
        unsafe {
            let lower = _mm256_fmadd_ps(self.0, factor.0, addend.0);
            Self(lower, _mm256_fmadd_ps(self.1, factor.1, addend.1))
        }
    }

    #[inline(always)]
    fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let (ac, bd) = (a.quarters(c), b.quarters(d));
        // SAFETY: see the module's comment.
        unsafe {
            let pairs = _mm256_add_ps(_mm256_unpacklo_ps(ac, bd), _mm256_unpackhi_ps(ac, bd));
            let (ab, cd) = (_mm256_castps256_ps128(pairs), _mm256_extractf128_ps::<1>(pairs));
            cast(_mm_add_ps(_mm_movelh_ps(ab, cd), _mm_movehl_ps(cd, ab)))
        }
    }
}
