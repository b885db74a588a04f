//! Rounds rows of activations, and interleaves them in the order that the kernels read.
//!
//! All of it is inlined into each kernel, to be vectorized with that kernel's instructions.

use ndarray::ArrayView2;

use crate::floats::constants::aligned;
use crate::layout::{Format, Layout, SPAN};

/// Whole rows of float activations that are to pass over the weights together.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub layout: &'a Layout,
    pub centre: Option<&'a [f32]>,
    /// For a second term: what the first one's remainder is multiplied by.
    pub gain: Option<f32>,
    /// The greatest [`Kernel::weight_bound`](crate::kernel::Kernel::weight_bound) of any tile.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub weight_bound: i32,
    /// Each row lies in one piece.
    pub values: ArrayView2<'a, f32>,
}

/// [`Rows`], rounded.
pub(crate) struct Group {
    pub rows: usize,
    /// `[spans, rows, SPAN]` signed integers, each of one byte or of two.
    pub integers: Vec<u8>,
    /// `[blocks, rows]`.
    pub factors: Vec<Factors>,
    /// Only where the integers have been rewritten for sums of 16 bits: what those could not take.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub left_out: Option<Vec<LeftOut>>,
}

/// Four neighbouring integers of one row, with 16 bits each.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct LeftOut {
    pub row: usize,
    /// Which four.
    pub step: usize,
    pub words: [i32; 2],
}

/// One block of one row.
#[derive(Clone, Copy, Default)]
pub(crate) struct Factors {
    pub scale: f32,
    /// Of its integers, which the weights' zero points are multiplied with.
    pub sum: f32,
    /// Takes from a sum of its bytes times unsigned codes what signed codes would not have given.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub unsigned_correction: i32,
}

/// The loops over one block of a row, whose results must be those of [`Plain`].
pub(crate) trait Rounding: Copy {
    /// The largest magnitude. As bits, NaN is the largest, so it reaches the result through the scale.
    fn peak(self, block: &[[f32; SPAN]]) -> f32;

    /// Writes each span's integers, less `shift`, to every `stride`th place. Gives their sum
    /// without the shift.
    fn round<const BYTES: usize>(
        self,
        block: &[[f32; SPAN]],
        grid: &Grid,
        shift: i32,
        places: (&mut [[[u8; BYTES]; SPAN]], usize),
    ) -> i32;
}

/// Leaves vectorizing to the compiler.
#[derive(Clone, Copy)]
pub(crate) struct Plain;

impl Rounding for Plain {
    #[inline(always)]
    fn peak(self, block: &[[f32; SPAN]]) -> f32 {
        let mut peak = 0;
        for span in block {
            peak = span.iter().fold(peak, |peak, x| x.abs().to_bits().max(peak));
        }
        f32::from_bits(peak)
    }

    #[inline(always)]
    fn round<const BYTES: usize>(
        self,
        block: &[[f32; SPAN]],
        grid: &Grid,
        shift: i32,
        (places, stride): (&mut [[[u8; BYTES]; SPAN]], usize),
    ) -> i32 {
        // Lane by lane, or each span would be summed across its vector.
        let mut sums = [0; SPAN];
        for (span, values) in block.iter().enumerate() {
            let mut rounded = [[0; BYTES]; SPAN];
            for ((bytes, sum), &x) in rounded.iter_mut().zip(&mut sums).zip(values) {
                let integer = grid.round(x);
                *sum += integer;
                bytes.copy_from_slice(&(integer - shift).to_le_bytes()[..BYTES]);
            }
            places[span * stride] = rounded;
        }
        sums.iter().sum()
    }
}

impl Rows<'_> {
    /// To integers of `BYTES` bytes. Those of one byte are less the [`Layout::shift`].
    #[inline(always)]
    pub fn round<const BYTES: usize>(self, rounding: impl Rounding) -> Group {
        let (layout, rows) = (self.layout, self.values.nrows());
        let mut integers = vec![0; rows * layout.padded_inputs() * BYTES];
        let mut factors = vec![Factors::default(); rows * layout.blocks()];
        let spans = integers.as_chunks_mut::<BYTES>().0.as_chunks_mut::<SPAN>().0;
        let shift = if BYTES == 1 { layout.shift() } else { 0 };
        let (mut copy, grid) = (Vec::new(), Grid::of(layout.format));
        let is_static = matches!(layout.format, Format::Static { .. });
        for index in 0..rows {
            let blocks = self.prepared(index, &mut copy).chunks_exact(layout.block / SPAN);
            // Scales have a loop of their own, since a block's rounding would wait for its scale.
            for (block, values) in blocks.clone().enumerate() {
                factors[block * rows + index].scale =
                    if is_static { grid.scale } else { rounding.peak(values) / grid.high };
            }
            for (block, values) in blocks.enumerate() {
                let factors = &mut factors[block * rows + index];
                let places = &mut spans[block * values.len() * rows + index..];
                let grid = Grid { scale: factors.scale, ..grid };
                let sum = rounding.round(values, &grid, shift, (places, rows));
                factors.sum = sum as f32;
                factors.unsigned_correction = -128 * (sum - shift * layout.block as i32);
            }
        }
        Group { rows, integers, factors, left_out: None }
    }

    /// What is to be rounded of a row, in whole blocks.
    #[inline(always)]
    fn prepared<'a>(&'a self, index: usize, copy: &'a mut Vec<f32>) -> &'a [[f32; SPAN]] {
        let row = self.values.row(index).to_slice().unwrap_or_default();
        let length = self.layout.padded_inputs();
        if self.centre.is_none() && self.gain.is_none() && row.len() == length {
            return row.as_chunks().0;
        }
        let copy = aligned(copy, length);
        match self.centre {
            Some(centre) => {
                for ((centred, x), centre) in copy.iter_mut().zip(row).zip(centre) {
                    *centred = x - centre;
                }
            }
            None => copy[..row.len()].copy_from_slice(row),
        }
        if let Some(gain) = self.gain {
            let grid = Grid::of(self.layout.format);
            for x in copy.iter_mut() {
                *x = (*x - grid.round(*x) as f32 * grid.scale) * gain;
            }
        }
        copy.as_chunks().0
    }
}

/// The multiples of `scale` from `low` to `high`.
pub(crate) struct Grid {
    pub scale: f32,
    pub low: f32,
    pub high: f32,
}

impl Grid {
    /// A blockwise format's is yet to get a block's scale.
    #[inline(always)]
    fn of(format: Format) -> Self {
        match format {
            Format::Static { scale, zero_point } => {
                Self { scale, low: -f32::from(zero_point), high: (u8::MAX - zero_point).into() }
            }
            Format::Blocks8(_) | Format::Blocks4(_) => {
                Self { scale: 1.0, low: -127.0, high: 127.0 }
            }
        }
    }

    /// Ties go to even. Adding 1.5 x 2^23 leaves the integer in the low bits, and unlike `as` it
    /// vectorizes.
    #[inline(always)]
    fn round(&self, x: f32) -> i32 {
        const SHIFT: f32 = 12_582_912.0;
        let steps = x / self.scale;
        let steps = if steps > self.low { steps } else { self.low };
        let steps = if steps < self.high { steps } else { self.high };
        (steps + SHIFT).to_bits() as i32 - SHIFT.to_bits() as i32
    }
}
