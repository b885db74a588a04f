use std::fs;

use ortq_testing::TinyModel;
use serde_json::json;
use tempfile::TempDir;

use crate::{assert_refused, configure, copy_of};

#[test]
fn a_config_field_that_cannot_be_honoured_is_named() {
    for (fixture, fields, words) in [
        ("llama", json!({"model_type": "mamba"}), "\"mamba\" cannot be exported"),
        (
            "llama",
            json!({"rope_scaling": {"type": "dynamic", "factor": 2}}),
            "`rope_scaling.type` is \"dynamic\"",
        ),
        ("llama", json!({"model_type": "jamba"}), "no operator for its Mamba layers"),
        ("llama", json!({"model_type": "olmo"}), "an ONNX export by another tool"),
        (
            "llama",
            json!({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}),
            "\"mistral4\" cannot be exported",
        ),
        ("granite4", json!({"layer_types": ["attention", "mamba"]}), "without `-h-` in their name"),
        ("granite4", json!({"layer_types": null}), "Mamba layers"),
        ("granite-moe", json!({"num_experts_per_tok": 6}), "is 6, but there are 5 experts"),
        ("granite-moe", json!({"num_local_experts": 0}), "there are 0 experts"),
        ("granite", json!({"residual_multiplier": 0}), "`residual_multiplier`"),
        ("smollm3", json!({"no_rope_layers": [1]}), "`no_rope_layers`"),
        ("awq", json!({"quantization_config": {"quant_method": "fp8"}}), "BF16 release"),
        ("lfm2", json!({"conv_L_cache": 1}), "`conv_L_cache`"),
        ("qwen3.5", json!({"linear_num_key_heads": 4}), "not a multiple of `linear_num_key_heads`"),
        ("gemma4", json!({"num_kv_shared_layers": 3}), "leaves layer 1 no cache"),
        ("gemma4", json!({"per_layer_config": {"1": {"head_dim": 8}}}), "all global layers alike"),
        (
            "gemma4",
            json!({"per_layer_config": {"1": {"skip": ["mlp"]}}}),
            "`per_layer_config.1.skip`",
        ),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional_attention`"),
        ("llama", json!({"is_causal": false}), "`is_causal` is false"),
        ("gpt2", json!({"is_causal": null}), "`is_causal`"),
        ("qwen2", json!({"per_layer_config": {"0": {"sliding_window": 2}}}), "`per_layer_config`"),
        ("llama", json!({"configuration_files": ["config.4.0.json"]}), "`configuration_files`"),
        ("llama3", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("qwen2", json!({"rope_parameters": {"full_attention": {}}}), "`rope_parameters`"),
        ("gemma3", json!({"rope_scaling": {"type": "linear", "factor": 2}}), "`rope_scaling.type`"),
        ("gemma", json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        ("llama", json!({"transformers_weights": "../a.safetensors"}), "`transformers_weights`"),
        ("llama", json!({"hidden_act": "mish"}), "`hidden_act`"),
        ("llama", json!({"num_key_value_heads": 0}), "`num_key_value_heads` is 0"),
        ("llama", json!({"num_hidden_layers": 1 << 25}), "`num_hidden_layers`"),
        ("llama", json!({"hidden_size": "big"}), "`hidden_size` is wrong"),
        ("llama", json!({"rms_norm_eps": -1}), "`rms_norm_eps`"),
        ("llama", json!({"head_dim": 12}), "heads of size 12"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        (
            "gemma3",
            json!({"layer_types": ["full_attention", "linear_attention"]}),
            "linear_attention",
        ),
        ("gpt2", json!({"pruned_heads": {"0": [1]}}), "`pruned_heads`"),
        ("phi3-longrope", json!({"partial_rotary_factor": 1.0}), "`rope_scaling.short_factor`"),
        (
            "awq",
            json!({"quantization_config": {"quant_method": "awq", "version": "gemv"}}),
            "`quantization_config.version`",
        ),
        (
            "awq",
            json!({"quantization_config": {"quant_method": "gptq", "bits": 3}}),
            "`quantization_config.bits`",
        ),
        ("awq", json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
    ] {
        let folder = copy_of(fixture);
        configure(folder.path(), &fields);
        assert_refused(folder.path(), words);
    }
}

#[test]
fn weights_that_disagree_with_the_config_are_named() {
    for (fixture, fields, words) in [
        (
            "llama",
            json!({"num_hidden_layers": 3}),
            "\"model.layers.2.input_layernorm.weight\" is missing",
        ),
        (
            "llama",
            json!({"num_hidden_layers": 1}),
            "\"model.layers.1.input_layernorm.weight\" has no place",
        ),
        (
            "llama",
            json!({"vocab_size": 33}),
            "has shape [32, 16], but config.json implies [33, 16]",
        ),
        (
            "granite-moe",
            json!({"intermediate_size": 21}),
            "input_linear.weight\" has shape [5, 40, 20], but config.json implies [5, 42, 20]",
        ),
        ("llama", json!({"tie_word_embeddings": false}), "\"lm_head.weight\" is missing"),
        ("llama-biased", json!({"mlp_bias": false}), "mlp.down_proj.bias\" has no place"),
    ] {
        let folder = copy_of(fixture);
        configure(folder.path(), &fields);
        assert_refused(folder.path(), words);
    }
}

#[test]
fn a_weights_file_cut_anywhere_is_named() {
    for (fixture, file) in [
        ("llama", "model.safetensors"),
        ("torch-zip", "pytorch_model.bin"),
        ("torch-plain", "pytorch_model.bin"),
    ] {
        let folder = copy_of(fixture);
        let whole = fs::read(folder.path().join(file)).unwrap();
        for length in (0..whole.len()).step_by(211).chain([whole.len() - 30]) {
            fs::write(folder.path().join(file), &whole[..length]).unwrap();
            assert_refused(folder.path(), &format!("{file} is damaged"));
        }
    }
}

#[test]
fn a_missing_shard_a_shard_elsewhere_and_an_lfs_pointer_are_named() {
    let folder = copy_of("mistral");
    let index = |shard: &str| {
        let index = json!({"weight_map": {"lm_head.weight": shard}});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    };
    index("lost.safetensors");
    assert_refused(folder.path(), "lost.safetensors");
    index("../other.safetensors");
    assert_refused(folder.path(), "is not a file in its folder");
    fs::write(
        folder.path().join("model.safetensors"),
        "version https://git-lfs.github.com/spec/v1\n",
    )
    .unwrap();
    assert_refused(folder.path(), "git lfs pull");
}

#[test]
fn a_pickle_that_calls_anything_but_a_tensor_constructor_is_refused() {
    let folder = copy_of("torch-plain");
    // Three empty pickles, then {"weight": builtins.print("hello")}.
    let pickles = b"N.N.N.\x80\x02}U\x06weightcbuiltins\nprint\nU\x05hello\x85Rs.";
    fs::write(folder.path().join("pytorch_model.bin"), pickles).unwrap();
    assert_refused(folder.path(), "\"weight\" is not a plain tensor");
}

#[test]
fn a_tied_table_may_be_stored_as_the_head() {
    let (folder, model) = (TempDir::new().unwrap(), TinyModel::default());
    model.write(folder.path());
    let hash = || ortq_export::export(folder.path()).unwrap().content_hash().unwrap();
    let usual = hash();
    let mut weights = model.weights();
    let table = weights.0.remove("model.embed_tokens.weight").unwrap();
    weights.0.insert("lm_head.weight".into(), table);
    weights.write(&folder.path().join("model.safetensors"));
    assert_eq!(hash(), usual);
}
