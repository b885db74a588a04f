//! Files that changed after a job, models that missed their gate, and outputs that name an input.

use std::fs::{self, File};

use ortq::{Context, EncodeOptions, Encoder, Generator, Provider, SessionOptions};
use ortq_testing::{Head, TinyEncoder, TinyModel};

use super::{quantize, with_model};
use crate::sandbox::{Run, Sandbox};

fn run_line(sandbox: &Sandbox, command_line: &str) -> Run {
    sandbox.run(&command_line.split(' ').collect::<Vec<_>>())
}

fn flip_last_bit(sandbox: &Sandbox, name: &str) {
    let mut bytes = fs::read(sandbox.path(name)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    sandbox.write(name, bytes);
}

#[test]
fn doctor_and_bundle_fail_on_one_changed_bit_of_the_weights() {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Mean).write(sandbox.path("tiny"));
    quantize(&sandbox, &["tiny", "--preset", "w8", "-o", "out"]).succeeds();
    sandbox.write("out/README.md", "My own card");
    run_line(&sandbox, "doctor out").succeeds();
    run_line(&sandbox, "bundle out -o device").succeeds();
    run_line(&sandbox, "doctor device/model").succeeds();

    for model in ["out", "device/model"] {
        flip_last_bit(&sandbox, &format!("{model}/onnx/model.onnx_data"));
        let diagnosis = sandbox.run(&["doctor", model, "--json"]).exits(3).json();
        assert_eq!(diagnosis["findings"][0]["kind"], "checksum_mismatch");
        assert_eq!(diagnosis["verdict"], "broken");
        sandbox
            .run(&["bundle", model, "-o", "again"])
            .fails(1, &["onnx/model.onnx_data", "checksum"]);
    }
}

#[test]
fn a_model_that_missed_its_gate_runs_only_with_the_flag() {
    let sandbox = with_model(TinyModel::default());
    TinyEncoder::new("bert", Head::Mean).write(sandbox.path("embedder"));
    for model in ["tiny", "embedder"] {
        let output = format!("{model}-out");
        quantize(&sandbox, &[model, "--preset", "w8", "--max-kl", "1e-12", "-o", &output]).exits(3);
        fs::rename(sandbox.path(format!("{output}.failed")), sandbox.path(output)).unwrap();
    }
    let words = ["missed its quality gate", "--allow-missed-gate"];
    for command_line in [
        "generate tiny-out -p Hi --max-new-tokens 2",
        "generate tiny-out/onnx/model.onnx -p Hi --max-new-tokens 2",
        "embed embedder-out -p Hi",
    ] {
        run_line(&sandbox, command_line).fails(1, &words);
        let allowed = run_line(&sandbox, &format!("{command_line} --allow-missed-gate")).succeeds();
        assert!(allowed.stderr.contains(words[0]), "{}", allowed.stderr);
    }
    run_line(&sandbox, "serve tiny-out --port 0").fails(1, &words);
    run_line(&sandbox, "export tiny-out -o exported").fails(1, &words[..1]);
    let diagnosis = run_line(&sandbox, "doctor embedder-out --json").exits(3).json();
    assert_eq!(diagnosis["findings"][0]["kind"], "missed_gate");
}

#[test]
fn an_output_file_never_replaces_the_input_or_a_file_of_the_model() {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Mean).write(sandbox.path("checkpoint"));
    run_line(&sandbox, "export checkpoint -o exported").succeeds();
    sandbox.write("rows.txt", "a cat\n");
    fs::hard_link(sandbox.path("rows.txt"), sandbox.path("link.txt")).unwrap();
    for (model, output, reason) in [
        ("exported", "rows.txt", "is the input"),
        ("exported", "exported/../link.txt", "is the input"),
        ("exported", "exported/onnx/model.onnx_data", "file of a model"),
        ("exported", "exported/tokenizer.json", "file of a model"),
        ("checkpoint", "checkpoint/config.json", "file of a model"),
        ("exported", "checkpoint/model.safetensors", "file of a model"),
    ] {
        let original = fs::read(sandbox.path(output)).unwrap();
        sandbox.run(&["embed", model, "-i", "rows.txt", "-o", output]).fails(2, &[reason]);
        assert!(fs::read(sandbox.path(output)).unwrap() == original, "{output}");
    }
    let mut from_stdin = sandbox.command(&["embed", "exported", "-o", "rows.txt"]);
    Run::of(from_stdin.stdin(File::open(sandbox.path("rows.txt")).unwrap()))
        .fails(2, &["is the input"]);

    sandbox.write("exported/vectors.jsonl.partial", "a cat\n");
    for _ in 0..2 {
        run_line(
            &sandbox,
            "embed exported -i exported/vectors.jsonl.partial -o exported/vectors.jsonl",
        )
        .succeeds();
    }
    assert_eq!(sandbox.read("exported/vectors.jsonl.partial"), "a cat\n");
}

#[test]
fn an_output_directory_never_replaces_a_model_or_data_inside_it() {
    let sandbox = with_model(TinyModel::default());
    quantize(&sandbox, &["tiny", "--preset", "w8", "-o", "out"]).succeeds();
    run_line(&sandbox, "bundle out -o device").succeeds();
    run_line(&sandbox, "compare tiny device/model -o device").fails(2, &["replace its own input"]);
    quantize(&sandbox, &["tiny", "--data", "out/README.md", "-o", "out"])
        .fails(2, &["replace its own input"]);
}

/// Writes zeros over the weights and then truncates them, as `cp` over the file does.
fn assert_unaffected_by_overwriting<T: PartialEq>(
    sandbox: &Sandbox,
    mut compute: impl FnMut() -> T,
) {
    let (expected, path) = (compute(), sandbox.path("out/onnx/model.onnx_data"));
    let original = fs::read(&path).unwrap();
    for contents in [vec![0; original.len()], Vec::new()] {
        fs::write(&path, contents).unwrap();
        assert!(compute() == expected);
    }
    fs::write(&path, original).unwrap();
}

#[cfg(unix)]
#[test]
fn a_loaded_model_is_unaffected_by_changes_to_its_files() {
    let context = Context::new().with_threads(1);
    let runtime = context.runtime(Provider::Cpu).unwrap();
    let options = |stock_kernels| SessionOptions { stock_kernels, ..context.session_options() };
    let check_decoder = |sandbox: &Sandbox, stock_kernels| {
        let mut generator =
            Generator::open(&runtime, sandbox.path("out"), &options(stock_kernels)).unwrap();
        assert_unaffected_by_overwriting(sandbox, || {
            let logits =
                generator.decoder_mut().logits(&[72, 105], ortq_runtime::Keep::All).unwrap();
            logits.as_slice().to_vec()
        });
    };
    let sandbox = with_model(TinyModel::default());
    quantize(&sandbox, &["tiny", "-o", "out"]).succeeds();
    check_decoder(&sandbox, false);
    check_decoder(&sandbox, true);

    // Over 8 MB of weights are copied to a file, and fewer into memory.
    let sandbox = Sandbox::new();
    TinyModel { hidden: 384, ..TinyModel::default() }.write_onnx(sandbox.path("out"));
    assert!(sandbox.path("out/onnx/model.onnx_data").metadata().unwrap().len() > 8 << 20);
    check_decoder(&sandbox, false);

    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Mean).write_onnx(sandbox.path("out"));
    let mut encoder = Encoder::open(&runtime, sandbox.path("out"), &options(false)).unwrap();
    assert_unaffected_by_overwriting(&sandbox, || {
        encoder.embed_with(&["a cat"], &EncodeOptions::default()).unwrap().vectors
    });
}
