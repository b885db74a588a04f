//! A quick trial of a kernel against the reference, for processors and emulators that no test has met.

use ndarray::Array2;

use crate::kernel::SupportedKernel;
use crate::layout::{Format, Header, Layout, Weights};
use crate::matmuls::MatMuls;
use crate::team::OneThread;

/// A group of each size, and a last block and a last tile that are not whole.
const ROWS: usize = 15;
const INPUTS: usize = 40;
const OUTPUTS: usize = 36;

pub(crate) fn agrees(kernel: SupportedKernel, reference: SupportedKernel) -> bool {
    let header = Header { half_scales: true, zero_points: true };
    let layout = |format| Layout::new(format, header, INPUTS, OUTPUTS);
    // Kernels may treat small integers in another way than large ones.
    let [small, large] = [(0.06, 128), (0.01, 3)]
        .map(|(scale, zero_point)| layout(Format::Static { scale, zero_point }));
    let in_two_terms = small.and_then(|small| small.in_two_terms(254.0));
    let blocks = [Format::Blocks8(32), Format::Blocks4(32)].map(layout);
    [small, large, in_two_terms].into_iter().chain(blocks).all(|layout| {
        let [found, expected] = [kernel, reference].map(|kernel| trial(kernel, layout?));
        found.is_some() && found == expected
    })
}

fn trial(kernel: SupportedKernel, layout: Layout) -> Option<Vec<f32>> {
    let highest = if layout.is_four_bit() { 15 } else { 255 };
    let code = |(row, column): (usize, usize)| (row * 89 + column * 53) as u8 & highest;
    let by_block = (layout.blocks(), OUTPUTS);
    let [codes, zero_points] =
        [(INPUTS, OUTPUTS), by_block].map(|shape| Array2::from_shape_fn(shape, code));
    let scales = zero_points.mapv(|code| f32::from(code) / 64.0 + 0.5);
    let weights = Weights {
        codes: codes.view(),
        scales: scales.view(),
        zero_points: zero_points.view(),
        centre: None,
        bias: None,
    };
    let input: Vec<_> = (0..ROWS * INPUTS).map(|index| 3.0 * (index as f32).sin()).collect();
    let mut output = vec![0.0; ROWS * OUTPUTS];
    let mut matmuls = MatMuls::with_kernel(kernel, &[layout]).ok()?;
    matmuls.store(0, &weights).ok()?;
    matmuls.multiply(0, &input, &mut output, &OneThread).ok()?;
    Some(output)
}
