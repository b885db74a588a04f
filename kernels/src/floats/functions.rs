//! Functions of one float, free of branches and calls so that loops over them vectorize.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// Adding 1.5 x 2^23 rounds to the nearest integer, and leaves that in the low bits.
const SHIFT: f32 = 12_582_912.0;
/// Beyond this, a power counts as zero or stops growing, well short of slow subnormal numbers.
const WIDEST_EXPONENT: f32 = 80.0;

/// Within two units in the last place. NaN stays NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // The logarithm of 2 in two parts, of which the first multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-WIDEST_EXPONENT, WIDEST_EXPONENT);
    let shifted = bounded.mul_add(LOG2_E, SHIFT);
    let halvings = SHIFT - shifted;
    let rest = halvings.mul_add(LN_2[1], halvings.mul_add(LN_2[0], bounded));
    let mut series = 1.0 / 5040f32;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -WIDEST_EXPONENT { 0.0 } else { series * power }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    sigmoid(2.0 * x).mul_add(2.0, -1.0)
}

/// With the error function of Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
pub(super) fn gelu(x: f32) -> f32 {
    let scaled = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / scaled.mul_add(0.327_591_1, 1.0);
    let mut series = 1.061_405_4f32;
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, coefficient);
    }
    let tail = 0.5 * series * t * exp(-scaled * scaled);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub(super) fn gelu_by_tanh(x: f32) -> f32 {
    const FACTOR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * sigmoid(FACTOR * (0.044_715 * x * x).mul_add(x, x))
}

/// To the nearest signed byte, with ties to even.
#[inline(always)]
pub(super) fn to_byte(x: f32) -> i8 {
    (x.clamp(-128.0, 127.0) + SHIFT).to_bits() as i8
}
