//! Two configs that transformers builds one model from give one graph.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{configure, copy_of, graph_hash, notes, read_json};

fn configured(fixture: &str, fields: &Value) -> TempDir {
    let folder = copy_of(fixture);
    configure(folder.path(), fields);
    folder
}

#[track_caller]
fn assert_same(fixture: &str, first: Value, second: Value) {
    let [one, other] = [&first, &second].map(|fields| graph_hash(configured(fixture, fields)));
    assert_eq!(one, other, "{fixture}: {first} and {second}");
}

#[test]
fn a_key_that_transformers_ignores_for_the_architecture_changes_nothing_and_is_noted() {
    for (fixture, key, value) in [
        ("llama", "sliding_window", json!(4)),
        ("llama", "partial_rotary_factor", json!(0.5)),
        ("llama", "rope_interleaved", json!(true)),
        ("llama", "use_bidirectional_attention", json!(true)),
        ("llama", "num_local_experts", json!(8)),
        ("mistral", "attention_bias", json!(true)),
        ("qwen2", "mlp_bias", json!(true)),
        ("phi3", "layer_types", json!(["full_attention", "full_attention"])),
        ("gemma", "final_logit_softcapping", json!(2.0)),
        ("gemma3", "attn_logit_softcapping", json!(2.0)),
        ("gpt2", "rope_scaling", json!({"type": "dynamic"})),
        ("opt", "logit_scale", json!(0.5)),
    ] {
        assert_same(fixture, json!({}), json!({key: value}));
        assert_eq!(notes(copy_of(fixture)), "");
        assert!(notes(configured(fixture, &json!({key: value}))).contains(key), "{key}");
    }
    assert_same("qwen3", json!({}), json!({"sliding_window": 0, "is_causal": true}));
    assert_same("gpt2", json!({}), json!({"add_cross_attention": true}));
}

#[test]
fn a_number_that_is_not_finite_is_read_and_written_as_standard_json() {
    let folder = configured("llama", &json!({"limit": [0, "here"]}));
    let file = folder.path().join("config.json");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("\"here\"", "Infinity")).unwrap();
    let written = read_json(crate::exported(folder.path()).path().join("config.json"));
    assert_eq!(written["limit"], json!([0, {"__float__": "Infinity"}]));
}

#[test]
fn gelu_is_the_approximation_in_gemma_1_only() {
    let [plain, tanh] = ["gelu", "gelu_pytorch_tanh"];
    assert_same("gemma", json!({"hidden_act": plain}), json!({"hidden_act": tanh}));
    for (fixture, key) in [("gemma2", "hidden_activation"), ("llama", "hidden_act")] {
        let hash = |name| graph_hash(configured(fixture, &json!({key: name})));
        assert_ne!(hash(plain), hash(tanh));
    }
}

#[test]
fn a_mistral_obeys_layer_types() {
    let types = |name| json!({"layer_types": [name, name]});
    assert_same("mistral", types("full_attention"), json!({"sliding_window": null}));
    assert_same("mistral", types("sliding_attention"), json!({}));
}

#[test]
fn rotary_parameters_take_transformers_defaults_and_precedence() {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let yarn = |more: Value| {
        let mut section = json!({"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512});
        section.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({"rope_scaling": null, "rope_parameters": section})
    };
    // The fixture has these under `rope_scaling`, and a context of 2,048.
    for same in [
        json!({}),
        json!({"finetuned": true, "long_factor": [1], "type": "linear"}),
        json!({"factor": null}),
        json!({"beta_fast": 0, "beta_slow": null}),
        json!({"mscale": 3}),
    ] {
        assert_same("qwen2-yarn", json!({}), yarn(same));
    }
    let both = json!({"mscale": 0.7, "mscale_all_dim": 0.7});
    assert_same("qwen2-yarn", yarn(both), yarn(json!({"attention_factor": 1})));
    assert_same("qwen2-yarn", json!({ORIGINAL: 64}), yarn(json!({ORIGINAL: 64})));
    // Qwen 2's class has a context of 32,768.
    let silent =
        json!({"max_position_embeddings": null, "rope_scaling": {"type": "yarn", "factor": 4}});
    assert_same("qwen2-yarn", silent, yarn(json!({ORIGINAL: 32_768})));
}

#[test]
fn gemma_3_lays_rope_scaling_over_its_global_layers_parameters() {
    let by_layer =
        json!({"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 100}});
    let newer = json!({"rope_theta": 7, "rope_local_base_freq": 7, "rope_parameters": by_layer});
    assert_same("gemma3", json!({}), newer);
}

#[test]
fn a_multimodal_gemma_3_is_tied_by_its_outer_config_and_never_caps_its_logits() {
    let folder =
        configured("gemma3", &json!({"final_logit_softcapping": 2, "tie_word_embeddings": false}));
    let file = folder.path().join("config.json");
    let outer = json!({"model_type": "gemma3", "text_config": read_json(&file)});
    fs::write(file, outer.to_string()).unwrap();
    assert_eq!(graph_hash(folder), graph_hash(copy_of("gemma3")));
}
