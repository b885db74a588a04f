use std::f64::consts::PI;

use ndarray::linalg::kron;
use ndarray::{Array2, Array3, Array4, array, s};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::floats::hadamard::Factored;
use crate::tests::Threads;
use crate::{MatMuls, OneThread, Parallel, SupportedKernel, supported_kernels};

fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-2.0..2.0)).collect()
}

/// One operation on inputs of these widths.
fn program(operation: &Operation, widths: &[usize]) -> Program {
    let mut builder = Builder::default();
    let inputs: Vec<_> = widths.iter().map(|&width| builder.input(width)).collect();
    let result = builder.push(operation.clone(), &inputs).unwrap();
    builder.output(result);
    builder.finish().unwrap()
}

fn run(
    program: &Program,
    kernel: SupportedKernel,
    mut pass: Pass,
    pool: &dyn Parallel,
) -> std::io::Result<()> {
    program.run(
        &MatMuls::with_kernel(kernel, &[]).unwrap(),
        &mut pass,
        &mut Workspace::default(),
        pool,
    )
}

/// The one result that every kernel gives for a row.
fn on_row(operation: RowOperation, x: &[f32]) -> Vec<f32> {
    let operation = Operation::OnRow(operation);
    let program = program(&operation, &[x.len()]);
    let mut results: Vec<_> = supported_kernels()
        .map(|kernel| {
            let mut y = vec![0.0; operation.width(&[x.len()]).unwrap()];
            let pass = Pass {
                sequences: 1,
                tokens: 1,
                inputs: vec![x],
                outputs: vec![&mut y],
                ..Pass::default()
            };
            run(&program, kernel, pass, &OneThread).unwrap();
            y
        })
        .collect();
    results.dedup_by(|a, b| a.iter().zip(b).all(|(a, b)| a == b || a.is_nan() && b.is_nan()));
    assert_eq!(results.len(), 1, "{operation:?}");
    results.remove(0)
}

#[track_caller]
fn assert_close(found: &[f32], expected: impl IntoIterator<Item = f64>, limit: f64) {
    let expected: Vec<_> = expected.into_iter().collect();
    assert_eq!(found.len(), expected.len());
    for (&found, expected) in found.iter().zip(expected) {
        assert!(
            (f64::from(found) - expected).abs() <= limit * expected.abs().max(1.0),
            "{found}, {expected}"
        );
    }
}

