//! Static MatMuls without VNNI, in 16-bit sums, which take half the instructions of 32-bit ones.
//!
//! The 8-bit instruction saturates where a pair of activations is large, and a *run* of 16 inputs
//! gives each column two sums of 8 products, which can overflow. Both are rare, and can be ruled
//! out before the weights are read: a sum is at most the product of its factors' norms. Where they
//! cannot, some steps are left out of the run and added in 32 bits. So the result stays exact.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::activations::{Group, LeftOut};
use crate::layout::{SPAN, TILE};

/// The inputs of a run.
pub(super) const RUN: usize = 16;
/// A run's words: what its sums start from, and then its steps.
pub(super) const RUN_WORDS: usize = 1 + RUN / 4;
/// With more than one step in this many left out, 32-bit sums are faster.
const STEPS_FOR_EACH_LEFT_OUT: usize = 4;

/// The greatest squared norm of the weights that meet in one sum: the even or the odd ones of a run.
#[inline(always)]
pub(super) fn weight_bound(codes: &[[u8; TILE]]) -> i32 {
    let mut greatest = [[0; TILE]; 2];
    for run in codes.as_chunks::<RUN>().0 {
        let mut norms = [[0; TILE]; 2];
        for pair in run.as_chunks::<2>().0 {
            for (norm, &code) in norms.as_flattened_mut().iter_mut().zip(pair.as_flattened()) {
                *norm += i32::from((i16::from(code) - 128).pow(2));
            }
        }
        for (greatest, norm) in greatest.as_flattened_mut().iter_mut().zip(norms.as_flattened()) {
            *greatest = *norm.max(greatest);
        }
    }
    greatest.into_iter().flatten().max().unwrap_or(0)
}

/// A group of one block of 16-bit integers as `[runs, rows, words]`, unless too much would be
/// left out.
#[target_feature(enable = "avx2")]
pub(super) fn shorten(wide: &Group, weight_bound: i32) -> Option<Group> {
    let limit = i32::from(i16::MAX).pow(2) / weight_bound.max(1);
    let runs = wide.integers.as_chunks::<{ 2 * RUN }>().0;
    let mut integers = vec![0; runs.len() * RUN_WORDS * 4];
    let (mut factors, mut left_out) = (wide.factors.clone(), Vec::new());
    factors.iter_mut().for_each(|row| row.unsigned_correction = 0);
    let places =
        (0..runs.len() / wide.rows).flat_map(|run| (0..wide.rows).map(move |row| (run, row)));
    for ((run, row), words) in places.zip(integers.as_chunks_mut().0) {
        let (span, part) = (run / (SPAN / RUN), run % (SPAN / RUN));
        let mut steps: [[i16; 4]; RUN / 4] =
            cast(runs[(span * wide.rows + row) * (SPAN / RUN) + part]);
        *words = loop {
            if let Some(words) = words_of(cast(steps), limit) {
                break words;
            }
            if left_out.len() * STEPS_FOR_EACH_LEFT_OUT >= runs.len() * steps.len() {
                return None;
            }
            let norm =
                |step: &usize| steps[*step].iter().map(|&x| i32::from(x).pow(2)).sum::<i32>();
            let largest = (0..steps.len()).max_by_key(norm)?;
            let integers = std::mem::take(&mut steps[largest]);
            factors[row].unsigned_correction -= 128 * integers.map(i32::from).iter().sum::<i32>();
            left_out.push(LeftOut {
                row,
                step: run * steps.len() + largest,
                words: cast(integers),
            });
        };
    }
    Some(Group { rows: wide.rows, integers, factors, left_out: Some(left_out) })
}

/// `None` if a pair could saturate, or either sum's squared norm is over the limit.
#[inline]
#[target_feature(enable = "avx2")]
fn words_of(run: __m256i, limit: i32) -> Option<[u8; RUN_WORDS * 4]> {
    const EVEN_THEN_ODD: i32 = 0b11_01_10_00;
    let run = _mm256_shufflehi_epi16::<EVEN_THEN_ODD>(_mm256_shufflelo_epi16::<EVEN_THEN_ODD>(run));
    let (norms, sums) = (_mm256_madd_epi16(run, run), _mm256_madd_epi16(run, _mm256_set1_epi16(1)));
    // Codes reach 255, and 255 x 128 is the most that fits.
    let saturates = _mm256_cmpgt_epi32(_mm256_abs_epi32(sums), _mm256_set1_epi32(128));
    let is_no_byte = _mm256_cmpgt_epi16(_mm256_abs_epi16(run), _mm256_set1_epi16(127));
    let both =
        _mm256_add_epi32(_mm256_unpacklo_epi64(norms, sums), _mm256_unpackhi_epi64(norms, sums));
    let [lower, upper]: [__m128i; 2] = cast(both);
    let [even_norm, odd_norm, even_sum, odd_sum]: [i32; 4] = cast(_mm_add_epi32(lower, upper));
    if _mm256_testz_si256(saturates, saturates) & _mm256_testz_si256(is_no_byte, is_no_byte) == 0
        || even_norm.max(odd_norm) > limit
    {
        return None;
    }
    let mut words = [0; RUN_WORDS * 4];
    let (start, steps) = words.split_at_mut(4);
    // The codes are 128 too high. Sums wrap around, so only what they end at must fit.
    start.copy_from_slice(&cast::<_, [u8; 4]>([-128 * even_sum, -128 * odd_sum].map(|x| x as i16)));
    let [lower, upper]: [__m128i; 2] = cast(run);
    steps.copy_from_slice(&cast::<_, [u8; RUN]>(_mm_packs_epi16(lower, upper)));
    Some(words)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::activations::Factors;

    /// The steps that are left out of one row of 128 inputs, against weights that are all 64.
    fn left_out(integer: impl Fn(usize) -> i16) -> Option<Vec<usize>> {
        let integers = (0..128).flat_map(|input| integer(input).to_le_bytes()).collect();
        let wide = Group { rows: 1, integers, factors: vec![Factors::default()], left_out: None };
        // SAFETY: the test has checked the processor.
        let short = unsafe { shorten(&wide, weight_bound(&[[128 + 64; TILE]; 128])) }?;
        Some(short.left_out?.iter().map(|left_out| left_out.step).collect())
    }

    #[test]
    fn only_what_could_saturate_or_overflow_is_left_out() {
        if !is_x86_feature_detected!("avx2") {
            return;
        }
        // 8 x 64 x 64 is the first sum that 16 bits do not hold.
        assert_eq!(left_out(|_| 63), Some(vec![]));
        assert_eq!(left_out(|input| if input / RUN == 2 { 64 } else { 63 }), Some(vec![11]));
        for (pair, steps) in
            [([64, 64], vec![]), ([64, 65], vec![5]), ([127, -127], vec![]), ([-200, 100], vec![5])]
        {
            let integer =
                |input| [20, 22].iter().position(|&at| at == input).map_or(0, |at| pair[at]);
            assert_eq!(left_out(integer), Some(steps), "{pair:?}");
        }
        assert_eq!(left_out(|_| 100), None);
    }
}
