//! Runs one MatMul once, for `scripts/arm64/instructions` to count what it executes.
//!
//! `one_matmul KERNEL static|8-bit|4-bit ROWS INPUTS OUTPUTS`

use std::error::Error;

use ndarray::Array2;
use ortq_kernels::{Format, Header, Layout, MatMuls, OneThread, Weights, supported_kernels};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, format, rows, inputs, outputs] = &arguments[..] else {
        return Err("give a kernel, a format, and the rows, inputs and outputs".into());
    };
    let (rows, inputs, outputs): (usize, _, _) = (rows.parse()?, inputs.parse()?, outputs.parse()?);
    let kernel =
        supported_kernels().find(|kernel| kernel.name() == name).ok_or("no such kernel")?;
    // As the presets write them.
    let (format, half_scales, zero_points) = match format.as_str() {
        "static" => (Format::Static { scale: 0.01, zero_point: 100 }, false, false),
        "8-bit" => (Format::Blocks8(32), true, false),
        "4-bit" => (Format::Blocks4(32), true, true),
        _ => return Err("no such format".into()),
    };
    let header = Header { half_scales, zero_points };
    let layout = Layout::new(format, header, inputs, outputs).ok_or("no such layout")?;
    let (codes, scales) =
        (Array2::ones((inputs, outputs)), Array2::ones((layout.blocks(), outputs)));
    let zero_points = Array2::ones(scales.dim());
    let (codes, scales, zero_points) = (codes.view(), scales.view(), zero_points.view());
    let mut matmuls = MatMuls::with_kernel(kernel, &[layout])?;
    matmuls.store(0, &Weights { codes, scales, zero_points, centre: None, bias: None })?;
    Ok(matmuls.multiply(
        0,
        &vec![1.0; rows * inputs],
        &mut vec![0.0; rows * outputs],
        &OneThread,
    )?)
}