#[test]
fn functions_are_as_close_as_float32_allows_and_keep_nan() {
    /// The normal distribution's density, summed in thin strips.
    fn below(x: f64) -> f64 {
        let step = x.clamp(-8.0, 8.0) / 4000.0;
        let density = |strip| (-((f64::from(strip) + 0.5) * step).powi(2) / 2.0).exp();
        0.5 + (0..4000).map(density).sum::<f64>() * step / (2.0 * PI).sqrt()
    }
    let plain = |function, x: f64| match function {
        Function::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Function::Tanh => x.tanh(),
        Function::Relu => x.max(0.0),
        Function::Gelu => x * below(x),
        Function::GeluByTanh => {
            0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    };
    let x: Vec<_> =
        noise(200, 1).iter().map(|x| x * x * x).chain([0.0, 90.0, -90.0, 1e5, -1e5]).collect();
    for function in
        [Function::Sigmoid, Function::Tanh, Function::Relu, Function::Gelu, Function::GeluByTanh]
    {
        let expected = x.iter().map(|&x| plain(function, x.into()));
        assert_close(&on_row(RowOperation::Apply(function), &x), expected, 1e-6);
        assert!(on_row(RowOperation::Apply(function), &[f32::NAN; 40]).iter().all(|y| y.is_nan()));
    }
}

#[test]
fn small_matrices_and_norms_of_any_shape_give_the_plain_result() {
    let matrix = |values: &[f32], rows: usize| {
        Array2::from_shape_vec((rows, values.len() / rows), values.to_vec())
            .unwrap()
            .mapv(f64::from)
    };
    for (rows, inner, columns) in [(1, 16, 100), (2, 5, 9), (7, 43, 43), (9, 9, 64), (32, 32, 48)] {
        let (left, right) = (noise(rows * inner, 2), noise(inner * columns, 3));
        let found = on_row(RowOperation::Multiply { matrix: right.clone().into(), columns }, &left);
        assert_close(&found, matrix(&left, rows).dot(&matrix(&right, inner)), 1e-5);

        let square = noise(inner * inner, 4);
        let mix =
            RowOperation::MixBlocks { matrix: square.clone().into(), size: inner, block: columns };
        let mixed = matrix(&square, inner).dot(&matrix(&right, inner));
        assert_close(&on_row(mix, &right.repeat(2)), mixed.iter().chain(&mixed).copied(), 1e-5);

        for centres in [false, true] {
            let mut expected = matrix(&right, inner);
            for mut row in expected.rows_mut() {
                row -= if centres { row.mean().unwrap() } else { 0.0 };
                row *= 3.0 / (row.dot(&row) / columns as f64 + 0.25).sqrt();
            }
            let norm =
                RowOperation::Normalize { centres, epsilon: 0.25, gain: vec![3.0; columns].into() };
            assert_close(&on_row(norm, &right), expected, 1e-6);
        }
    }
}

#[test]
fn a_matrix_with_a_hadamard_factor_is_found_and_gives_the_plain_result() {
    let kronecker = |rest: usize, order: usize| {
        let mut sylvester = Array2::ones((1, 1));
        while sylvester.nrows() < order {
            sylvester = kron(&array![[1.0, 1.0], [1.0, -1.0]], &sylvester);
        }
        kron(&Array2::from_shape_vec((rest, rest), noise(rest * rest, 5)).unwrap(), &sylvester)
    };
    let check = |matrix: Array2<f32>, count: usize, is_factored: [bool; 2]| {
        let (size, plain) = (matrix.nrows(), matrix.mapv(f64::from));
        let (x, matrix) = (noise(size * count, 6), Constants::from(matrix.flatten().to_vec()));
        let shaped = |shape| Array2::from_shape_vec(shape, x.clone()).unwrap().mapv(f64::from);
        let within = RowOperation::Multiply { matrix: matrix.clone(), columns: size };
        let across = RowOperation::MixBlocks { matrix, size, block: count };
        assert_eq!([&within, &across].map(|one| Factored::of(one).is_some()), is_factored);
        assert_close(&on_row(within, &x), shaped((count, size)).dot(&plain), 1e-4);
        let mixed = plain.dot(&shaped((size, count)));
        assert_close(&on_row(across, &x.repeat(2)), mixed.iter().chain(&mixed).copied(), 1e-4);
    };
    check(kronecker(1, 16), 1, [true, false]);
    check(kronecker(3, 16), 30, [true, true]);
    check(kronecker(1, 64), 16, [true, true]);
    check(kronecker(3, 8), 24, [true, true]);
    check(kronecker(5, 8), 3, [true, false]);
    check(kronecker(3, 4), 16, [false, false]);
    check(kronecker(9, 16), 17, [false, false]);
    let mut almost = kronecker(2, 16);
    almost[(31, 30)] *= 1.001;
    check(almost, 48, [false, false]);
}

const SEQUENCES: usize = 2;
/// Several spans, and more rows than go through a program together.
const TOKENS: usize = 270;
const SIZE: usize = 32;
const STEP: f32 = 1.0 / 80.0;

/// Queries, keys and values, each `[sequences, tokens, channels]`.
fn projections(attention: &Attention) -> [Array3<f32>; 3] {
    [(attention.heads, 5), (attention.cached_heads, 6), (attention.cached_heads, 7)].map(
        |(heads, seed)| {
            let values = noise(SEQUENCES * TOKENS * heads * SIZE, seed);
            Array3::from_shape_vec((SEQUENCES, TOKENS, heads * SIZE), values).unwrap()
        },
    )
}

/// The second sequence begins with padding.
fn bias(sequence: usize, head: usize, position: usize) -> f32 {
    if position < 3 * sequence { -1e4 } else { ((head + position) % 3) as f32 }
}

/// In passes of these lengths.
fn attend(
    attention: &Attention,
    kernel: SupportedKernel,
    lengths: &[usize],
    pool: &dyn Parallel,
) -> Array3<f32> {
    let inputs = projections(attention);
    let widths = inputs.each_ref().map(|input| input.dim().2);
    let program = program(&Operation::Attention(attention.clone()), &widths);
    let elements = inputs[1].len();
    let [mut keys, mut values] = [(); 2].map(|()| vec![f32::NAN; elements]);
    let [mut key_bytes, mut value_bytes] = [(); 2].map(|()| vec![0; elements]);
    let (mut all, mut end) = (inputs[0].clone(), 0);
    for &tokens in lengths {
        end += tokens;
        let new = s![.., end - tokens..end, ..];
        let inputs =
            inputs.each_ref().map(|input| input.slice(new).iter().copied().collect::<Vec<_>>());
        let mut output = Array3::zeros((SEQUENCES, tokens, widths[0]));
        let shape = (SEQUENCES, attention.heads, tokens, end);
        let bias = Array4::from_shape_fn(shape, |(sequence, head, _, position)| {
            bias(sequence, head, position)
        });
        let data = match attention.int8_scales {
            Some(_) => CacheData::Int8([&mut key_bytes, &mut value_bytes]),
            None => CacheData::Float([&mut keys, &mut values]),
        };
        let last_positions = &[end as i32 - 1; SEQUENCES];
        let pass = Pass {
            sequences: SEQUENCES,
            tokens,
            inputs: inputs.iter().map(Vec::as_slice).collect(),
            outputs: vec![output.as_slice_mut().unwrap()],
            caches: vec![Cache { data, last_positions, bias: Some(bias.view()) }],
            ..Pass::default()
        };
        run(&program, kernel, pass, pool).unwrap();
        all.slice_mut(new).assign(&output);
    }
    all
}

/// For the tokens after the padding.
fn attend_in_float64(attention: &Attention) -> Vec<f64> {
    let stored = |x: f32| match attention.int8_scales {
        Some(_) => (x / STEP).round_ties_even().clamp(-128.0, 127.0) * STEP,
        None => x,
    };
    let [queries, keys, values] = projections(attention);
    let [queries, keys, values] =
        [queries, keys.mapv(stored), values.mapv(stored)].map(|x| x.mapv(f64::from));
    let mut results = Vec::new();
    for (sequence, token, head) in ndarray::indices((SEQUENCES, TOKENS - 3, attention.heads)) {
        let (token, shared) = (token + 3, head / (attention.heads / attention.cached_heads));
        let first = (token + 1).saturating_sub(attention.window.unwrap_or(TOKENS));
        let seen = s![sequence, first..=token, shared * SIZE..(shared + 1) * SIZE];
        let mut weights = keys.slice(seen).dot(&queries.slice(s![
            sequence,
            token,
            head * SIZE..(head + 1) * SIZE
        ]));
        for (position, weight) in (first..).zip(&mut weights) {
            let score = *weight * f64::from(attention.scale);
            let score =
                attention.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            *weight = (score + f64::from(bias(sequence, head, position))).exp();
        }
        results.extend(weights.dot(&values.slice(seen)) / weights.sum());
    }
    results
}

#[test]
fn attention_is_right_and_has_the_same_bits_however_it_is_run() {
    let usual = Attention {
        heads: 6,
        cached_heads: 2,
        head_size: SIZE,
        scale: 0.3,
        ..Attention::default()
    };
    let int8_scales = Some([(); 2].map(|()| vec![STEP; 2 * SIZE]));
    for attention in [
        Attention { heads: 2, window: Some(70), cap: Some(4.0), ..usual.clone() },
        Attention { int8_scales, ..usual.clone() },
        usual,
    ] {
        let whole = attend(&attention, supported_kernels().last().unwrap(), &[TOKENS], &OneThread);
        let found: Vec<_> = whole.slice(s![.., 3.., ..]).iter().copied().collect();
        assert_close(&found, attend_in_float64(&attention), 1e-5);
        for kernel in supported_kernels() {
            assert!(
                attend(&attention, kernel, &[125, 1, 5, 130, 8, 1], &Threads) == whole,
                "{kernel:?}"
            );
        }
    }
}

#[test]
fn unread_rows_fill_the_cache_and_leave_their_outputs_alone() {
    let attention = Attention {
        heads: 2,
        cached_heads: 1,
        head_size: SIZE,
        scale: 0.3,
        ..Attention::default()
    };
    let inputs = projections(&attention);
    let program = program(&Operation::Attention(attention), &[2 * SIZE, SIZE, SIZE]);
    let results = |unread_rows| {
        let [mut output, mut keys, mut values] = inputs.each_ref().map(|x| vec![9.0; x.len()]);
        let data = CacheData::Float([&mut keys, &mut values]);
        let pass = Pass {
            sequences: SEQUENCES,
            tokens: TOKENS,
            inputs: inputs.iter().map(|input| input.as_slice().unwrap()).collect(),
            outputs: vec![&mut output],
            unread_rows,
            caches: vec![Cache {
                data,
                last_positions: &[TOKENS as i32 - 1; SEQUENCES],
                bias: None,
            }],
            ..Pass::default()
        };
        run(&program, supported_kernels().next().unwrap(), pass, &Threads).unwrap();
        [output, keys, values]
    };
    let mut expected = results(0);
    for unread in [1, 112, TOKENS - 1, TOKENS + 5, SEQUENCES * TOKENS] {
        expected[0][..unread * 2 * SIZE].fill(9.0);
        assert!(results(unread) == expected, "{unread}");
    }
}

#[test]
fn a_pass_that_does_not_fit_is_refused() {
    let attention = Attention { heads: 1, cached_heads: 1, head_size: 16, ..Attention::default() };
    assert_eq!(
        Operation::Attention(Attention { head_size: 8, ..attention.clone() }).width(&[8; 3]),
        None
    );
    let attends = program(&Operation::Attention(attention), &[16; 3]);
    let rotation = RowOperation::Rotate { head_size: 16, pairs: 8, interleaved: true };
    let rotates = program(&Operation::OnRow(rotation), &[16]);
    let runs = |program: &Program, width: usize, position: i32| {
        let (x, [mut y, mut keys, mut values]) = ([1.0; 32], [[0.0; 32]; 3]);
        let (data, last_positions) = (CacheData::Float([&mut keys, &mut values]), &[position]);
        let positions = &[position.into()];
        let pass = Pass {
            sequences: 1,
            tokens: 1,
            inputs: vec![&x[..width]; 3],
            outputs: vec![&mut y[..16]],
            angles: vec![Angles { positions, cosines: &x[..16], sines: &x[..16] }],
            caches: vec![Cache { data, last_positions, bias: None }],
            ..Pass::default()
        };
        run(program, supported_kernels().next().unwrap(), pass, &OneThread).is_ok()
    };
    for program in [attends, rotates] {
        let cases = [(16, 1), (15, 1), (32, 1), (16, 2), (16, -2)];
        assert_eq!(
            cases.map(|(width, position)| runs(&program, width, position)),
            [true, false, false, false, false]
        );
    }
}
