//! Every transform leaves the float function as it was.

use ortq_graph::DataType;
use ortq_testing::{Family, TinyModel};
use serde_json::{Value, json};

use super::bench::Bench;

pub(super) fn everything() -> Value {
    json!({"rotate": true, "rotate_values": true, "centre": true, "spikes": 4, "smooth": true, "spread": true, "balance": true})
}

fn models() -> impl Iterator<Item = TinyModel> {
    // 96 channels are no power of two.
    let kinds = [
        (Family::Llama, true, 96),
        (Family::Llama, false, 64),
        (Family::Gemma, true, 64),
        (Family::Gpt2, true, 96),
    ];
    kinds.into_iter().map(|(family, tied, hidden)| TinyModel {
        family,
        tied,
        hidden,
        spikes: true,
        ..TinyModel::default()
    })
}

#[test]
fn each_transform_applies_and_changes_nothing() {
    for model in models() {
        let bench = Bench::tiny(model);
        for (name, value) in everything().as_object().unwrap() {
            let (applied, _) = bench.transformed(json!({name: value}));
            // Whether a channel shift pays is decided by the data; hand_built plants a case.
            let is_due = name != "centre" && (name != "balance" || model.tied);
            assert!(!is_due || applied.contains(name), "{name} was not applied to {model:?}");
        }
    }
}

#[test]
fn transforms_change_nothing_together() {
    for model in models() {
        let bench = Bench::tiny(model);
        for left_out in ["nothing", "rotate", "spikes", "balance"] {
            let mut transforms = everything();
            transforms.as_object_mut().unwrap().remove(left_out);
            bench.transformed(transforms);
        }
    }
}

#[test]
fn smoothquant_folds_into_norms_values_and_the_up_projection() {
    let bench = Bench::tiny(TinyModel { tied: false, spikes: true, ..TinyModel::default() });
    let (applied, smoothed) = bench.transformed(json!({"smooth": true}));
    assert!(!applied.is_empty());
    assert_eq!(smoothed.graph.nodes().count(), bench.float.graph.nodes().count());
}

#[test]
fn the_embedding_basis_is_stored_once_for_the_lookup_and_the_head() {
    let bench = Bench::tiny(TinyModel { tied: true, hidden: 96, ..TinyModel::default() });
    let quantized = bench.quantize(json!({"preset": "w8"})).model;
    let stored = quantized.graph.values().filter_map(|(_, value)| value.initializer());
    let bases = stored.filter(|one| one.dtype() == DataType::F32 && one.dims() == [96, 96]);
    assert_eq!(bases.count(), 1);
    assert!(bench.kl(&quantized) < 0.01);
}
