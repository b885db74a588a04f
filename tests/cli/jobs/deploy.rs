//! What follows a job: timing its result, and taking it to a device.

use std::fs;
use std::process::Command;

use ortq_graph::{DataType, Graph, Model, Node};
use ortq_testing::TinyModel;

use super::{quantize, with_model};
use crate::sandbox::{Run, Sandbox};

#[test]
fn bench_gives_every_figure_for_every_model() {
    let sandbox = with_model(TinyModel { context: 64, ..TinyModel::default() });
    TinyModel::default().write_onnx(sandbox.path("long"));
    let result = sandbox
        .run(&["bench", "tiny", "long", "--rounds", "2", "--new-tokens", "8", "--json"])
        .succeeds()
        .json();
    let models = result["models"].as_array().unwrap();
    assert_eq!([&models[0]["prompt_tokens"], &models[1]["prompt_tokens"]], [55, 256]);
    for key in [
        "load_seconds",
        "first_token_seconds",
        "prompt_tokens_per_second",
        "decode_tokens_per_second",
        "uncached_tokens_per_second",
    ] {
        let [min, median, max] =
            ["min", "median", "max"].map(|part| models[1][key][part].as_f64().unwrap());
        assert!(0.0 < min && min <= median && median <= max, "{key}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn our_kernels_take_every_product_unless_the_stock_ones_are_asked_for() {
    let sandbox = with_model(TinyModel::default());
    quantize(&sandbox, &["tiny", "--preset", "w8", "-o", "made"]).succeeds();
    let [ours, stock] = [("ours", None), ("stock", Some("--stock-kernels"))].map(|(name, flag)| {
        fs::create_dir(sandbox.path(name)).unwrap();
        let command =
            format!("generate made --greedy -p Hello --max-new-tokens 6 --json --profile {name}/p");
        let arguments: Vec<_> = command.split(' ').chain(flag).collect();
        let tokens = sandbox.run(&arguments).succeeds().json()["token_ids"].clone();
        let profile = sandbox.path(name).read_dir().unwrap().next().unwrap().unwrap().path();
        let profile = fs::read_to_string(profile).unwrap();
        (tokens, ["QuantizedProduct", "MatMulNBits"].map(|kernel| profile.contains(kernel)))
    });
    let has_avx2 = is_x86_feature_detected!("avx2");
    assert_eq!((ours.1, stock.1), ([has_avx2, !has_avx2], [false, true]));
    assert!(ours.0.is_array() && ours.0 == stock.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn nothing_that_a_recipe_adds_to_a_layer_is_left_unfused() {
    let sandbox = with_model(TinyModel::default());
    for (name, setting) in
        [("cache", "kv_cache=int8"), ("static", "min_static_share=1"), ("coarse", "preset=w4")]
    {
        quantize(&sandbox, &["tiny", "--set", setting, "--max-kl", "9", "-o", name]).succeeds();
        let folder = sandbox.path(format!("{name}-profile"));
        fs::create_dir(&folder).unwrap();
        let command =
            format!("generate {name} -p Hi --max-new-tokens 2 --profile {name}-profile/p");
        sandbox.run(&command.split(' ').collect::<Vec<_>>()).succeeds();
        let profile = folder.read_dir().unwrap().next().unwrap().unwrap().path();
        let profile = fs::read_to_string(profile).unwrap();
        assert_eq!(
            profile.contains("model.layers.1."),
            !is_x86_feature_detected!("avx2"),
            "{name}"
        );
    }
}

#[test]
fn a_bundle_runs_elsewhere_with_an_empty_environment() {
    let sandbox = with_model(TinyModel::default());
    quantize(&sandbox, &["tiny", "-o", "made"]).succeeds();
    let generate = ["generate", "--greedy", "-p", "Hello", "--max-new-tokens", "8", "--json"];
    let expected = sandbox.run(&[&generate[..], &["made"]].concat()).succeeds().json();
    sandbox.run(&["bundle", "made", "-o", "bundle"]).succeeds();
    fs::rename(sandbox.path("bundle"), sandbox.path("device")).unwrap();
    fs::remove_dir_all(sandbox.path("made")).unwrap();

    let mut command = Command::new(sandbox.path("device/ortq"));
    command
        .env_clear()
        .env("ORTQ_CACHE", sandbox.path("cache"))
        .current_dir(sandbox.path("device"));
    let found = Run::of(command.args(generate).arg("model")).succeeds().json();
    assert!(expected["token_ids"].is_array(), "{expected}");
    assert_eq!(found["token_ids"], expected["token_ids"]);
    assert!(
        sandbox.path("device/model/fingerprint.json").exists() && !sandbox.path("cache").exists()
    );
}

#[test]
fn a_binary_for_another_platform_and_a_model_that_missed_its_gate_are_not_bundled() {
    let sandbox = with_model(TinyModel::default());
    let other = if cfg!(windows) { "linux-aarch64" } else { "windows-x86_64" };
    sandbox.run(&["bundle", "tiny", "-o", "bundle", "--platform", other]).fails(2, &["--binary"]);
    quantize(&sandbox, &["tiny", "-o", "made", "--max-kl", "1e-9"]).exits(3);
    sandbox.run(&["bundle", "made.failed", "-o", "bundle"]).fails(1, &["missed its quality gate"]);
    assert_eq!(sandbox.list(""), ["made.failed", "tiny"]);
}

#[test]
fn the_cuda_target_has_fused_weight_only_products_and_a_float16_cache() {
    let sandbox = with_model(TinyModel::default());
    let report =
        quantize(&sandbox, &["tiny", "-o", "made", "--target", "cuda", "--json"]).succeeds().json();
    let kernels = &report["kernels"];
    assert!(kernels["static_written"] == 0 && kernels["weight_only_written"] == 9, "{kernels}");
    assert_eq!(kernels["matmul_nbits"], 9);
    let graph = Model::load(sandbox.path("made/onnx/model.onnx")).unwrap().graph;
    let dtype = |name| graph.value(graph.find_value(name).unwrap()).tensor_type().unwrap().dtype;
    assert_eq!([dtype("present.1.value"), dtype("logits")], [DataType::F16, DataType::F32]);
    assert!(!report["warnings"].to_string().contains("overflow"));
    // Four a layer, less the three that the stream's two ends keep.
    assert_eq!(casts_that_steps_save(&sandbox), 4 * 2 - 3);
}

fn casts_that_steps_save(sandbox: &Sandbox) -> usize {
    let mut graph = Model::load(sandbox.path("made/onnx/model.onnx")).unwrap().graph;
    let casts = |graph: &Graph| {
        let is_folded = |node: &Node| node.reads().all(|x| graph.constant_value(x).is_some());
        graph.nodes().filter(|(_, node)| node.op_type == "Cast" && !is_folded(node)).count()
    };
    let written = casts(&graph);
    graph.narrow_residual_stream().unwrap();
    graph.validate().unwrap();
    written - casts(&graph)
}

#[test]
fn the_cuda_target_keeps_in_float32_what_would_overflow() {
    let (model, sandbox) = (TinyModel::default(), with_model(TinyModel::default()));
    let mut weights = model.weights();
    let (_, values) = weights.0.get_mut("model.layers.1.mlp.down_proj.weight").unwrap();
    values.iter_mut().for_each(|value| *value *= 1e5);
    weights.write(&sandbox.path("tiny/model.safetensors"));
    let report =
        quantize(&sandbox, &["tiny", "-o", "made", "--target", "cuda", "--json"]).succeeds().json();
    let warnings = report["warnings"].to_string();
    assert!(
        warnings.contains("overflow float16") && warnings.contains("layers.1.mlp.down_proj"),
        "{warnings}"
    );
    assert_eq!(casts_that_steps_save(&sandbox), 0);
}

/// Without VNNI the gate runs these under `session.x64quantprecision`, which rewrites all signed weights.
#[test]
fn a_signed_target_may_mix_static_and_weight_only_products() {
    let sandbox = with_model(TinyModel::default());
    let raising = ["--set=target_kl=0", "--set=min_static_share=0.1", "--set=max_growth=1"];
    let job = [&["tiny", "-o", "made", "--target", "arm64", "--json"][..], &raising].concat();
    let report = quantize(&sandbox, &job).succeeds().json();
    let kernels = &report["kernels"];
    assert!(kernels["integer"] != 0 && kernels["matmul_nbits"] != 0, "{kernels}");
    assert_eq!(kernels["matmul_nbits"], kernels["weight_only_written"]);
    assert!(report["excluded"].to_string().contains("lm_head"), "{}", report["excluded"]);
    let graph = Model::load(sandbox.path("made/onnx/model.onnx")).unwrap().graph;
    let mut blocked = graph.nodes().filter(|(_, node)| node.int("block_size").is_some());
    assert!(blocked.all(|(_, node)| node.input(2).is_some()));
}
