//! The int8 KV cache.

use ortq_graph::{Attribute, DataType, Model, Signature, Tensor};
use ortq_runtime::{Session, SessionOptions, prompt_feeds};
use ortq_testing::{Family, TinyModel};
use serde_json::json;

use super::bench::{Bench, samples};
use crate::Calibration;

fn cache_types(model: &Model) -> Vec<DataType> {
    let pairs = Signature::of(&model.graph).states.into_iter();
    let ports = pairs.flat_map(|pair| [pair.past, pair.present.unwrap()]);
    ports.map(|port| port.declared.unwrap().dtype).collect()
}

#[test]
fn an_int8_cache_adds_little_and_records_the_runtime_that_it_needs() {
    // Queries and keys come packed with the values, except in the wide model.
    for (family, hidden) in [(Family::Llama, 64), (Family::Gpt2, 64), (Family::Llama, 544)] {
        let bench = Bench::tiny(TinyModel { family, hidden, layers: 1, ..TinyModel::default() });
        let quantize = |kv_cache| {
            let transforms = json!({"spread": true});
            bench.quantize(
                json!({"preset": "minmax", "transforms": transforms, "kv_cache": kv_cache}),
            )
        };
        let (float, int8) = (quantize("float"), quantize("int8"));
        assert_eq!(cache_types(&float.model), [DataType::F32; 4]);
        assert_eq!(cache_types(&int8.model), [DataType::I8; 4]);
        let (before, after) = (bench.kl(&float.model), bench.kl(&int8.model));
        assert!(after != before && after < 1.5 * before, "{family:?}: {before} to {after}");
        assert!(int8.summary.transforms.contains(&"kv_cache".to_owned()));
        assert_eq!(float.model.metadata, []);
        assert_eq!(int8.model.metadata, [("least_onnxruntime".to_owned(), "1.28".to_owned())]);
    }
}

#[test]
fn shifted_values_are_restored_whether_or_not_they_come_packed() {
    for spread in [false, true] {
        let bench = Bench::tiny(TinyModel { layers: 1, ..TinyModel::default() });
        let quantize = |kv_cache| {
            let transforms = json!({"spread": spread});
            let settings = json!({"preset": "w8", "transforms": transforms, "kv_cache": kv_cache});
            bench.quantize(settings).model
        };
        let (before, mut int8) = (bench.kl(&quantize("float")), quantize("int8"));
        let after = bench.kl(&int8);
        assert!(after < 2.0 * before, "{before} to {after}");

        let (id, restore) =
            int8.graph.nodes().find(|(_, node)| node.name.ends_with("/restore_values")).unwrap();
        let mut backwards = restore.clone();
        backwards.op_type = "Sub".to_owned();
        int8.graph.replace_node(id, backwards).unwrap();
        assert!(bench.kl(&int8) > 10.0 * after, "the shift is too small to show");
    }
}

#[test]
fn values_are_not_shifted_where_the_weights_of_attention_sum_to_less_than_one() {
    let mut bench = Bench::tiny(TinyModel { layers: 1, ..TinyModel::default() });
    let graph = &mut bench.float.graph;
    let attention = graph.nodes().filter(|(_, node)| node.is_grouped_attention());
    for (id, node) in attention.map(|(id, node)| (id, node.clone())).collect::<Vec<_>>() {
        graph.replace_node(id, node.with_attribute("smooth_softmax", Attribute::Int(1))).unwrap();
    }
    let [float, int8] = ["float", "int8"]
        .map(|kv_cache| bench.quantize(json!({"preset": "w8", "kv_cache": kv_cache})).model);
    assert_eq!(cache_types(&int8), [DataType::I8; 4]);
    let (before, after) = (bench.kl(&float), bench.kl(&int8));
    assert!(after < 2.0 * before, "{before} to {after}");
}

/// The first layer's keys depend on the token and its position alone.
fn first_keys(bench: &Bench, model: &Model, tokens: &[u32]) -> Tensor {
    let workspace = bench.workspace();
    let path = workspace.scratch.join("keys.onnx");
    model.save(&path).unwrap();
    let mut session = Session::open(workspace.runtime, path, &SessionOptions::default()).unwrap();
    let outputs = session.run(&prompt_feeds(&model.graph, tokens, None).unwrap()).unwrap();
    outputs.into_iter().find(|(name, _)| name == "present.0.key").unwrap().1
}

#[test]
fn keys_are_not_clipped_at_positions_that_calibration_did_not_reach() {
    // The narrow model's rotary pairs are neighbours, and the wide one's half a head apart.
    for hidden in [64, 544] {
        let bench = Bench::tiny(TinyModel { hidden, layers: 1, ..TinyModel::default() });
        let short = vec![5, 6, 7];
        let quantized = |kv_cache| {
            let settings =
                json!({"preset": "minmax", "sensitivity_samples": 0, "kv_cache": kv_cache});
            bench.quantize_with(Calibration::Samples(vec![short.clone()]), settings).unwrap().model
        };
        let (long, int8) = (short.repeat(200), quantized("int8"));
        let expected = first_keys(&bench, &quantized("float"), &long).to_matrix().unwrap();
        let stored = first_keys(&bench, &int8, &long).to_vec::<i8>().unwrap();
        let mut nodes = int8.graph.nodes().map(|(_, node)| node);
        let attention = nodes.find(|node| node.is_grouped_attention()).unwrap();
        let scales = int8.graph.constant_value(attention.input(12).unwrap()).unwrap();
        let scales = scales.to_matrix().unwrap();
        for (((row, channel), key), stored) in expected.indexed_iter().zip(&stored) {
            let steps = key / scales[(row / long.len(), channel)];
            assert!((steps - f32::from(*stored)).abs() < 0.51, "{steps} is stored as {stored}");
        }
        assert!(stored.iter().any(|steps| steps.unsigned_abs() > 115), "the ranges are loose");
    }
}

#[test]
fn a_cache_that_others_read_stays_float_with_the_reason() {
    let mut bench = Bench::tiny(TinyModel::default());
    let share = |bench: &mut Bench, layer: usize| {
        let graph = &mut bench.float.graph;
        let present = graph.find_value(&ortq_graph::names::present(layer, "key")).unwrap();
        let copy = graph.op("Neg", "copy", [present], []);
        let declared = graph.value(present).tensor_type().unwrap();
        graph.add_output(copy, &format!("copy.{layer}"), declared).unwrap();
        let settings = json!({"preset": "minmax", "sensitivity_samples": 0, "kv_cache": "int8"});
        bench.quantize_with(Calibration::Samples(samples(2, 1)), settings).unwrap()
    };
    let half = share(&mut bench, 0);
    assert_eq!(cache_types(&half.model), [[DataType::F32; 4], [DataType::I8; 4]].concat());
    let warnings = half.summary.warnings.concat();
    assert!(warnings.contains("`past_key_values.0.key` and 1 more"), "{warnings}");

    let none = share(&mut bench, 1);
    assert_eq!(cache_types(&none.model), [DataType::F32; 8]);
    let declined = none.summary.declined.iter().find(|one| one.transform == "kv_cache").unwrap();
    assert!(declined.reason.contains("GroupQueryAttention"), "{}", declined.reason);
    assert_eq!(none.model.metadata, []);
}
