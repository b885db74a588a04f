use std::fs;

use ortq_testing::TinyModel;

use crate::sandbox::Sandbox;

const AWQ: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/export/tests/fixtures/awq");

fn with_checkpoint() -> Sandbox {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("tiny"));
    sandbox
}

#[test]
fn a_second_export_is_byte_identical() {
    let sandbox = with_checkpoint();
    let files = || {
        let report = sandbox.run(&["export", "tiny", "-o", "out", "--json"]).succeeds().json();
        assert_eq!(report["prequantized"], false);
        ["model.onnx", "model.onnx_data"]
            .map(|name| fs::read(sandbox.path("out/onnx").join(name)).unwrap())
    };
    assert!(files() == files());
    assert_eq!(sandbox.list(""), ["out", "tiny"]);
}

#[test]
fn bad_input_is_named_and_leaves_no_output() {
    let sandbox = with_checkpoint();
    let refused = |model, words: &[&str]| {
        sandbox.run(&["export", model, "-o", "out"]).fails(1, words);
        assert_eq!(sandbox.list(""), ["tiny"]);
    };
    refused("./nowhere", &["./nowhere"]);
    refused("tiny/model.safetensors", &["name its folder"]);
    let weights = fs::read(sandbox.path("tiny/model.safetensors")).unwrap();
    sandbox.write("tiny/model.safetensors", &weights[..weights.len() / 2]);
    refused("tiny", &["model.safetensors", "cut off"]);
    sandbox.write("tiny/config.json", r#"{"model_type": "t5"}"#);
    refused("tiny", &["\"t5\"", "llama", "bert"]);
    fs::remove_file(sandbox.path("tiny/config.json")).unwrap();
    refused("tiny", &["config.json"]);
    fs::remove_file(sandbox.path("tiny/model.safetensors")).unwrap();
    refused("tiny", &["model.safetensors", ".onnx"]);
}

#[test]
fn an_awq_checkpoint_is_exported_as_not_compared_and_is_not_quantized_again() {
    let sandbox = Sandbox::new();
    assert!(sandbox.run(&["export", AWQ, "-o", "out"]).succeeds().stdout.contains("not compared"));
    let report = sandbox.read_json("out/report.json");
    assert!(report["compared"] == false && report["kl"].is_null());
    sandbox.run(&["quantize", AWQ, "-o", "again"]).fails(1, &["already quantized", "ortq export"]);
    sandbox.run(&["quantize", "out", "-o", "again"]).fails(1, &["already quantized"]);
}
