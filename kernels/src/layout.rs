//! The form of one MatMul's weights, and the room that they take once packed.
//!
//! A *tile* is 16 columns, whole. It holds a *record* for each block of inputs: a header of 16
//! scales and zero points, and then the codes, in the order that the kernel reads them.

use ndarray::ArrayView2;

/// The columns of a tile.
pub(crate) const TILE: usize = 16;
/// Blocks are multiples of this many inputs.
pub(crate) const SPAN: usize = 32;
/// With more, a sum of 255 x 128 could overflow.
const LONGEST_BLOCK: usize = 1 << 16;

/// How the weights are quantized, and how activations are rounded to meet them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// 8-bit weights with a scale a column, and activations rounded to this unsigned 8-bit grid.
    Static {
        /// The distance between two neighbouring values of the grid.
        scale: f32,
        /// The integer that stands for an activation of zero.
        zero_point: u8,
    },
    /// 8-bit weights in blocks of this many inputs. Each block of activations is rounded to 8 bits
    /// by its own extreme.
    Blocks8(usize),
    /// The same with 4-bit weights.
    Blocks4(usize),
}

/// What is stored for each block. Every byte of it is read for every token.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// Store the scales as float16. Set it only where that holds them exactly.
    pub half_scales: bool,
    /// Store a zero point for each column. Without them, the middle code (128, or 8) is zero.
    pub zero_points: bool,
}

impl Header {
    pub(crate) fn scale_bytes(self) -> usize {
        TILE * if self.half_scales { 2 } else { 4 }
    }

    pub(crate) fn bytes(self) -> usize {
        self.scale_bytes() + if self.zero_points { TILE } else { 0 }
    }
}

/// The format and shape of one MatMul's weights, checked to be one that the kernels take.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub(crate) format: Format,
    pub(crate) header: Header,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) block: usize,
    /// Kept, since kernels ask at every tile and a division would pause their stream of weights.
    pub(crate) blocks: usize,
    /// For a static MatMul [in two terms](Self::in_two_terms).
    pub(crate) gain: Option<f32>,
}

/// One MatMul's constants, before they are packed.
///
/// A weight is `(code - zero point) * scale`. Signed types are shifted up, in both alike.
pub struct Weights<'a> {
    /// The quantized weights as `[inputs, outputs]`, one in each byte even if they have 4 bits.
    pub codes: ArrayView2<'a, u8>,
    /// What one step of a code is worth, as `[blocks, outputs]`.
    pub scales: ArrayView2<'a, f32>,
    /// The code of a zero weight, as `[blocks, outputs]`.
    pub zero_points: ArrayView2<'a, u8>,
    /// Subtracted from each row before it is rounded.
    pub centre: Option<Vec<f32>>,
    /// Added to each row of the result.
    pub bias: Option<Vec<f32>>,
}

impl Layout {
    /// For weights of `inputs` rows and `outputs` columns. `None` if the kernels do not take them:
    /// a block must be a multiple of 32 inputs, and no longer than 65,536.
    pub fn new(format: Format, header: Header, inputs: usize, outputs: usize) -> Option<Self> {
        let block = match format {
            Format::Static { scale, .. } if !scale.is_normal() => return None,
            Format::Static { .. } => inputs.checked_next_multiple_of(SPAN)?,
            Format::Blocks8(block) | Format::Blocks4(block) => block,
        };
        let is_usual = (SPAN..=LONGEST_BLOCK).contains(&block) && block.is_multiple_of(SPAN);
        // Padding a much shorter column to a whole block would waste memory.
        let fits = inputs > 0 && outputs > 0 && block <= inputs.saturating_mul(2).max(4 * SPAN);
        (is_usual && fits).then(|| Self {
            format,
            header,
            inputs,
            outputs,
            block,
            blocks: inputs.div_ceil(block),
            gain: None,
        })
    }

    /// The same, but what rounding leaves of each activation is multiplied by `gain`, rounded too,
    /// and has its product added at its true size. `None` unless the format is static.
    pub fn in_two_terms(self, gain: f32) -> Option<Self> {
        let fits = matches!(self.format, Format::Static { .. }) && gain.is_normal();
        fits.then_some(Self { gain: Some(gain), ..self })
    }

    /// How many scales each column has: one for [`Format::Static`].
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The columns of the weights, and so the length of a row of the result.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub(crate) fn is_four_bit(&self) -> bool {
        matches!(self.format, Format::Blocks4(_))
    }

    /// The zero point of a header that has none. 8-bit codes are taken less 128.
    pub(crate) fn middle(&self) -> i8 {
        if self.is_four_bit() { 8 } else { 0 }
    }

    /// What must be taken from a rounded activation for it to fit a signed byte.
    pub(crate) fn shift(&self) -> i32 {
        match self.format {
            Format::Static { zero_point, .. } => 128 - i32::from(zero_point),
            Format::Blocks8(_) | Format::Blocks4(_) => 0,
        }
    }

    /// The inputs, padded to whole blocks.
    pub(crate) fn padded_inputs(&self) -> usize {
        self.blocks() * self.block
    }

    pub(crate) fn record_bytes(&self) -> usize {
        self.header.bytes() + TILE * if self.is_four_bit() { self.block / 2 } else { self.block }
    }

    pub(crate) fn tile_bytes(&self) -> usize {
        self.blocks() * self.record_bytes()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.outputs.div_ceil(TILE) * self.tile_bytes()
    }

    pub(crate) fn describes(&self, weights: &Weights) -> bool {
        let by_block = (self.blocks(), self.outputs);
        weights.codes.dim() == (self.inputs, self.outputs)
            && weights.scales.dim() == by_block
            && weights.zero_points.dim() == by_block
            && weights.centre.as_ref().is_none_or(|centre| centre.len() == self.inputs)
            && weights.bias.as_ref().is_none_or(|bias| bias.len() == self.outputs)
    }
}
