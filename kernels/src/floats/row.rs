//! What is done to one token's channels, apart from all other tokens.

use super::bidirectional::WholeHead;
use super::constants::Constants;
use super::functions;
use super::hadamard::Factored;
use super::lanes::{LANES, Lanes};
use super::product::Product;
use crate::two_terms::Sums;

/// What joins two floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arithmetic {
    /// Their sum.
    Add,
    /// The first less the second.
    Subtract,
    /// Their product.
    Multiply,
    /// The first over the second.
    Divide,
}

/// A function that is applied to each channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Function {
    /// The logistic function.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// Zero in place of what is negative.
    Relu,
    /// GELU, by the error function.
    Gelu,
    /// GELU's usual approximation.
    GeluByTanh,
}

/// Makes a row of floats from one other row, or for [`Self::Join`] from two.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RowOperation {
    /// Channel by channel, on two rows of one width.
    Join(Arithmetic),
    /// The same with constants as the second operand: one for each channel, or one for all.
    WithConstant(Arithmetic, Constants),
    /// On each channel.
    Apply(Function),
    /// RMSNorm or LayerNorm, on each run of as many channels as `gain` has.
    Normalize {
        /// Whether the mean is taken out first, as LayerNorm does.
        centres: bool,
        /// Added to the mean square.
        epsilon: f32,
        /// Multiplies the normalized channels.
        gain: Constants,
    },
    /// Picks these channels.
    Gather(Vec<usize>),
    /// Multiplies each run of as many channels as the matrix has rows by that matrix.
    Multiply {
        /// Row after row.
        matrix: Constants,
        /// The length of one of its rows.
        columns: usize,
    },
    /// Takes each run of channels as a matrix of `size` rows, and multiplies that from the left.
    MixBlocks {
        /// Square, row after row.
        matrix: Constants,
        /// Its rows, and so the blocks that are mixed with each other.
        size: usize,
        /// The channels of a block.
        block: usize,
    },
    /// Rotary positions: turns pairs of each head's channels by the token's angles.
    Rotate {
        /// The channels of a head.
        head_size: usize,
        /// How many pairs turn, from the start of each head.
        pairs: usize,
        /// Whether a pair is two neighbours, and not two channels that are `pairs` apart.
        interleaved: bool,
    },
}

impl RowOperation {
    /// That of its result, or `None` if it does not fit rows of these widths.
    pub(crate) fn width(&self, inputs: &[usize]) -> Option<usize> {
        let width = match (self, inputs) {
            (Self::Join(_), &[width, other]) => return (width == other).then_some(width),
            (_, &[width]) => width,
            _ => return None,
        };
        let fits = match self {
            Self::Join(_) => false,
            Self::WithConstant(_, constants) => [1, width].contains(&constants.len()),
            Self::Apply(_) => true,
            Self::Normalize { gain, .. } => width.is_multiple_of(gain.len()),
            Self::Gather(channels) => {
                return (*channels.iter().max()? < width).then_some(channels.len());
            }
            Self::Multiply { matrix, columns } => {
                let rows = matrix.len().checked_div(*columns)?;
                let fits = rows * columns == matrix.len() && width.is_multiple_of(rows);
                return width.checked_div(rows)?.checked_mul(*columns).filter(|_| fits);
            }
            Self::MixBlocks { matrix, size, block } => {
                size.checked_mul(*size)? == matrix.len()
                    && width.is_multiple_of(size.checked_mul(*block)?)
            }
            Self::Rotate { head_size, pairs, .. } => {
                width.is_multiple_of(*head_size) && (1..=head_size / 2).contains(pairs)
            }
        };
        fits.then_some(width)
    }
}

