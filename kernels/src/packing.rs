//! Writes weights as [tiles](crate::layout), and has the orders of codes that kernels share.

use half::f16;
use ndarray::{Array2, s};

use crate::layout::{Layout, TILE, Weights};
use crate::prefetch::Caching;

/// Flipping this bit makes a code signed, by taking 128 from it.
pub(crate) const SIGN: u8 = 0x80;

/// Some neighbouring tiles of one MatMul.
#[derive(Clone, Copy)]
pub(crate) struct Tiles<'a> {
    pub layout: &'a Layout,
    pub packed: &'a [u8],
    /// One for each tile.
    pub columns: &'a [Columns],
    pub caching: Caching,
}

/// What the columns of a tile have once, and not for each block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Columns {
    pub bias: [f32; TILE],
    /// What a sum loses when the [`Layout::shift`] is taken from every activation.
    pub shift_correction: [i32; TILE],
}

/// Fills `packed`, with `pack_codes` for the codes of each record. What pads the last block meets
/// zero activations, and what pads the last tile is not kept.
pub(crate) fn pack(
    layout: &Layout,
    weights: &Weights,
    packed: &mut [u8],
    mut pack_codes: impl FnMut(&[[u8; TILE]], &mut [u8]),
) -> Vec<Columns> {
    let mut codes = Array2::zeros((layout.padded_inputs(), TILE));
    let pack_tile = |(index, tile): (usize, &mut [u8])| {
        let range = index * TILE..layout.outputs.min((index + 1) * TILE);
        codes
            .slice_mut(s![..layout.inputs, ..range.len()])
            .assign(&weights.codes.slice(s![.., range.clone()]));
        let codes = codes.as_slice().unwrap_or_default().as_chunks().0;
        let records = tile.chunks_exact_mut(layout.record_bytes());
        for (block, (record, codes)) in records.zip(codes.chunks(layout.block)).enumerate() {
            let (header, packed) = record.split_at_mut(layout.header.bytes());
            for (lane, column) in range.clone().enumerate() {
                let at = (block, column);
                write_header(layout, header, lane, weights.scales[at], weights.zero_points[at]);
            }
            pack_codes(codes, packed);
        }
        let mut columns = Columns::default();
        if layout.shift() != 0 {
            let mut sums = [0; TILE];
            for codes in codes {
                sums.iter_mut().zip(codes).for_each(|(sum, &code)| *sum += i32::from(code) - 128);
            }
            columns.shift_correction = sums.map(|sum| sum * layout.shift());
        }
        if let Some(bias) = &weights.bias {
            columns.bias[..range.len()].copy_from_slice(&bias[range]);
        }
        columns
    };
    packed.chunks_exact_mut(layout.tile_bytes()).enumerate().map(pack_tile).collect()
}

/// The zero point is a signed byte: that of 8-bit weights is less 128, as their codes are taken.
fn write_header(layout: &Layout, header: &mut [u8], lane: usize, scale: f32, zero_point: u8) {
    let (scales, zero_points) = header.split_at_mut(layout.header.scale_bytes());
    match layout.header.half_scales {
        true => scales.as_chunks_mut().0[lane] = f16::from_f32(scale).to_le_bytes(),
        false => scales.as_chunks_mut().0[lane] = scale.to_le_bytes(),
    }
    if let Some(stored) = zero_points.get_mut(lane) {
        *stored = if layout.is_four_bit() { zero_point } else { zero_point ^ SIGN };
    }
}

/// Puts `INPUTS` codes of each column side by side, with the bits of `flip` flipped.
pub(crate) fn interleave_bytes<const INPUTS: usize>(
    codes: &[[u8; TILE]],
    flip: u8,
    packed: &mut [u8],
) {
    let steps = packed.as_chunks_mut::<INPUTS>().0.as_chunks_mut::<TILE>().0;
    for (codes, step) in codes.as_chunks::<INPUTS>().0.iter().zip(steps) {
        *step = std::array::from_fn(|lane| std::array::from_fn(|input| codes[input][lane] ^ flip));
    }
}

/// Puts `INPUTS` codes of each column side by side, and as many more in their high nibbles.
pub(crate) fn interleave_nibbles<const INPUTS: usize>(codes: &[[u8; TILE]], packed: &mut [u8]) {
    let steps = packed.as_chunks_mut::<INPUTS>().0.as_chunks_mut::<TILE>().0;
    for ([low, high], step) in codes.as_chunks::<INPUTS>().0.as_chunks().0.iter().zip(steps) {
        for (lane, bytes) in step.iter_mut().enumerate() {
            *bytes = std::array::from_fn(|input| low[input][lane] & 15 | high[input][lane] << 4);
        }
    }
}
