//! `ortq run`, `ortq quantize` and `ortq calibrate`.

mod architectures;
mod bad_input;
mod batches;
mod cache;
mod deploy;
mod faults;
mod files;
mod gate;
mod integrity;
mod kv_cache;
mod privacy;
mod quantize;
mod real_model;
mod safety;
mod shipping;
mod tasks;
mod verdicts;

use ortq_testing::TinyModel;

use crate::sandbox::{Run, Sandbox};

/// Job keys that keep a tiny model's job short.
pub const BRIEF: [&str; 6] = [
    "calibration.samples=16",
    "calibration.max_tokens=128",
    "gate.tokens=256",
    "gate.decode_steps=16",
    "gate.long_window=300",
    "compare.max_new_tokens=4",
];

/// The start of a job file that lies in a folder beside `tiny`.
const DEFAULTS: &str = "defaults:
  model: ../tiny
  calibration: {samples: 8, max_tokens: 128}
  gate: {tokens: 128, decode_steps: 0, long_window: 0}
  compare: {max_new_tokens: 0, speed: false}
";

/// A sandbox with a checkpoint in the folder `tiny`.
pub fn with_model(model: TinyModel) -> Sandbox {
    let sandbox = Sandbox::new();
    model.write(sandbox.path("tiny"));
    sandbox
}

/// The arguments of a brief `ortq quantize`. A `--set` in `args` comes later, and so wins.
pub fn quantize_args<'a>(args: &[&'a str]) -> Vec<&'a str> {
    let brief = BRIEF.into_iter().flat_map(|key| ["--set", key]);
    ["quantize"].into_iter().chain(brief).chain(args.iter().copied()).collect()
}

fn quantize(sandbox: &Sandbox, args: &[&str]) -> Run {
    sandbox.run(&quantize_args(args))
}

pub fn weights(sandbox: &Sandbox, folder: &str) -> Vec<u8> {
    std::fs::read(sandbox.path(folder).join("onnx/model.onnx_data")).unwrap()
}

/// Distinct lines of text.
fn prose(lines: usize) -> String {
    (0..lines)
        .map(|line| {
            format!("Parcel {line} left dock {} and weighs {} kg.\n\n", line % 7, line * 37 % 101)
        })
        .collect()
}
