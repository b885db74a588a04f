use std::fs;

use ortq_runtime::Tokenizer;
use ortq_testing::{END_OF_TEXT, END_OF_TURN, TinyModel};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{configure, copy_of, exported, fixtures, read_json};

#[test]
fn genai_is_told_the_cache_shape_and_every_stop_token() {
    let folder = TempDir::new().unwrap();
    TinyModel { layers: 3, ..TinyModel::default() }.write_onnx(folder.path());
    let config = read_json(folder.path().join("genai_config.json"));
    let decoder = json!({"filename": "onnx/model.onnx", "head_size": 16, "num_key_value_heads": 2, "num_hidden_layers": 3});
    assert_eq!(config["model"]["decoder"], decoder);
    assert_eq!(config["model"]["eos_token_id"], json!([END_OF_TURN, END_OF_TEXT]));
    assert_eq!(config["search"]["past_present_share_buffer"], true);
}

#[test]
fn the_config_announces_external_data_and_drops_the_checkpoints_quantization() {
    let output = exported(&fixtures().join("awq"));
    let config = read_json(output.path().join("config.json"));
    assert_eq!(config["transformers.js_config"]["use_external_data_format"], true);
    assert!(config.get("quantization_config").is_none() && config["model_type"] == "llama");
}

#[test]
fn vocab_and_merges_become_a_tokenizer_json() {
    let folder = copy_of("opt");
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("vocab.json", r#"{"</s>": 0, "a": 1, "b": 2, "ab": 3, "Ġ": 4, "Ġab": 5}"#);
    write("merges.txt", "#version: 0.2\na b\nĠ ab\n");
    write("tokenizer_config.json", r#"{"bos_token": {"content": "</s>"}, "add_bos_token": true}"#);
    let output = exported(folder.path());
    fs::remove_file(output.path().join("merges.txt")).unwrap();
    assert_eq!(
        Tokenizer::open(output.path()).unwrap().encode("ab ab</s>b", true).unwrap(),
        [0, 3, 5, 0, 2]
    );
}

fn genai_config(fixture: &str, config: Value, generation: Value) -> Value {
    let folder = copy_of(fixture);
    configure(folder.path(), &config);
    fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
    read_json(exported(folder.path()).path().join("genai_config.json"))
}

#[test]
fn genai_may_use_the_whole_context_and_sets_aside_only_a_cache_of_modest_size() {
    // The first is the default of Gemma 3's class. This model's cache takes 256 bytes a token.
    for (given, context, shares) in [(None, 131_072, true), (Some(1 << 24), 1 << 24, false)] {
        let genai = genai_config("gemma3", json!({"max_position_embeddings": given}), json!({}));
        assert_eq!(genai["model"]["context_length"], context);
        assert_eq!(genai["search"]["max_length"], context);
        assert_eq!(genai["search"]["past_present_share_buffer"], shares);
    }
}

#[test]
fn genai_gets_a_top_k_that_it_accepts() {
    // The vocabulary has 32 tokens.
    for (given, written) in [(Some(-1), 0), (Some(0), 0), (Some(20), 20), (Some(64), 32), (None, 0)]
    {
        let genai = genai_config("llama", json!({}), json!({"do_sample": true, "top_k": given}));
        assert_eq!(genai["search"]["top_k"], written);
        assert_eq!(genai["search"]["top_p"], 1.0);
    }
    assert_eq!(genai_config("llama", json!({}), json!({"do_sample": true}))["search"]["top_k"], 32);
}

#[test]
fn genai_gets_the_model_type_that_fills_the_cache_again_at_the_rotary_switch() {
    for (fixture, switch, written) in [
        ("phi3-longrope", 4096, "phi3"),
        ("phi3-longrope", 8192, "phi3small"),
        ("llama", 4096, "decoder"),
    ] {
        let config = json!({"original_max_position_embeddings": switch});
        assert_eq!(genai_config(fixture, config, json!({}))["model"]["type"], written);
    }
}
