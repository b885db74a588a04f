//! The loops that vector kernels share: one tile's sums for several rows stay in registers while its
//! weights stream past. Memory is fastest when it is read as one stream, so tiles go one at a time.
//! A prompt is bound by loads instead, and takes two at a time where the registers allow.
//!
//! Everything here is inlined into a kernel's `multiply`, and so takes on its instruction set. Every
//! `unsafe` call needs only that the processor has those instructions, which the caller of
//! `multiply` promises.

use std::hint::black_box;

use bytemuck::cast_ref;
use ndarray::ArrayViewMut2;

use super::block_sums::{add_bytes, add_nibbles, add_runs, fetch_ahead, take_each};
use super::simd::{Dot, LINE, Method, Registers};
use crate::activations::{Factors, Group};
use crate::layout::{Layout, TILE};
use crate::packing::Tiles;
use crate::prefetch::{Caching, prefetch};

/// How many tiles ahead their biases are.
const COLUMNS_AHEAD: usize = 3;

/// Takes every group, of up to `ROWS` rows, over a tile or two while those are in the cache.
#[inline(always)]
pub(super) unsafe fn multiply<D: Dot, const ROWS: usize>(
    tiles: Tiles,
    groups: &[Group],
    mut output: ArrayViewMut2<f32>,
) {
    let is_prompt = groups.len() > 2;
    let together = if D::Registers::HOLD_TWO_TILES && is_prompt { 2 } else { 1 };
    let bytes = together * tiles.layout.tile_bytes();
    // A prompt reads the same weights again and again, and meanwhile fetches those that follow.
    let fetched = if is_prompt { bytes.div_ceil(groups.len() * LINE) } else { 0 };
    for first in (0..tiles.columns.len()).step_by(together) {
        let end = tiles.columns.len().min(first + together);
        let mut next = tiles.packed.as_ptr().wrapping_add(end * tiles.layout.tile_bytes());
        let columns = tiles.columns.as_ptr().wrapping_add(first + COLUMNS_AHEAD).cast::<u8>();
        prefetch(columns);
        prefetch(columns.wrapping_add(LINE));
        let mut row = 0;
        for group in groups {
            for _ in 0..fetched {
                prefetch(next);
                next = next.wrapping_add(LINE);
            }
            let output = &mut output;
            // SAFETY: see the module's comment.
            unsafe {
                if D::Registers::HOLD_TWO_TILES && group.rows == 8 && end - first == 2 {
                    fill::<D, 8, 2>(tiles, group, output, (row, first));
                } else {
                    for tile in first..end {
                        match group.rows {
                            8 if ROWS >= 8 => fill::<D, 8, 1>(tiles, group, output, (row, tile)),
                            4 => fill::<D, 4, 1>(tiles, group, output, (row, tile)),
                            2 => fill::<D, 2, 1>(tiles, group, output, (row, tile)),
                            _ => fill::<D, 1, 1>(tiles, group, output, (row, tile)),
                        }
                    }
                }
            }
            row += group.rows;
        }
    }
}

/// The results of one group and one tile, or two.
#[inline(always)]
unsafe fn fill<D: Dot, const ROWS: usize, const TILES: usize>(
    tiles: Tiles,
    group: &Group,
    output: &mut ArrayViewMut2<f32>,
    (first_row, first_tile): (usize, usize),
) {
    // The results go to lines far apart, and stores that miss the cache would hold up the next sums.
    for row in first_row..first_row + ROWS {
        let start = output.as_ptr().wrapping_offset(row as isize * output.strides()[0]);
        for tile in first_tile..first_tile + TILES {
            // SAFETY: see the module's comment.
            unsafe { D::Registers::prefetch(start.wrapping_add(tile * TILE).cast()) };
        }
    }
    let at = (first_row, first_tile);
    // SAFETY: see the module's comment.
    unsafe {
        if tiles.layout.is_four_bit() {
            fill_by::<D, ROWS, TILES, 4, true>(tiles, group, output, at);
        } else if TILES == 1 || tiles.layout.blocks() > 1 {
            fill_by::<D, ROWS, TILES, 8, true>(tiles, group, output, at);
        } else {
            fill_by::<D, ROWS, TILES, 8, false>(tiles, group, output, at);
        }
    }
}

/// For weights of `BITS` bits, which may be in several blocks only if `BLOCKWISE`.
#[inline(always)]
unsafe fn fill_by<
    D: Dot,
    const ROWS: usize,
    const TILES: usize,
    const BITS: usize,
    const BLOCKWISE: bool,
>(
    tiles: Tiles,
    group: &Group,
    output: &mut ArrayViewMut2<f32>,
    (first_row, first_tile): (usize, usize),
) {
    // SAFETY: see the module's comment.
    let totals = unsafe { totals::<D, ROWS, TILES, BITS, BLOCKWISE>(tiles, first_tile, group) };
    for row in 0..ROWS {
        let place = output.row_mut(first_row + row).into_slice().unwrap_or_default();
        for (tile, totals) in (first_tile..).zip(&totals) {
            let (place, results) = (&mut place[tile * TILE..], D::Registers::lanes(totals[row]));
            match place.first_chunk_mut() {
                Some(whole) => *whole = results,
                None => copy_start(results, place),
            }
        }
    }
}