/// One row's worth of work.
pub(crate) enum RowWork<'a> {
    /// The row; then a join's second row, or a rotation's cosines and sines.
    Operation(&'a RowOperation, [&'a [f32]; 3]),
    /// A small matrix, and the row.
    Factored(&'a Factored, &'a [f32]),
    /// Rounds `values / scales` into `bytes`, and leaves the output alone.
    Quantize { values: &'a [f32], scales: &'a [f32], bytes: &'a mut [i8] },
    /// One head of an encoder's attention, which takes the output to work in.
    Attend(WholeHead<'a>),
    /// Finishes a MatMul in two terms, and leaves the output alone.
    Scale(Sums<'a>),
}

#[inline(always)]
pub(super) fn compute<L: Lanes>(work: RowWork, output: &mut [f32]) {
    let (operation, [x, second, third]) = match work {
        RowWork::Operation(operation, operands) => (operation, operands),
        RowWork::Factored(matrix, x) => return matrix.apply::<L>(x, output),
        RowWork::Attend(mut head) => return head.attend::<L>(output),
        RowWork::Scale(sums) => return sums.scale(),
        RowWork::Quantize { values, scales, bytes } => {
            for ((byte, value), scale) in bytes.iter_mut().zip(values).zip(scales) {
                *byte = functions::to_byte(value / scale);
            }
            return;
        }
    };
    match operation {
        RowOperation::Join(arithmetic) => join(*arithmetic, x, second, output),
        RowOperation::WithConstant(arithmetic, constants) => {
            join(*arithmetic, x, constants, output)
        }
        RowOperation::Apply(function) => apply(*function, x, output),
        RowOperation::Normalize { centres, epsilon, gain } => {
            for (x, output) in x.chunks_exact(gain.len()).zip(output.chunks_exact_mut(gain.len())) {
                normalize::<L>(x, *centres, *epsilon, gain, output);
            }
        }
        RowOperation::Gather(channels) => {
            output.iter_mut().zip(channels).for_each(|(y, &channel)| *y = x[channel]);
        }
        RowOperation::Multiply { matrix, columns } => {
            multiply::<L>(x, matrix, *columns, output);
        }
        RowOperation::MixBlocks { matrix, size, block } => {
            let length = size * block;
            for (x, output) in x.chunks_exact(length).zip(output.chunks_exact_mut(length)) {
                multiply::<L>(matrix, x, *block, output);
            }
        }
        RowOperation::Rotate { head_size, interleaved, .. } => {
            for (x, output) in x.chunks_exact(*head_size).zip(output.chunks_exact_mut(*head_size)) {
                rotate(x, second, third, *interleaved, output);
            }
        }
    }
}

/// A loop, where a function passed to `for_each` might be compiled for the wrong instruction set.
macro_rules! fill {
    ($output:expr, $operands:expr, |$pattern:pat_param| $value:expr) => {
        for (result, $pattern) in $output.iter_mut().zip($operands) {
            *result = $value;
        }
    };
}

#[inline(always)]
fn join(arithmetic: Arithmetic, x: &[f32], y: &[f32], output: &mut [f32]) {
    macro_rules! with {
        ($operator:tt) => {
            match y {
                &[y] => fill!(output, x, |x| x $operator y),
                _ => fill!(output, x.iter().zip(y), |(x, y)| x $operator y),
            }
        };
    }
    match arithmetic {
        Arithmetic::Add => with!(+),
        Arithmetic::Subtract => with!(-),
        Arithmetic::Multiply => with!(*),
        Arithmetic::Divide => with!(/),
    }
}

#[inline(always)]
fn apply(function: Function, x: &[f32], output: &mut [f32]) {
    match function {
        Function::Sigmoid => fill!(output, x, |&x| functions::sigmoid(x)),
        Function::Tanh => fill!(output, x, |&x| functions::tanh(x)),
        Function::Relu => fill!(output, x, |&x| if x < 0.0 { 0.0 } else { x }),
        Function::Gelu => fill!(output, x, |&x| functions::gelu(x)),
        Function::GeluByTanh => fill!(output, x, |&x| functions::gelu_by_tanh(x)),
    }
}

#[inline(always)]
fn normalize<L: Lanes>(x: &[f32], centres: bool, epsilon: f32, gain: &[f32], output: &mut [f32]) {
    let (whole, rest) = x.as_chunks::<LANES>();
    let mut mean = 0.0;
    if centres {
        let mut sums = L::splat(0.0);
        for x in whole {
            sums = sums.add(L::load(x));
        }
        mean = (sums.sum() + rest.iter().sum::<f32>()) / x.len() as f32;
    }
    let mut squares = L::splat(0.0);
    for x in whole {
        let centred = L::load(x).add(L::splat(-mean));
        squares = centred.mul_add(centred, squares);
    }
    let squares = squares.sum() + rest.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>();
    let factor = 1.0 / (squares / x.len() as f32 + epsilon).sqrt();
    fill!(output, x.iter().zip(gain), |(x, gain)| (x - mean) * factor * gain);
}

#[inline(always)]
fn multiply<L: Lanes>(left: &[f32], right: &[f32], columns: usize, output: &mut [f32]) {
    let (rows, left_stride) = (output.len() / columns, right.len() / columns);
    Product { left, left_stride, rows, right, columns, output, output_stride: columns }
        .compute::<L>();
}

#[inline(always)]
fn rotate(x: &[f32], cosines: &[f32], sines: &[f32], interleaved: bool, output: &mut [f32]) {
    let ((x, unturned), angles) = (x.split_at(2 * cosines.len()), cosines.iter().zip(sines));
    let (output, rest) = output.split_at_mut(x.len());
    rest.copy_from_slice(unturned);
    if interleaved {
        let pairs = x.as_chunks().0.iter().zip(angles);
        fill!(output.as_chunks_mut().0, pairs, |([a, b], (cos, sin))| [
            a * cos - b * sin,
            b * cos + a * sin
        ]);
    } else {
        let (first, second) = x.split_at(cosines.len());
        let (lower, upper) = output.split_at_mut(cosines.len());
        let pairs = first.iter().zip(second).zip(angles);
        fill!(lower, pairs.clone(), |((a, b), (cos, sin))| a * cos - b * sin);
        fill!(upper, pairs, |((a, b), (cos, sin))| b * cos + a * sin);
    }
}
