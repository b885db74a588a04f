//! Two rows of logits compared as distributions, in loops that the compiler vectorizes.

/// Independent sums, one a vector lane: a single float sum may not be reordered.
const LANES: usize = 16;
/// Values summed in f32 before the sum moves to f64.
const BLOCK: usize = 32 * LANES;

/// What one pass over a row of finite logits tells.
#[derive(Clone, Copy)]
pub(super) struct Peak {
    pub value: f32,
    /// The first position of the largest logit.
    pub token: usize,
}

pub(super) struct Compared {
    /// KL(reference ‖ candidate) in nats.
    pub kl: f64,
    /// ln Σ exp(logit) of the reference and of the candidate.
    pub log_totals: [f64; 2],
}

/// `None` if the row is empty or holds a NaN or an infinity.
pub(super) fn peak(row: &[f32]) -> Option<Peak> {
    let mut largest = [f32::MIN; LANES];
    // x * 0 is zero for a finite x and NaN otherwise, and a sum keeps a NaN where `max` drops it.
    let mut poison = [0.0f32; LANES];
    let (groups, rest) = row.as_chunks::<LANES>();
    for group in groups.iter().chain([&padded(rest)]) {
        for lane in 0..LANES {
            largest[lane] = if group[lane] > largest[lane] { group[lane] } else { largest[lane] };
            poison[lane] += group[lane] * 0.0;
        }
    }
    if poison.iter().any(|sum| sum.is_nan()) {
        return None;
    }
    let value = largest.into_iter().fold(f32::MIN, f32::max);
    row.iter().position(|&logit| logit == value).map(|token| Peak { value, token })
}

/// Compares two rows of equal length, each given with its peak.
///
/// With a and b the logits less their peaks, KL = Σ eᵃ(a − b) / Σ eᵃ − ln Σ eᵃ + ln Σ eᵇ,
/// which takes one pass and no buffer.
pub(super) fn compare(reference: (&[f32], Peak), candidate: (&[f32], Peak)) -> Compared {
    let peaks = [reference.1.value, candidate.1.value];
    let mut totals = [0.0f64; 3];
    for (left, right) in reference.0.chunks(BLOCK).zip(candidate.0.chunks(BLOCK)) {
        let mut sums = [[0.0f32; LANES]; 3];
        let (left, left_rest) = left.as_chunks::<LANES>();
        let (right, right_rest) = right.as_chunks::<LANES>();
        for (left, right) in left.iter().zip(right) {
            add_group(&mut sums, left, right, peaks);
        }
        if !left_rest.is_empty() {
            add_group(&mut sums, &padded(left_rest), &padded(right_rest), peaks);
        }
        for (total, lanes) in totals.iter_mut().zip(sums) {
            *total += lanes.into_iter().map(f64::from).sum::<f64>();
        }
    }
    let [reference_total, candidate_total, weighted_gap] = totals;
    let kl = weighted_gap / reference_total + (candidate_total / reference_total).ln();
    Compared {
        // Rounding can leave it just under zero.
        kl: if kl < 0.0 { 0.0 } else { kl },
        log_totals: [
            reference_total.ln() + f64::from(peaks[0]),
            candidate_total.ln() + f64::from(peaks[1]),
        ],
    }
}

#[inline(always)]
fn add_group(
    sums: &mut [[f32; LANES]; 3],
    left: &[f32; LANES],
    right: &[f32; LANES],
    peaks: [f32; 2],
) {
    for lane in 0..LANES {
        let (a, b) = (left[lane] - peaks[0], right[lane] - peaks[1]);
        let weight = exp(a);
        sums[0][lane] += weight;
        sums[1][lane] += exp(b);
        sums[2][lane] += if weight > 0.0 { weight * (a - b) } else { 0.0 };
    }
}

/// Fills a group with logits of no probability.
fn padded(rest: &[f32]) -> [f32; LANES] {
    std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(f32::MIN))
}

/// eˣ for x ≤ 0, to a relative 3e-7, without a branch or a library call.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Below this the result counts as zero, which keeps slow subnormals out of the sums.
    const FLOOR: f32 = -60.0;
    /// Adding 1.5 · 2²³ rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// ln 2 in two parts, the first short enough to multiply exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

    let clamped = if x > FLOOR { x } else { FLOOR };
    let rounded = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let twos = rounded - ROUNDER;
    let r = clamped - twos * LN_2[0] - twos * LN_2[1];
    let series = 1.0
        + r * (1.0
            + r * (0.5
                + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x > FLOOR { series * power } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_agrees_with_the_standard_library() {
        for step in 0..59_000 {
            let x = step as f32 * -1e-3;
            let relative = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(relative.abs() < 3e-7, "exp({x}) is off by {relative}");
        }
        assert_eq!([exp(0.0), exp(-1e3), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    }
}