#[cold]
#[inline(never)]
fn copy_start(results: [f32; TILE], place: &mut [f32]) {
    place.copy_from_slice(&results[..place.len()]);
}

#[inline(always)]
unsafe fn totals<
    D: Dot,
    const ROWS: usize,
    const TILES: usize,
    const BITS: usize,
    const BLOCKWISE: bool,
>(
    Tiles { layout, packed, columns, caching }: Tiles,
    first_tile: usize,
    group: &Group,
) -> [[<D::Registers as Registers>::Floats; ROWS]; TILES] {
    let columns = &columns[first_tile..][..TILES];
    let mut all = [[D::Registers::floats([0.0; TILE]); ROWS]; TILES];
    let (mut streams, mut words) = ([packed; TILES], group.integers.as_chunks().0);
    for tile in 0..TILES {
        all[tile] = [D::Registers::floats(columns[tile].bias); ROWS];
        streams[tile] = &packed[(first_tile + tile) * layout.tile_bytes()..];
    }
    // More rows are bound by arithmetic, and have no time to choose at each line.
    let caching = if ROWS == 1 { caching } else { Caching::Temporal };
    let is_widened = D::METHOD == Method::Widened && BITS == 8;
    // The sums of two tiles leave no registers for their totals, so those are kept in memory.
    let totals = if TILES > 1 && BLOCKWISE { black_box(&mut all) } else { &mut all };
    let blocks = group.factors.as_chunks::<ROWS>().0;
    for factors in if BLOCKWISE { blocks } else { &blocks[..1] } {
        // SAFETY: see the module's comment.
        unsafe {
            let headers = take_each(&mut streams, layout.header.bytes());
            fetch_ahead::<TILES>(headers[0], caching);
            let mut sums = [[D::Registers::splat(0); ROWS]; TILES];
            if BITS == 8 {
                for tile in 0..TILES {
                    let is_shifted = !is_widened && layout.shift() != 0;
                    let shifts = is_shifted.then_some(&columns[tile].shift_correction);
                    sums[tile] = corrections::<D::Registers, ROWS>(factors, shifts);
                }
            }
            let codes = take_each(&mut streams, layout.block * TILE * BITS / 8);
            match &group.left_out {
                Some(left_out) if is_widened => {
                    add_runs::<D, ROWS, TILES>(&mut sums, codes, (words, left_out), caching);
                }
                _ if BITS == 4 => {
                    add_nibbles::<D, ROWS, TILES>(&mut sums, codes, &mut words, caching)
                }
                _ => add_bytes::<D, ROWS, TILES>(&mut sums, codes, &mut words, caching),
            }
            if BITS == 8 && layout.gain.is_some() {
                for tile in 0..TILES {
                    for row in 0..ROWS {
                        totals[tile][row] = D::Registers::as_floats(sums[tile][row]);
                    }
                }
                break;
            }
            match BITS == 4 || layout.header.zero_points {
                true => add_blocks::<D::Registers, ROWS, TILES, true>(
                    totals,
                    &sums,
                    (layout, headers),
                    factors,
                ),
                false => add_blocks::<D::Registers, ROWS, TILES, false>(
                    totals,
                    &sums,
                    (layout, headers),
                    factors,
                ),
            }
        }
    }
    *totals
}

/// Scales one block's sums, and adds them to the totals. It rounds as the scalar reference does.
#[inline(always)]
unsafe fn add_blocks<
    R: Registers,
    const ROWS: usize,
    const TILES: usize,
    const ZERO_POINTS: bool,
>(
    totals: &mut [[R::Floats; ROWS]; TILES],
    sums: &[[R::Integers; ROWS]; TILES],
    (layout, headers): (&Layout, [&[u8]; TILES]),
    factors: &[Factors; ROWS],
) {
    for tile in 0..TILES {
        // SAFETY: see the module's comment.
        unsafe {
            let [scales, zero_points] = R::read_header(layout, headers[tile]);
            for row in 0..ROWS {
                let header = (scales, ZERO_POINTS.then_some(zero_points));
                totals[tile][row] =
                    R::add_block(totals[tile][row], sums[tile][row], header, &factors[row]);
            }
        }
    }
}

/// What turns sums of unsigned codes times bytes into those of signed codes times whole integers.
#[inline(always)]
unsafe fn corrections<R: Registers, const ROWS: usize>(
    factors: &[Factors; ROWS],
    shifts: Option<&[i32; TILE]>,
) -> [R::Integers; ROWS] {
    // SAFETY: see the module's comment.
    unsafe {
        let mut sums = [R::splat(0); ROWS];
        for (sum, row) in sums.iter_mut().zip(factors) {
            *sum = R::splat(row.unsigned_correction);
        }
        if let Some(shifts) = shifts {
            for sum in &mut sums {
                *sum = R::add(*sum, R::integers(cast_ref(shifts)));
            }
        }
        sums
    }
}
