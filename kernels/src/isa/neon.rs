//! The loops that the kernels of ARM64 share. A register holds four columns, so a tile takes four,
//! and the sums of four rows take half of all registers.
//!
//! Both instruction sets take their inputs from whole registers of activations, where x86-64 repeats
//! one word of them, so they do not share its loops.
//! Everything here is inlined into a kernel's `multiply`, and has plain loops, since a closure
//! would not take on its instruction set.

mod dotprod;
mod i8mm;

use std::arch::aarch64::*;

use bytemuck::{Zeroable, cast, pod_read_unaligned};
use ndarray::ArrayViewMut2;

pub(super) use self::dotprod::Dotprod;
pub(super) use self::i8mm::I8mm;
use crate::activations::{Factors, Group};
use crate::layout::{Format, Header, Layout, SPAN, TILE};
use crate::packing::{Columns, SIGN, Tiles, interleave_bytes, interleave_nibbles};

const GROUP_ROWS: usize = 4;
/// The bytes of a register.
const REGISTER: usize = 16;

/// A lane for each column of a tile.
type Sums = [int32x4_t; 4];
type Floats = [float32x4_t; 4];

/// One instruction set's integer multiplication.
trait Product {
    /// The sums of one block of one tile. `spans` are the block's activations, as `round` left them.
    unsafe fn block<const ROWS: usize, const BITS: usize>(
        codes: &[u8],
        spans: &[[[u8; SPAN]; ROWS]],
    ) -> [Sums; ROWS];
}

/// A *step* is `INPUTS` codes of each column, side by side. With 4 bits, two steps share their bytes.
fn pack<const INPUTS: usize>(layout: &Layout, codes: &[[u8; TILE]], packed: &mut [u8]) {
    match layout.is_four_bit() {
        true => interleave_nibbles::<INPUTS>(codes, packed),
        false => interleave_bytes::<INPUTS>(codes, SIGN, packed),
    }
}

/// One register of one step of a span that [`pack`] wrote. A step has `INPUTS` registers.
#[inline(always)]
fn weights<const INPUTS: usize, const BITS: usize>(
    codes: &[u8],
    step: usize,
    register: usize,
) -> int8x16_t {
    let bytes = codes.as_chunks::<REGISTER>().0[step * BITS / 8 * INPUTS + register];
    // SAFETY: every ARM64 processor has NEON.
    cast(unsafe {
        match (BITS, step % 2) {
            (4, 0) => vandq_u8(cast(bytes), vdupq_n_u8(15)),
            (4, _) => vshrq_n_u8::<4>(cast(bytes)),
            _ => cast(bytes),
        }
    })
}

/// Takes every group over a tile while that is in the cache.
///
/// # Safety
/// The processor must have the instructions of `P`.
#[inline(always)]
unsafe fn multiply<P: Product>(tiles: Tiles, groups: &[Group], mut output: ArrayViewMut2<f32>) {
    let packed = tiles.packed.chunks_exact(tiles.layout.tile_bytes());
    for (index, (packed, columns)) in packed.zip(tiles.columns).enumerate() {
        let tile = Tile { layout: tiles.layout, packed, columns, first_column: index * TILE };
        let mut row = 0;
        for group in groups {
            // SAFETY: the caller's promise.
            unsafe {
                match group.rows {
                    GROUP_ROWS => tile.fill::<P, GROUP_ROWS>(group, &mut output, row),
                    2 => tile.fill::<P, 2>(group, &mut output, row),
                    _ => tile.fill::<P, 1>(group, &mut output, row),
                }
            }
            row += group.rows;
        }
    }
}

struct Tile<'a> {
    layout: &'a Layout,
    packed: &'a [u8],
    columns: &'a Columns,
    first_column: usize,
}

