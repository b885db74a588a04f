//! What the presets write, and how they choose.

use ortq_calibrate::Statistics;
use ortq_graph::{DataType, Product};
use ortq_testing::{Family, TinyModel};
use serde_json::json;

use super::bench::{Bench, samples};
use crate::{Calibration, Error, Precision, Settings};

/// Four a layer, and the head.
const LINEAR_LAYERS: usize = 9;

fn with_outliers() -> Bench {
    Bench::tiny(TinyModel { spikes: true, ..TinyModel::default() })
}

#[test]
fn every_static_matmul_is_an_integer_kernel_on_every_target() {
    for (family, tied) in [(Family::Llama, true), (Family::Llama, false), (Family::Gpt2, true)] {
        let bench = Bench::tiny(TinyModel { family, tied, ..TinyModel::default() });
        // Random weights have no outliers, so plain min/max is about as good as it gets.
        let baseline = bench.kl(&bench.quantize(json!({"preset": "minmax"})).model);
        let mut logits = Vec::new();
        for (target, dtype) in
            [("portable", DataType::U8), ("arm64", DataType::I8), ("x86-vnni", DataType::I8)]
        {
            let quantized = bench.quantize(json!({"target": target, "min_static_share": 1}));
            let (model, summary) = (&quantized.model, &quantized.summary);
            assert_eq!((summary.static_share, summary.static_products), (1.0, LINEAR_LAYERS));
            let kernels = bench.kernels(model);
            let first_terms = summary.sites.iter().filter(|site| site.two_terms).count();
            assert_eq!(
                (kernels["MatMulIntegerToFloat"], *kernels.get("DequantizeLinear").unwrap_or(&0)),
                (LINEAR_LAYERS, first_terms)
            );
            let weights =
                model.graph.find_value(&format!("{}/weight", summary.sites[1].nodes[0])).unwrap();
            assert_eq!(model.graph.constant_value(weights).unwrap().dtype(), dtype);
            assert!(
                bench.kl(model) < 2.0 * baseline,
                "{family:?} {target}: {} {baseline}",
                bench.kl(model)
            );
            logits.push(bench.logits(model));
        }
        // The targets hold the same integers, so any difference is a kernel that saturates.
        assert!((&logits[0] - &logits[1]).iter().all(|difference| difference.abs() < 1e-3));
    }
}

#[test]
fn weight_only_formats_fuse_and_stay_close() {
    for tied in [true, false] {
        // 96 channels leave a short last block at 64 and at 128.
        let bench = Bench::tiny(TinyModel { tied, hidden: 96, ..TinyModel::default() });
        let formats =
            [("gptq", 32, true), ("gptq", 64, false), ("nearest", 128, true), ("awq", 32, false)];
        for (preset, limit) in [("w8", 0.003), ("w4", 0.3)] {
            for (rounding, block_size, zero_points) in formats {
                let weights = json!({"rounding": rounding, "block_size": block_size, "zero_points": zero_points});
                let model = bench.quantize(json!({"preset": preset, "weights": weights})).model;
                let kernels = bench.kernels(&model);
                assert_eq!(
                    (kernels.get("MatMulNBits"), kernels.get("DequantizeLinear")),
                    (Some(&LINEAR_LAYERS), None)
                );
                let kl = bench.kl(&model);
                assert!(kl < limit, "{preset} {weights}: {kl}");
            }
        }
    }
}

#[test]
fn min_max_breaks_on_an_outlier_which_is_named_and_the_recipe_does_not() {
    let bench = with_outliers();
    let plain = bench.quantize(json!({"preset": "minmax"}));
    assert_eq!(plain.summary.worst_sites(1)[0].nodes, ["model.layers.1.mlp.down_proj"]);
    assert!(plain.summary.excluded.is_empty());
    assert!(
        bench.kl(&bench.quantize(json!({"min_static_share": 1})).model)
            < bench.kl(&plain.model) / 30.0
    );
}

#[test]
fn the_estimate_is_near_the_measured_divergence() {
    let bench = Bench::tiny(TinyModel { layers: 6, ..TinyModel::default() });
    let quantized = bench.quantize(json!({"preset": "minmax"}));
    let ratio = quantized.summary.estimated_kl / bench.kl(&quantized.model);
    assert!((0.5..2.0).contains(&ratio), "{ratio}");
}

