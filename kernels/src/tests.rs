use std::io::{self, Write};

use ndarray::{Array2, ArrayViewMut2};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::activations::{Group, Rows};
use crate::isa::{KERNELS, REFERENCE};
use crate::kernel::Kernel;
use crate::layout::TILE;
use crate::packing::Tiles;

const STATIC: Format = Format::Static { scale: 0.01, zero_point: 77 };
const FORMATS: [Format; 5] =
    [STATIC, Format::Blocks8(32), Format::Blocks8(128), Format::Blocks4(32), Format::Blocks4(64)];

const FULL: Header = Header { half_scales: false, zero_points: true };

pub(crate) struct Threads;

impl Parallel for Threads {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> io::Result<()> {
        std::thread::scope(|scope| {
            (0..count).for_each(|index| drop(scope.spawn(move || task(index))))
        });
        Ok(())
    }
}

/// Those to test beside the reference. The rest are named, past the test harness's capture.
fn vector_kernels() -> Vec<SupportedKernel> {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let supported = KERNELS.iter().filter_map(|&kernel| {
        SupportedKernel::new(kernel).or_else(|| {
            let name = kernel.name();
            writeln!(io::stderr(), "SKIPPED {test} for {name}: this processor lacks it").unwrap();
            None
        })
    });
    supported.collect()
}

fn multiply(
    kernel: SupportedKernel,
    layout: Layout,
    weights: &Weights,
    x: &Array2<f32>,
) -> Array2<f32> {
    let mut matmuls = MatMuls::with_kernel(kernel, &[layout, layout]).unwrap();
    matmuls.store(1, weights).unwrap();
    let mut y = Array2::from_elem((x.nrows(), layout.outputs), f32::MAX);
    matmuls.multiply(1, x.as_slice().unwrap(), y.as_slice_mut().unwrap(), &Threads).unwrap();
    y
}

/// The reference's result, once each of `kernels` has given the same.
fn agreed(
    kernels: &[SupportedKernel],
    layout: Layout,
    weights: &Weights,
    x: &Array2<f32>,
) -> Array2<f32> {
    let expected = multiply(SupportedKernel::new(REFERENCE).unwrap(), layout, weights, x);
    let bits = |y: &f32| (!y.is_nan()).then(|| y.to_bits());
    for &kernel in kernels {
        let found = multiply(kernel, layout, weights, x);
        assert!(found.map(bits) == expected.map(bits), "{kernel:?}, {layout:?}, {:?}", x.dim());
    }
    expected
}

/// Rounds the activations and widens the weights as ONNX specifies, and multiplies in float64.
fn in_float64(layout: Layout, weights: &Weights, x: &Array2<f32>) -> Array2<f64> {
    let at = |vector: &Option<Vec<f32>>, index: usize| {
        vector.as_ref().map_or(0.0, |vector| vector[index])
    };
    let x =
        Array2::from_shape_fn(x.dim(), |(row, input)| x[(row, input)] - at(&weights.centre, input));
    let bias = Array2::from_shape_fn((x.nrows(), layout.outputs), |(_, output)| {
        f64::from(at(&weights.bias, output))
    });
    let peaks = Array2::from_shape_fn((x.nrows(), layout.blocks()), |(row, block)| {
        let inputs = block * layout.block..layout.inputs.min((block + 1) * layout.block);
        inputs.fold(1e-30f32, |peak, input| peak.max(x[(row, input)].abs()))
    });
    let rounded = Array2::from_shape_fn(x.dim(), |(row, input)| {
        let (scale, zero) = match layout.format {
            Format::Static { scale, zero_point } => (scale, f32::from(zero_point)),
            _ => (peaks[(row, input / layout.block)] / 127.0, 128.0),
        };
        let round =
            |x: f32| (((x / scale).round_ties_even() + zero).clamp(0.0, 255.0) - zero) * scale;
        let x = x[(row, input)];
        let second = layout.gain.map_or(0.0, |gain| round((x - round(x)) * gain) / gain);
        f64::from(round(x)) + f64::from(second)
    });
    bias + rounded.dot(&Array2::from_shape_fn(weights.codes.dim(), |(input, output)| {
        let block = (input / layout.block, output);
        (f64::from(weights.codes[(input, output)]) - f64::from(weights.zero_points[block]))
            * f64::from(weights.scales[block])
    }))
}

fn highest(format: Format) -> u8 {
    if matches!(format, Format::Blocks4(_)) { 15 } else { 255 }
}