impl Tile<'_> {
    #[inline(always)]
    unsafe fn fill<P: Product, const ROWS: usize>(
        &self,
        group: &Group,
        output: &mut ArrayViewMut2<f32>,
        first_row: usize,
    ) {
        // SAFETY: the promise of `multiply`'s caller.
        let totals = unsafe {
            // What the presets write is compiled with its form known, since a block is short.
            let Layout { format, header: Header { half_scales, zero_points }, .. } = *self.layout;
            match (format, half_scales, zero_points) {
                (Format::Blocks4(SPAN), true, true) => {
                    self.totals::<P, ROWS, 4>(usual::<4>(self.layout), group)
                }
                (Format::Blocks8(SPAN), true, false) => {
                    self.totals::<P, ROWS, 8>(usual::<8>(self.layout), group)
                }
                (Format::Blocks4(_), ..) => self.totals::<P, ROWS, 4>(*self.layout, group),
                _ => self.totals::<P, ROWS, 8>(*self.layout, group),
            }
        };
        for (row, totals) in (first_row..).zip(totals) {
            let row = output.row_mut(row).into_slice().unwrap_or_default();
            let (place, results) = (&mut row[self.first_column..], cast::<_, [f32; TILE]>(totals));
            match place.first_chunk_mut() {
                Some(whole) => *whole = results,
                None => place.copy_from_slice(&results[..place.len()]),
            }
        }
    }

    #[inline(always)]
    unsafe fn totals<P: Product, const ROWS: usize, const BITS: usize>(
        &self,
        layout: Layout,
        group: &Group,
    ) -> [Floats; ROWS] {
        let Self { packed, columns, .. } = *self;
        let spans = group.integers.as_chunks::<SPAN>().0.as_chunks::<ROWS>().0;
        let blocks =
            spans.chunks_exact(layout.block / SPAN).zip(group.factors.as_chunks::<ROWS>().0);
        let (is_shifted, shifts) = (layout.shift() != 0, cast::<_, Sums>(columns.shift_correction));
        // Without them the zero of 8-bit codes is 0, and taking that away changes no bit.
        let has_zero_points = BITS == 4 || layout.header.zero_points;
        let mut totals = [cast::<_, Floats>(columns.bias); ROWS];
        for (record, (spans, factors)) in packed.chunks_exact(layout.record_bytes()).zip(blocks) {
            let (header, codes) = record.split_at(layout.header.bytes());
            // SAFETY: the promise of `multiply`'s caller.
            unsafe {
                let mut sums = P::block::<ROWS, BITS>(codes, spans);
                if BITS == 8 && is_shifted {
                    for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                        *sum = vaddq_s32(*sum, shifts[index % 4]);
                    }
                }
                if BITS == 8 && layout.gain.is_some() {
                    for (totals, sums) in totals.iter_mut().zip(sums) {
                        *totals = cast(sums);
                    }
                    break;
                }
                let (scales, zero_points) = header.split_at(layout.header.scale_bytes());
                let zero_points = match has_zero_points {
                    true => Some(read_zero_points(&layout, zero_points)),
                    false => None,
                };
                add_block(&mut totals, sums, read_scales(&layout, scales), zero_points, factors);
            }
        }
        totals
    }
}

/// A copy of a layout that has blocks of one span and the usual header, with those as constants.
#[inline(always)]
fn usual<const BITS: usize>(layout: &Layout) -> Layout {
    let format = if BITS == 4 { Format::Blocks4(SPAN) } else { Format::Blocks8(SPAN) };
    let header = Header { half_scales: true, zero_points: BITS == 4 };
    Layout { format, header, block: SPAN, gain: None, ..*layout }
}

#[inline(always)]
fn read_scales(layout: &Layout, scales: &[u8]) -> Floats {
    if !layout.header.half_scales {
        return pod_read_unaligned(scales);
    }
    let (halves, mut scales) = (pod_read_unaligned::<[uint16x4_t; 4]>(scales), Floats::zeroed());
    for (scales, halves) in scales.iter_mut().zip(halves) {
        // SAFETY: every ARM64 processor has NEON, and can convert float16.
        *scales = unsafe { vcvt_f32_f16(vreinterpret_f16_u16(halves)) };
    }
    scales
}

#[inline(always)]
fn read_zero_points(layout: &Layout, codes: &[u8]) -> Floats {
    let Some(&codes) = codes.first_chunk::<TILE>() else {
        return cast([f32::from(layout.middle()); TILE]);
    };
    let mut zero_points = Floats::zeroed();
    // SAFETY: every ARM64 processor has NEON.
    unsafe {
        let wide = [vmovl_s8(vget_low_s8(cast(codes))), vmovl_high_s8(cast(codes))];
        for (zero_points, codes) in zero_points.iter_mut().zip(cast::<_, [int16x4_t; 4]>(wide)) {
            *zero_points = vcvtq_f32_s32(vmovl_s16(codes));
        }
    }
    zero_points
}

/// Adds one block's integer sums to `totals`, rounding as the scalar reference does.
#[inline(always)]
fn add_block<const ROWS: usize>(
    totals: &mut [Floats; ROWS],
    sums: [Sums; ROWS],
    scales: Floats,
    zero_points: Option<Floats>,
    factors: &[Factors; ROWS],
) {
    for row in 0..ROWS {
        for register in 0..4 {
            // SAFETY: every ARM64 processor has NEON.
            totals[row][register] = unsafe {
                let mut sum = vcvtq_f32_s32(sums[row][register]);
                if let Some(zero_points) = &zero_points {
                    sum = vfmsq_n_f32(sum, zero_points[register], factors[row].sum);
                }
                let scale = vmulq_n_f32(scales[register], factors[row].scale);
                vfmaq_f32(totals[row][register], sum, scale)
            };
        }
    }
}
