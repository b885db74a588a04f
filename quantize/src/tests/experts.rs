//! Mixtures of experts, and the other structures of recent architectures.

use ortq_calibrate::Statistics;
use ortq_graph::{Node, Tensor};
use ortq_testing::Architecture;
use serde_json::json;

use super::bench::{Bench, samples};
use crate::{Calibration, Precision};

const EXPERTS: &str = "model.layers.1.mlp.experts";

fn bench(architecture: Architecture) -> Bench {
    Bench::written(|folder| architecture.write_onnx(folder))
}

#[test]
fn transforms_change_no_logit_of_experts_convolutions_or_gates() {
    use Architecture::{GraniteMoeShared, Lfm2, Qwen3_5};
    for architecture in [GraniteMoeShared, Lfm2, Qwen3_5] {
        let all = json!({"rotate": true, "smooth": true, "centre": true, "spread": true});
        let (applied, _) = bench(architecture).transformed(all);
        assert!(applied.contains(&"rotate".to_owned()), "{architecture:?}");
    }
}

#[test]
fn an_expert_runs_only_its_matmuls_and_their_shifts_and_its_router_stays_float() {
    let bench = bench(Architecture::Qwen3Moe);
    let quantized = bench.quantize(json!({"min_static_share": 1}));
    let own = format!("{EXPERTS}.2.");
    for (_, node) in quantized.model.graph.nodes().filter(|(_, node)| node.name.starts_with(&own)) {
        let is_fused =
            ["Sub", "Add", "QuantizeLinear", "DequantizeLinear"].contains(&&*node.op_type);
        assert!(is_fused || node.name.ends_with("_proj"), "{}", node.name);
    }
    let mut sites = quantized.summary.sites.iter().filter(|site| site.nodes[0].starts_with(&own));
    assert!(
        sites.clone().count() == 2
            && sites.all(|site| {
                site.precision == Precision::Static
                    && site.harm > 0.0
                    && site.transforms.contains(&"spread".to_owned())
            })
    );
    let router = &quantized.summary.excluded[0];
    assert_eq!((&*router.node, router.precision), ("model.layers.1.mlp.gate", Precision::Float));
    assert!(quantized.summary.rare_experts.is_empty() && bench.kl(&quantized.model) < 0.01);
}

#[test]
fn an_expert_that_calibration_never_reached_is_named_and_still_serves() {
    // A bias on the router's scores shuts expert 3 out during calibration, and then sends it every token.
    let mut bench = bench(Architecture::Qwen3Moe);
    let graph = &mut bench.float.graph;
    let scores = graph.find_value("model.layers.1.mlp.gate/output").unwrap();
    let bias = graph.constant("preference", Tensor::vector([0f32, 0.0, 0.0, -99.0]));
    graph.insert_after(scores, Node::new("Add", "prefer").with_inputs([bias])).unwrap();
    let statistics = Statistics::collect(&bench.float, samples(12, 1), &bench.workspace()).unwrap();
    let mut models =
        [json!({"min_static_share": 1}), json!({"preset": "minmax"})].map(|settings| {
            let calibration = Calibration::Statistics(statistics.clone());
            bench.quantize_with(calibration, settings).unwrap()
        });

    for model in models.iter_mut().map(|one| &mut one.model).chain([&mut bench.float]) {
        let bias = model.graph.find_value("preference").unwrap();
        model.graph.set_initializer(bias, Tensor::vector([0f32, 0.0, 0.0, 99.0]));
    }
    for quantized in models {
        let mut rare = quantized.summary.rare_experts;
        rare.sort();
        assert_eq!(rare, ["down_proj", "gate_up_proj"].map(|name| format!("{EXPERTS}.3.{name}")));
        let kl = bench.kl(&quantized.model);
        assert!(kl < 0.02, "{kl}");
    }
}

#[test]
fn per_layer_tables_are_quantized_and_the_rotation_declines_with_its_reason() {
    let bench = bench(Architecture::Gemma4);
    let settings = json!({"preset": "minmax", "transforms": {"rotate": true}, "exclude": ["*.3.embed_tokens_per_layer"]});
    let quantized = bench.quantize(settings);
    let is_float_table = |tensor: &&Tensor| tensor.dtype().is_float() && tensor.dims() == [259, 32];
    let tensors = quantized.model.graph.values().filter_map(|(_, value)| value.initializer());
    assert_eq!(tensors.filter(is_float_table).count(), 1);
    assert_eq!(quantized.summary.excluded[0].node, "model.layers.3.embed_tokens_per_layer");
    assert!(quantized.summary.declined[0].reason.contains("writes the residual stream"));
    assert!(bench.kl(&quantized.model) < 0.05);
}
