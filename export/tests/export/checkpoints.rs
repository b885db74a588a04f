//! The same weights, saved in other ways, give the same graph.

use std::fs;

use ortq_testing::{Family, TinyModel, Weights};
use serde_json::json;
use tempfile::TempDir;

use crate::{assert_refused, configure, copy_of, exported, graph_hash, notes, read_json};

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn tiny(tied: bool) -> TinyModel {
    TinyModel { tied, layers: 1, ..TinyModel::default() }
}

fn saved(model: &TinyModel, change: impl FnOnce(&mut Weights)) -> TempDir {
    let folder = TempDir::new().unwrap();
    model.write(&folder);
    let mut weights = model.weights();
    change(&mut weights);
    weights.write(&folder.path().join("model.safetensors"));
    folder
}

fn renamed(weights: &Weights, rename: impl Fn(&str) -> String) -> Weights {
    Weights(weights.0.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect())
}

fn with_extra(name: &str, value: f32) -> TempDir {
    saved(&tiny(true), |weights| drop(weights.0.insert(name.into(), (vec![2], vec![value; 2]))))
}

#[test]
fn a_stored_head_overrides_a_tied_config_unless_it_is_the_table() {
    let with_head = |last: f32| {
        saved(&tiny(true), |weights| {
            let mut head = weights.0[TABLE].clone();
            *head.1.last_mut().unwrap() += last;
            weights.0.insert(HEAD.into(), head);
        })
    };
    let says_tied = |folder: &TempDir| {
        read_json(exported(folder.path()).path().join("config.json"))["tie_word_embeddings"] == true
    };
    let copy = with_head(0.0);
    assert_eq!(graph_hash(&copy), graph_hash(saved(&tiny(true), |_| {})));
    assert!(notes(&copy).is_empty() && says_tied(&copy));

    let own = with_head(0.5);
    assert!(notes(&own).contains("the stored head is used") && !says_tied(&own));
    let overridden = graph_hash(&own);
    configure(own.path(), &json!({"tie_word_embeddings": false}));
    assert_eq!(overridden, graph_hash(&own));
}

#[test]
fn a_wrappers_prefix_is_dropped_with_a_note() {
    let gpt2 = TinyModel { family: Family::Gpt2, ..tiny(true) };
    for model in [tiny(false), gpt2] {
        let usual = graph_hash(saved(&model, |_| {}));
        for prefix in ["_orig_mod.", "module.", "model.", "base_model.model.", "pretrained_model."]
        {
            let folder = saved(&model, |all| *all = renamed(all, |name| format!("{prefix}{name}")));
            assert_eq!(graph_hash(&folder), usual, "{prefix}");
            assert!(notes(&folder).contains(&format!("{prefix:?}")), "{prefix}");
        }
        let inner = |name: &str| name.replace(".0.", ".0._checkpoint_wrapped_module.");
        assert_eq!(graph_hash(saved(&model, |all| *all = renamed(all, inner))), usual);
    }
}

#[test]
fn another_tasks_tensors_are_left_out_with_a_note_and_idle_ones_without() {
    let usual = graph_hash(saved(&tiny(true), |_| {}));
    for (name, value, is_noted) in [
        ("v_head.summary.weight", 1.0, true),
        ("score.weight", 1.0, true),
        ("medusa_head.0.linear.weight", 1.0, true),
        ("model.rotary_emb.cos_cached", 1.0, false),
        ("lm_head.bias", 0.0, false),
    ] {
        let folder = with_extra(name, value);
        assert_eq!(graph_hash(&folder), usual, "{name}");
        assert_eq!(notes(&folder).contains(name), is_noted, "{name}");
    }
}

#[test]
fn tensors_that_may_be_the_models_are_refused_by_name() {
    for name in ["lm_head.bias", "model.layers.0.self_attn.q_proj.lora_A.weight"] {
        assert_refused(with_extra(name, 1.0).path(), &format!("{name:?} has no place"));
    }
    for name in ["module.model.norm.weight", "norm.weight"] {
        assert_refused(with_extra(name, 1.0).path(), "\"model.norm.weight\" is stored twice");
    }
    let two = saved(&tiny(true), |all| {
        let teacher = renamed(all, |name| format!("teacher.{name}"));
        *all = renamed(all, |name| format!("student.{name}"));
        all.0.extend(teacher.0);
    });
    assert_refused(two.path(), "\"student.model.\" or under \"teacher.model.\"");
}

#[test]
fn shards_need_no_index_but_must_be_one_whole_set() {
    let folder = copy_of("mistral");
    let path = |name: &str| folder.path().join(name);
    let usual = graph_hash(&folder);
    fs::remove_file(path("model.safetensors.index.json")).unwrap();
    assert_eq!(graph_hash(&folder), usual);
    fs::rename(path("model-00001-of-00002.safetensors"), path("model-00001-of-00003.safetensors"))
        .unwrap();
    assert_refused(folder.path(), "two sets of shards");
    fs::remove_file(path("model-00001-of-00003.safetensors")).unwrap();
    assert_refused(folder.path(), "model-00001-of-00002.safetensors");
}

#[test]
fn the_config_may_name_the_weights() {
    let other = TinyModel { seed: 9, ..tiny(true) };
    let folder = saved(&tiny(true), |_| {});
    other.weights().write(&folder.path().join("tuned.safetensors"));
    configure(folder.path(), &json!({"transformers_weights": "tuned.safetensors"}));
    assert_eq!(graph_hash(&folder), graph_hash(saved(&other, |_| {})));
}

#[test]
fn stale_quantization_config_is_ignored_with_a_note() {
    for method in ["bitsandbytes", "awq", "fp8"] {
        let directory = copy_of("llama");
        let expected = graph_hash(&directory);
        configure(directory.path(), &json!({"quantization_config": {"quant_method": method}}));
        assert_eq!(graph_hash(&directory), expected, "{method}");
        assert!(notes(&directory).contains("`quantization_config` is ignored"));
        assert!(!ortq_export::is_prequantized(directory.path()));
    }
}
