//! Times each vector kernel that this processor runs, on one thread, on the MatMuls of SmolLM2-135M.
//!
//! `cargo run --release -p ortq-kernels --example throughput`
//!
//! The kernels take turns, and each shape counts at its median, so other work on the machine
//! matters less.

use std::error::Error;
use std::io;
use std::time::Instant;

use ndarray::Array2;
use ortq_kernels::{Format, Header, Layout, MatMuls, OneThread, Weights, supported_kernels};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The inputs and outputs of one layer's MatMuls.
const LAYER: [(usize, usize); 5] = [(576, 960), (576, 576), (576, 1536), (576, 1536), (1536, 576)];
/// Too many weights for the caches, so that each pass reads them from memory.
const LAYERS: usize = 30;
/// Decoding, a small batch, and a prompt.
const TOKENS: [usize; 3] = [1, 4, 64];
const ROUNDS: usize = 3;

const FORMATS: [(&str, Format, Header); 3] = [
    (
        "static",
        Format::Static { scale: 0.036, zero_point: 125 },
        Header { half_scales: false, zero_points: false },
    ),
    ("8-bit", Format::Blocks8(32), Header { half_scales: true, zero_points: false }),
    ("4-bit", Format::Blocks4(32), Header { half_scales: true, zero_points: true }),
];

fn main() -> Result<(), Box<dyn Error>> {
    let kernels: Vec<_> = supported_kernels().filter(|kernel| kernel.name() != "scalar").collect();
    println!("Billions of multiplications a second, by the tokens in a pass");
    println!("{:<24}{}", "", TOKENS.map(|tokens| format!("{tokens:>8}")).concat());
    for (label, format, header) in FORMATS {
        let layouts = LAYER.map(|(inputs, outputs)| Layout::new(format, header, inputs, outputs));
        let layouts = layouts.into_iter().collect::<Option<Vec<_>>>().ok_or("no such layout")?;
        let mut models = Vec::new();
        for &kernel in &kernels {
            let mut matmuls = MatMuls::with_kernel(kernel, &layouts.repeat(LAYERS))?;
            for (first, layout) in layouts.iter().enumerate() {
                store(&mut matmuls, first, layout)?;
            }
            models.push(matmuls);
        }
        let mut lines: Vec<_> =
            kernels.iter().map(|kernel| format!("{:<16}{label:<8}", kernel.name())).collect();
        for tokens in TOKENS {
            for (line, rate) in lines.iter_mut().zip(rates(&models, tokens)?) {
                *line += &format!("{rate:>8.1}");
            }
        }
        println!("{}", lines.join("\n"));
    }
    Ok(())
}

/// Fills the MatMul at `first`, and the same one of every later layer.
fn store(matmuls: &mut MatMuls, first: usize, layout: &Layout) -> io::Result<()> {
    let mut codes = bell_curve().into_iter().map(|x| (128.0 + 38.0 * x) as u8).cycle();
    let codes = Array2::from_shape_simple_fn(LAYER[first], || codes.next().unwrap_or_default());
    let by_block = (layout.blocks(), layout.outputs());
    let (scales, zero_points) = (Array2::from_elem(by_block, 0.5), Array2::from_elem(by_block, 8));
    let weights = Weights {
        codes: codes.view(),
        scales: scales.view(),
        zero_points: zero_points.view(),
        centre: None,
        bias: None,
    };
    (0..LAYERS).try_for_each(|layer| matmuls.store(layer * LAYER.len() + first, &weights))
}

/// Billions of multiplications a second for each model, in passes of `tokens` rows.
fn rates(models: &[MatMuls], tokens: usize) -> io::Result<Vec<f64>> {
    let input: Vec<_> = bell_curve().into_iter().cycle().take(tokens * 1536).collect();
    let mut output = input.clone();
    let mut seconds = vec![LAYER.map(|_| Vec::new()); models.len()];
    for _ in 0..ROUNDS {
        for (matmuls, seconds) in models.iter().zip(&mut seconds) {
            for (index, (inputs, outputs)) in LAYER.repeat(LAYERS).into_iter().enumerate() {
                let (input, output) = (&input[..tokens * inputs], &mut output[..tokens * outputs]);
                let start = Instant::now();
                matmuls.multiply(index, input, output, &OneThread)?;
                seconds[index % LAYER.len()].push(start.elapsed().as_secs_f64());
            }
        }
    }
    let weights: usize = LAYER.iter().map(|(inputs, outputs)| inputs * outputs).sum();
    let layer_seconds = seconds.into_iter().map(|shapes| shapes.map(median).iter().sum::<f64>());
    Ok(layer_seconds.map(|seconds| (tokens * weights) as f64 / seconds / 1e9).collect())
}

/// Nearly normal values, as a Hadamard transform leaves them. Without VNNI, speed depends on them.
fn bell_curve() -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    (0..100_003).map(|_| (0..12).map(|_| random.random_range(-0.5..0.5)).sum()).collect()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
