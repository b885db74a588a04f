//! Weights that quantizing could get wrong or leave out unsaid.

use ortq_graph::{Attribute, Graph, Tensor, ValueId};
use ortq_testing::VOCABULARY;
use serde_json::json;

use super::{alarms, doctor, planted, quantize};
use crate::sandbox::Sandbox;

const WIDTH: usize = 32;

/// Scattered values of up to 0.2, each times `factor` of its index.
fn weight(graph: &mut Graph, dims: &[usize], factor: impl Fn(usize) -> f32) -> ValueId {
    let value = |index: usize| ((index * index % 251) as f32 / 251.0 - 0.5) * 0.4 * factor(index);
    let values = (0..dims.iter().product()).map(value).collect();
    graph.constant("weight", Tensor::from_values(dims, values).unwrap())
}

/// Writes `float`: a table, then `middle`, then a head.
fn write(sandbox: &Sandbox, middle: impl FnOnce(&mut Graph, ValueId) -> ValueId) {
    planted::write(sandbox, "float", |graph, ids| {
        let table = weight(graph, &[VOCABULARY, WIDTH], |_| 5.0);
        let x = graph.op("Gather", "embed", [table, ids], []);
        let (x, head) = (middle(graph, x), weight(graph, &[WIDTH, VOCABULARY], |_| 1.0));
        graph.op("MatMul", "head", [x, head], [])
    });
}

#[test]
fn the_static_share_is_of_all_weights_and_those_left_out_are_named() {
    let sandbox = Sandbox::new();
    write(&sandbox, |graph, x| {
        let batched = weight(graph, &[1, WIDTH, WIDTH], |_| 1.0);
        let x = graph.op("MatMul", "batched", [x, batched], []);
        let x = graph.op("MatMul", "batched_again", [x, batched], []);

        let experts = weight(graph, &[4, WIDTH, WIDTH], |_| 1.0);
        let shape = graph.op("Shape", "shape", [x], [("end", Attribute::Int(1))]);
        let expert = graph.op("Gather", "choose", [experts, shape], []);
        let x = graph.op("MatMul", "expert", [x, expert], []);

        let swap = || [("perm", Attribute::Ints(vec![0, 2, 1]))];
        let channels = graph.op("Transpose", "channels_first", [x], swap());
        let filters = weight(graph, &[WIDTH, WIDTH, 3], |_| 1.0);
        let causal = [("pads", Attribute::Ints(vec![2, 0]))];
        let filtered = graph.op("Conv", "conv", [channels, filters], causal);
        graph.op("Transpose", "channels_last", [filtered], swap())
    });
    let args = ["--set", "min_static_share=1", "--json", "-o", "out"];
    let report = quantize(&sandbox, &args).succeeds().json();

    // The head has 259 columns, and the others have 32 + 4 * 32 + 3 * 32 between them.
    assert!((report["static_share"].as_f64().unwrap() - 259.0 / 515.0).abs() < 1e-9, "{report:#}");
    let named: Vec<_> =
        report["excluded"].as_array().unwrap().iter().map(|one| &one["node"]).collect();
    assert_eq!(json!(named), json!(["batched", "batched_again", "expert", "conv"]));
    let warnings = report["warnings"].to_string();
    assert!(
        warnings.contains("49.7% of the weights") && warnings.contains("`expert`"),
        "{warnings}"
    );
}

#[test]
fn zero_and_tiny_channels_under_a_bias_give_usable_scales_and_right_outputs() {
    let sandbox = Sandbox::new();
    write(&sandbox, |graph, x| {
        let faint = |channel| [0.0, 1e-38, 1e-12].get(channel).copied().unwrap_or(1.0);
        let matrix = weight(graph, &[WIDTH, WIDTH], |i| faint(i % WIDTH) * faint(i / WIDTH));
        let y = graph.op("MatMul", "faint", [x, matrix], []);
        let bias = graph.constant("bias", Tensor::vector([3f32; WIDTH]));
        graph.op("Add", "biased", [y, bias], [])
    });
    for preset in ["minmax", "w8a8", "w8", "w4"] {
        let report =
            quantize(&sandbox, &["--preset", preset, "--json", "-o", preset]).succeeds().json();
        assert_eq!(alarms(&doctor(&sandbox, &[preset], 0)), [""; 0], "{preset}");
        assert!(report["same_top"].as_f64().unwrap() > 0.5, "{preset}");
    }
}

#[cfg(unix)]
#[test]
fn a_model_in_a_hub_cache_with_shared_blobs_is_run_and_quantized() {
    use std::fs;
    use std::os::unix::fs::symlink;

    let (sandbox, snapshot) = (Sandbox::new(), "hub/models--a--b/snapshots/0123");
    ortq_testing::TinyModel { context: 128, ..Default::default() }
        .write_onnx(sandbox.path(snapshot));
    let generate =
        || sandbox.run(&["generate", snapshot, "-p", "Hi", "--greedy"]).succeeds().stdout;
    let expected = generate();
    sandbox.write("hub/blobs/.huggingface-shared-blobs", "1\n");
    for (name, etag) in [("model.onnx", "aa"), ("model.onnx_data", "bb")] {
        let file = sandbox.path(format!("{snapshot}/onnx/{name}"));
        let entry = format!("blobs/{etag}/{}", etag.repeat(32));
        sandbox.write(&format!("hub/{entry}"), fs::read(&file).unwrap());
        fs::remove_file(&file).unwrap();
        let blobs = sandbox.path("hub/models--a--b/blobs");
        fs::create_dir_all(&blobs).unwrap();
        symlink(format!("../../{entry}"), blobs.join(etag)).unwrap();
        symlink(format!("../../../blobs/{etag}"), file).unwrap();
    }
    assert_eq!(generate(), expected);
    symlink(snapshot, sandbox.path("float")).unwrap();
    quantize(&sandbox, &["--preset", "w8", "-o", "out"]).succeeds();
}
