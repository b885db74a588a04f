//! The integer sums of one block of weights, for the [loops](super::loops) of x86-64.
//!
//! As there, everything is inlined into a kernel's `multiply`, and every `unsafe` call needs only
//! that the processor has that kernel's instructions.

use std::hint::black_box;

use super::short_sums::{RUN, RUN_WORDS};
use super::simd::{Dot, Integers, LINE, Method, Registers};
use crate::activations::LeftOut;
use crate::layout::{SPAN, TILE};
use crate::prefetch::Caching;

/// Those of a span.
const STEPS: usize = SPAN / 4;
/// The sums that must be under way together, for a multiplication not to wait for the one before it.
const CHAINS: usize = 4;

/// Splits the first `count` off a stream.
#[inline(always)]
fn take<'a, T>(stream: &mut &'a [T], count: usize) -> &'a [T] {
    let taken;
    (taken, *stream) = stream.split_at(count);
    taken
}

#[inline(always)]
pub(super) fn take_each<'a, const TILES: usize>(
    streams: &mut [&'a [u8]; TILES],
    count: usize,
) -> [&'a [u8]; TILES] {
    let mut taken = *streams;
    for tile in 0..TILES {
        taken[tile] = take(&mut streams[tile], count);
    }
    taken
}

/// Two tiles at a time are a prompt's, and were fetched before.
#[inline(always)]
pub(super) fn fetch_ahead<const TILES: usize>(line: &[u8], caching: Caching) {
    if TILES == 1 {
        caching.fetch_ahead(line.as_ptr());
    }
}

/// One block of 8-bit weights.
#[inline(always)]
pub(super) unsafe fn add_bytes<D: Dot, const ROWS: usize, const TILES: usize>(
    sums: &mut [[Integers<D>; ROWS]; TILES],
    mut codes: [&[u8]; TILES],
    words: &mut &[[u8; 4]],
    caching: Caching,
) {
    let parts = if D::METHOD == Method::Widened { 2 } else { 1 };
    let chains = CHAINS.div_ceil(parts * ROWS * TILES);
    // SAFETY: see the module's comment.
    unsafe {
        let mut by_chain = [[[D::Registers::splat(0); ROWS]; TILES]; CHAINS];
        by_chain[0] = *sums;
        for _ in 0..codes[0].len() / (SPAN * TILE) {
            let (codes, words) =
                (take_each(&mut codes, SPAN * TILE), take(words, ROWS * STEPS * parts));
            for step in 0..STEPS {
                let weights = load::<D, TILES>(codes, step, caching);
                let sums = &mut by_chain[step % chains];
                for part in 0..parts {
                    for row in 0..ROWS {
                        let word = i32::from_le_bytes(words[(row * STEPS + step) * parts + part]);
                        for tile in 0..TILES {
                            let weights = D::widen(weights[tile])[part];
                            sums[tile][row] = D::dot(sums[tile][row], weights, word);
                        }
                    }
                }
            }
        }
        *sums = by_chain[0];
        for later in &by_chain[1..chains] {
            for tile in 0..TILES {
                for row in 0..ROWS {
                    sums[tile][row] = D::Registers::add(sums[tile][row], later[tile][row]);
                }
            }
        }
    }
}

/// One step of each tile.
#[inline(always)]
fn load<D: Dot, const TILES: usize>(
    codes: [&[u8]; TILES],
    step: usize,
    caching: Caching,
) -> [Integers<D>; TILES] {
    fetch_ahead::<TILES>(&codes[0][step * LINE..], caching);
    let mut weights = [D::Registers::integers(&[0; LINE]); TILES];
    for tile in 0..TILES {
        weights[tile] = D::Registers::integers(&codes[tile].as_chunks().0[step]);
    }
    weights
}

/// One block of 8-bit weights in [short sums](super::short_sums). Here a run's weights stay in the
/// registers, and the rows' sums pass through.
#[inline(always)]
pub(super) unsafe fn add_runs<D: Dot, const ROWS: usize, const TILES: usize>(
    sums: &mut [[Integers<D>; ROWS]; TILES],
    codes: [&[u8]; TILES],
    (words, left_out): (&[[u8; 4]], &[LeftOut]),
    caching: Caching,
) {
    // SAFETY: see the module's comment.
    unsafe {
        let (mut by_row, mut streams) = ([[D::Registers::splat(0); TILES]; ROWS], codes);
        // Unrolled, many rows' instructions would be mingled until they no longer fit the registers.
        let rows = if ROWS > 2 { black_box(&mut by_row[..]) } else { &mut by_row[..] };
        for run in words.as_chunks::<RUN_WORDS>().0.chunks_exact(rows.len()) {
            let codes = take_each(&mut streams, RUN * TILE);
            let mut weights = [[D::Registers::splat(0); TILES]; RUN / 4];
            for (step, weights) in weights.iter_mut().enumerate() {
                *weights = load::<D, TILES>(codes, step, caching);
            }
            for (sums, [start, words @ ..]) in rows.iter_mut().zip(run) {
                for tile in 0..TILES {
                    let mut short = D::Registers::splat(i32::from_le_bytes(*start));
                    for (weights, &word) in weights.iter().zip(words) {
                        short = D::dot_short(short, weights[tile], i32::from_le_bytes(word));
                    }
                    sums[tile] = D::add_short(sums[tile], short);
                }
            }
        }
        for &LeftOut { row, step, words } in left_out {
            for (sum, codes) in by_row[row].iter_mut().zip(codes) {
                let [even, odd] = D::widen(D::Registers::integers(&codes.as_chunks().0[step]));
                *sum = D::dot(D::dot(*sum, even, words[0]), odd, words[1]);
            }
        }
        for tile in 0..TILES {
            for row in 0..ROWS {
                sums[tile][row] = D::Registers::add(sums[tile][row], by_row[row][tile]);
            }
        }
    }
}

/// One block of 4-bit weights, of which a line holds two steps.
#[inline(always)]
pub(super) unsafe fn add_nibbles<D: Dot, const ROWS: usize, const TILES: usize>(
    sums: &mut [[Integers<D>; ROWS]; TILES],
    mut codes: [&[u8]; TILES],
    words: &mut &[[u8; 4]],
    caching: Caching,
) {
    for _ in 0..codes[0].len() / (SPAN * TILE / 2) {
        let (codes, words) = (take_each(&mut codes, SPAN * TILE / 2), take(words, ROWS * STEPS));
        // SAFETY: see the module's comment.
        unsafe {
            let mut short = match D::METHOD {
                Method::Widened => [[D::Registers::splat(0); ROWS]; TILES],
                Method::UnsignedBySigned => *sums,
            };
            for line in 0..STEPS / 2 {
                let lines = load::<D, TILES>(codes, line, caching);
                for part in 0..2 {
                    for row in 0..ROWS {
                        let word = i32::from_le_bytes(words[row * STEPS + 2 * line + part]);
                        for tile in 0..TILES {
                            let weights = D::Registers::nibbles(lines[tile])[part];
                            short[tile][row] = D::dot_short(short[tile][row], weights, word);
                        }
                    }
                }
            }
            for tile in 0..TILES {
                for row in 0..ROWS {
                    sums[tile][row] = D::add_short(sums[tile][row], short[tile][row]);
                }
            }
        }
    }
}