#[test]
fn only_the_site_with_outliers_is_promoted_when_that_meets_the_target() {
    let bench = with_outliers();
    let plain = json!({"rotate": false, "smooth": false, "spikes": 0, "spread": false});
    let settings = json!({"transforms": plain, "target_kl": 0.03, "max_growth": 1,
        "activations": {"two_term_share": 0}});
    let quantized = bench.quantize(settings.clone());
    let excluded = &quantized.summary.excluded;
    assert_eq!(
        excluded.iter().map(|node| node.node.as_str()).collect::<Vec<_>>(),
        ["model.layers.1.mlp.down_proj"]
    );
    assert!(excluded[0].error.unwrap() > 0.03 && bench.kl(&quantized.model) < 0.045);

    let mut pinned = settings;
    pinned["min_static_share"] = json!(0.99);
    let summary = bench.quantize(pinned).summary;
    assert!(summary.excluded.is_empty());
    assert!(
        summary.warnings.iter().any(|warning| warning.contains("closest")),
        "{:?}",
        summary.warnings
    );
}

#[test]
fn four_bit_sites_are_promoted_within_the_size_budget() {
    let bench = with_outliers();
    let [tight, loose] = [0.0, 0.2].map(|growth| {
        bench.quantize(json!({"preset": "w4", "target_kl": 0, "max_growth": growth}))
    });
    // With no growth, there is room for only what the table would have at 8 bits.
    assert!(tight.summary.excluded.len() < loose.summary.excluded.len());
    assert!(loose.summary.excluded.iter().all(|node| node.precision == Precision::Weights8));
    assert!(
        loose.model.graph.weight_bytes() as f64 <= 1.2 * tight.model.graph.weight_bytes() as f64
    );
    assert!(bench.kl(&loose.model) < bench.kl(&tight.model));
}

#[test]
fn a_table_has_four_bits_only_where_it_can_bear_them() {
    for tied in [true, false] {
        let bench = Bench::tiny(TinyModel { tied, hidden: 96, ..TinyModel::default() });
        let [coarse, fine] = [(10.0, 0.0), (0.0, 2.0)].map(|(target_kl, max_growth)| {
            let job = json!({"preset": "w4", "target_kl": target_kl, "max_growth": max_growth});
            bench.quantize(job).model
        });
        let lookups = |model| bench.kernels(model).get("GatherBlockQuantized").copied();
        assert_eq!((lookups(&coarse), lookups(&fine)), (Some(1), None));
        assert_eq!(bench.kernels(&coarse).get("MatMulNBits"), Some(&LINEAR_LAYERS));
        assert!(bench.kl(&fine) < bench.kl(&coarse) && bench.kl(&coarse) < 0.5);
    }
}

#[test]
fn sequential_rounding_lowers_the_divergence_at_four_bits() {
    let bench = Bench::tiny(TinyModel { layers: 4, ..TinyModel::default() });
    let [with, without] = [true, false].map(|sequential| {
        let job = json!({"preset": "w4", "target_kl": 10, "weights": {"sequential": sequential}});
        bench.kl(&bench.quantize_with(Calibration::Samples(samples(48, 1)), job).unwrap().model)
    });
    assert!(with < without, "{with} {without}");
}

#[test]
fn the_users_exclusions_stay_float() {
    let bench = with_outliers();
    let quantized = bench.quantize(
        json!({"exclude": ["*.1.*down_proj"], "exclude_ops": ["Gather"], "target_kl": 1}),
    );
    let graph = &quantized.model.graph;
    for name in ["model.layers.1.mlp.down_proj", "lm_head"] {
        let (id, _) = graph.nodes().find(|(_, node)| node.name == name).unwrap();
        assert!(Product::of(graph, id).is_some(), "{name}");
        assert!(
            quantized
                .summary
                .excluded
                .iter()
                .any(|node| node.node == name && node.precision == Precision::Float)
        );
    }
    assert_eq!(quantized.summary.static_products, LINEAR_LAYERS - 2);
    let unexcluded = bench.quantize(json!({"target_kl": 1}));
    let [with, without] = [quantized, unexcluded].map(|one| bench.kl(&one.model));
    assert!(with < without, "{with} {without}");
}

#[test]
fn exclusions_that_match_nothing_or_everything_are_errors() {
    let bench = with_outliers();
    let error = |settings| {
        bench.quantize_with(Calibration::Samples(samples(1, 1)), settings).err().unwrap()
    };
    let misspelt = error(json!({"exclude": ["*dwon_proj*"]}));
    assert!(misspelt.is_usage() && misspelt.to_string().contains("mlp.down_proj"), "{misspelt}");
    assert!(error(json!({"exclude_ops": ["Matmul"]})).to_string().contains("`MatMul`"));
    assert!(matches!(error(json!({"exclude_ops": ["MatMul"]})), Error::NothingToQuantize(_)));
}