#[test]
fn every_kernel_gives_the_plain_result_for_any_shape() {
    let (kernels, mut random) = (vector_kernels(), ChaCha8Rng::seed_from_u64(1));
    for mut format in FORMATS.into_iter().cycle().take(250) {
        if let Format::Static { zero_point, .. } = &mut format {
            *zero_point = [0, 128, 255, random.random()][random.random_range(0..4)];
        }
        let [rows, inputs, outputs] =
            [0..24, 1..300, 1..120].map(|sizes| random.random_range(sizes));
        let header = Header { half_scales: random.random(), zero_points: random.random() };
        let layout = Layout::new(format, header, inputs, outputs).unwrap();
        let layout = layout.in_two_terms(254.0).filter(|_| random.random()).unwrap_or(layout);
        let by_block = (layout.blocks(), outputs);
        let [tied, mut zero_points] = [(outputs, inputs), by_block].map(|shape| {
            Array2::from_shape_simple_fn(shape, || random.random_range(0..=highest(format)))
        });
        if !header.zero_points {
            zero_points.fill(highest(format) / 2 + 1);
        }
        let [scales, x, centre, bias] = [by_block, (rows, inputs), (1, inputs), (1, outputs)]
            .map(|shape| Array2::from_shape_simple_fn(shape, || random.random_range(-2.0..2.0)));
        let scales = scales.mapv(|scale| half::f16::from_f32(scale).to_f32());
        let [centre, bias] =
            [centre, bias].map(|row| random.random::<bool>().then(|| row.row(0).to_vec()));
        let weights = Weights {
            codes: tied.t(),
            scales: scales.view(),
            zero_points: zero_points.view(),
            centre,
            bias,
        };
        let (found, expected) =
            (agreed(&kernels, layout, &weights, &x), in_float64(layout, &weights, &x));
        let limit = 1e-5 * expected.fold(1.0f64, |most, y| most.max(y.abs()));
        let agree = found.iter().zip(&expected).all(|(a, b)| (f64::from(*a) - b).abs() < limit);
        assert!(agree, "{layout:?}, {rows} rows");

        let odd = [f32::NAN, f32::INFINITY, f32::MIN, f32::MIN_POSITIVE, 1e-45, -0.0];
        let mut x = x.mapv(|x| x * [0.0, 1e-40, 1.0, 1e30][inputs % 4]);
        for mut row in x.rows_mut() {
            row[random.random_range(0..inputs)] = odd[random.random_range(0..odd.len())];
        }
        agreed(&kernels, layout, &weights, &x);
    }
}

#[test]
fn extremes_do_not_saturate_and_nan_is_not_hidden() {
    let kernels = vector_kernels();
    let widest = [0, 255].map(|zero_point| Format::Static { scale: 0.01, zero_point });
    let longest = [Format::Blocks8(1 << 16), Format::Blocks4(1 << 16)];
    let layout_of = |format| Layout::new(format, FULL, 1 << 16, 2).unwrap();
    let layouts = FORMATS.into_iter().chain(widest).chain(longest).map(layout_of);
    let middle = layout_of(Format::Static { scale: 0.99, zero_point: 128 });
    for layout in layouts.chain([254.0, 0.5].map(|gain| middle.in_two_terms(gain).unwrap())) {
        let format = layout.format;
        let ends = [0, highest(format)];
        let codes = Array2::from_shape_fn((1 << 16, 2), |(_, output)| ends[output]);
        let zero_points =
            Array2::from_shape_fn((layout.blocks(), 2), |(_, output)| ends[1 - output]);
        let scales = Array2::ones(zero_points.dim());
        let weights = Weights {
            codes: codes.view(),
            scales: scales.view(),
            zero_points: zero_points.view(),
            centre: None,
            bias: None,
        };
        let mut x = Array2::from_shape_fn((15, 1 << 16), |(row, _)| [127.0, -127.0, 0.0][row % 3]);
        let (found, expected) =
            (agreed(&kernels, layout, &weights, &x), in_float64(layout, &weights, &x));
        assert!(
            found.iter().zip(expected).all(|(a, b)| (f64::from(*a) - b).abs() <= 1e-4 * b.abs())
        );

        if !matches!(format, Format::Static { .. }) {
            x[(1, 40)] = f32::NAN;
            let y = agreed(&kernels, layout, &weights, &x);
            assert!(y.indexed_iter().all(|((row, _), y)| y.is_nan() == (row == 1)));
        }
    }
}