#[test]
fn stored_statistics_give_the_same_file_as_their_samples() {
    let bench = with_outliers();
    let path = bench.workspace().scratch.join("statistics");
    Statistics::collect(&bench.float, samples(12, 1), &bench.workspace())
        .unwrap()
        .save(&path)
        .unwrap();
    let stored = || Calibration::Statistics(Statistics::load(&path).unwrap());
    // The first two need only the figures, and the last replays the tokens.
    let smoothed =
        json!({"preset": "minmax", "transforms": {"smooth": true, "centre": true, "spikes": 2}});
    for settings in [json!({"preset": "minmax"}), smoothed, json!({})] {
        let reused = bench.quantize_with(stored(), settings.clone()).unwrap().model;
        assert_eq!(
            reused.content_hash().unwrap(),
            bench.quantize(settings).model.content_hash().unwrap()
        );
    }
    let other = Bench::tiny(TinyModel { seed: 9, ..TinyModel::default() });
    assert!(
        other
            .quantize_with(stored(), json!({}))
            .err()
            .unwrap()
            .to_string()
            .contains("another model")
    );
}

#[test]
fn the_hundredth_percentile_is_min_max() {
    let bench = with_outliers();
    let hash = |activations| {
        bench
            .quantize(json!({"preset": "minmax", "activations": activations,
                "weights": {"rounding": "gptq"}}))
            .model
            .content_hash()
            .unwrap()
    };
    let extremes = hash(json!({}));
    assert_eq!(hash(json!({"range": "percentile", "percentile": 100})), extremes);
    assert_ne!(hash(json!({"range": "percentile", "percentile": 99})), extremes);
}

#[test]
fn one_token_of_data_gives_a_finite_model_and_a_warning() {
    let bench = with_outliers();
    for preset in ["w8a8", "w4"] {
        let quantized = bench
            .quantize_with(Calibration::Samples(vec![vec![7]]), json!({"preset": preset}))
            .unwrap();
        assert!(bench.logits(&quantized.model).iter().all(|logit| logit.is_finite()));
        assert!(quantized.summary.warnings.iter().any(|warning| warning.contains("add samples")));
    }
}

#[test]
fn bad_settings_are_named_and_resolved_ones_are_stable() {
    for (settings, key) in [
        (json!({"min_static_share": 75}), "min_static_share"),
        (json!({"weights": {"block_size": 48}}), "weights.block_size"),
        (json!({"activations": {"percentile": 99}}), "activations.percentile"),
        (json!({"exclude": ["[a"]}), "exclude"),
    ] {
        let error = serde_json::from_value::<Settings>(settings).unwrap().validate().unwrap_err();
        assert!(error.is_usage() && error.to_string().contains(key), "{error}");
    }
    let resolved = Settings::default().resolved();
    resolved.validate().unwrap();
    assert_eq!(resolved.resolved(), resolved);
}

#[test]
fn sensitivity_may_go_unmeasured_only_where_it_steers_nothing() {
    let bench = with_outliers();
    let [measured, unmeasured] = [8, 0]
        .map(|count| bench.quantize(json!({"preset": "minmax", "sensitivity_samples": count})));
    assert_eq!(measured.model.content_hash().unwrap(), unmeasured.model.content_hash().unwrap());
    assert!(
        !measured.summary.worst_sites(3).is_empty() && unmeasured.summary.worst_sites(3).is_empty()
    );
    assert!(unmeasured.summary.warnings.iter().any(|warning| warning.contains("not measured")));
    let steering =
        bench.quantize_with(Calibration::Samples(samples(2, 1)), json!({"sensitivity_samples": 0}));
    assert!(matches!(steering, Err(Error::Setting { key: "sensitivity_samples", .. })));
}

#[test]
fn samples_that_run_side_by_side_give_the_same_model() {
    let bench = with_outliers();
    let [one, two] = [1, 2].map(|threads| {
        let workspace = ortq_calibrate::Workspace { threads: Some(threads), ..bench.workspace() };
        let calibration = Calibration::Samples(samples(12, 1));
        let quantized =
            crate::quantize(bench.float.clone(), calibration, &Settings::default(), &workspace);
        quantized.unwrap().model.content_hash().unwrap()
    });
    assert_eq!(one, two);
}