/// Each row points along one column's weights, where a sum is as large as their norms allow. From row
/// to row it grows, past what a sum of 16 bits holds, and in every run or in only one of many.
#[test]
fn sums_at_the_edge_of_sixteen_bits_stay_exact() {
    let (kernels, mut random) = (vector_kernels(), ChaCha8Rng::seed_from_u64(2));
    let (rows, inputs, outputs) = (127, 200, 40);
    for (peak, zero_point, loud_runs) in
        [0, 30, 64, 127].into_iter().flat_map(|peak| [(peak, 128, 1), (peak, 128, 6), (peak, 3, 6)])
    {
        let mut draw = |_| if random.random() { 128 + peak } else { 127 - peak };
        let codes = Array2::from_shape_fn((inputs, outputs), &mut draw);
        let x = Array2::from_shape_fn((rows, inputs), |(row, input)| {
            let size = if (input / 16 + row) % loud_runs == 0 { row + 20 } else { row % 7 };
            let is_turned = (codes[(input, row % outputs)] < 128) == (row % 2 == 0);
            if is_turned { -(size as f32) } else { size as f32 }
        });
        let (scales, zero_points) =
            (Array2::ones((1, outputs)), Array2::from_elem((1, outputs), 128));
        let weights = Weights {
            codes: codes.view(),
            scales: scales.view(),
            zero_points: zero_points.view(),
            centre: None,
            bias: None,
        };
        let format = Format::Static { scale: 1.0, zero_point };
        let layout = Layout::new(format, FULL, inputs, outputs).unwrap();
        let found = agreed(&kernels, layout, &weights, &x);
        assert_eq!(found.mapv(f64::from), in_float64(layout, &weights, &x));
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let unscaled = Format::Static { scale: 0.0, zero_point: 0 };
    let blocks = [0, 16, 48, 4096].map(Format::Blocks8).map(|format| (format, 64));
    for (format, inputs) in
        blocks.into_iter().chain([(STATIC, 0), (STATIC, 70_000), (unscaled, 64)])
    {
        assert!(Layout::new(format, FULL, inputs, 8).is_none(), "{format:?}");
    }
    let layouts = [Layout::new(STATIC, FULL, 4, 2).unwrap()];
    let mut matmuls = MatMuls::with_kernel(supported_kernels().last().unwrap(), &layouts).unwrap();
    let (codes, scales) = (Array2::zeros((4, 2)), Array2::zeros((1, 2)));
    let weights = Weights {
        codes: codes.view(),
        scales: scales.view(),
        zero_points: codes.view(),
        centre: None,
        bias: None,
    };
    assert!(matmuls.store(0, &weights).is_err());
    assert!(matmuls.multiply(0, &[0.0; 5], &mut [0.0; 2], &Threads).is_err());
    assert!(matmuls.multiply(1, &[0.0; 4], &mut [0.0; 2], &Threads).is_err());
}

#[test]
fn the_first_supported_kernel_is_the_best_and_the_reference_never_is() {
    let mut names: Vec<_> = supported_kernels().map(SupportedKernel::name).collect();
    assert_eq!(names.pop(), Some("scalar"));
    assert!(vector_kernels().into_iter().map(SupportedKernel::name).eq(names.iter().copied()));
    assert_eq!(best_kernel().map(SupportedKernel::name), names.first().copied());
    assert_eq!(Products::are_supported(), !names.is_empty());
    assert_eq!(Products::new(&[]).is_ok(), !names.is_empty());
}

/// The reference, but for one wrong bit in each block of the formats that `is_wrong` picks.
struct Faulty {
    is_wrong: fn(Format) -> bool,
}

#[allow(unsafe_code)]
impl Kernel for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn is_supported(&self) -> bool {
        true
    }

    fn group_rows(&self) -> usize {
        1
    }

    fn pack(&self, layout: &Layout, codes: &[[u8; TILE]], packed: &mut [u8]) {
        REFERENCE.pack(layout, codes, packed);
        packed[0] ^= u8::from((self.is_wrong)(layout.format));
    }

    unsafe fn round(&self, rows: Rows) -> Group {
        SupportedKernel::new(REFERENCE).unwrap().round(rows)
    }

    unsafe fn multiply(&self, tiles: Tiles, groups: &[Group], output: ArrayViewMut2<f32>) {
        SupportedKernel::new(REFERENCE).unwrap().multiply(tiles, groups, output);
    }
}

#[test]
fn a_kernel_that_is_wrong_in_any_format_is_not_chosen() {
    assert!(choice::checked(&Faulty { is_wrong: |_| false }).is_some());
    for faulty in [
        &Faulty { is_wrong: |format| matches!(format, Format::Static { .. }) },
        &Faulty { is_wrong: |format| matches!(format, Format::Blocks8(_)) },
        &Faulty { is_wrong: |format| matches!(format, Format::Blocks4(_)) },
    ] {
        assert!(choice::checked(faulty).is_none());
    }
}
