use ortq_folder::{Config, Dimension, GenerationConfig, QuantizationMethod, Rope, RopeScaling};
use serde_json::{Value, json};

use crate::folder_of;

fn config(json: Value) -> Config {
    Config::read(folder_of(&[("config.json", json)])).unwrap()
}

#[test]
fn a_size_is_the_same_for_the_runtime_and_the_exporter_under_either_name() {
    for (json, context) in [
        (json!({"max_position_embeddings": 7}), 7),
        (json!({"n_positions": 8}), 8),
        (json!({"n_positions": 8, "max_position_embeddings": 7}), 7),
        (json!({"n_positions": 8, "max_position_embeddings": null}), 8),
    ] {
        let config = config(json);
        assert_eq!(config.context_length(), Some(context));
        assert_eq!(config.fields().dimension(Dimension::Context, 1).unwrap(), context);
    }
}

#[test]
fn a_malformed_size_is_unknown_to_the_runtime_and_named_to_the_exporter() {
    let config = config(json!({"n_head": 0, "n_embd": 64}));
    assert_eq!((config.key_value_heads(), config.head_size()), (None, None));
    let message = config.fields().dimension(Dimension::Heads, 1).unwrap_err().to_string();
    assert!(message.contains("config.json: `n_head` is 0"), "{message}");
}

#[test]
fn the_sizes_of_a_multimodal_model_are_its_language_models() {
    let text = json!({"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 9});
    let config = config(json!({"hidden_size": 8, "head_dim": 2, "text_config": text}));
    assert_eq!(
        (config.context_length(), config.key_value_heads(), config.head_size()),
        (Some(9), Some(4), Some(16))
    );
}

#[test]
fn long_rope_is_one_value_in_both_spellings() {
    let scaling = json!({"type": "su", "short_factor": [1, 2], "long_factor": [3, 4]});
    let older = json!({"max_position_embeddings": 256, "original_max_position_embeddings": 16,
        "rope_theta": 500, "rope_scaling": scaling});
    let parameters = json!({"rope_type": "longrope", "rope_theta": 500, "short_factor": [1, 2],
        "long_factor": [3, 4], "original_max_position_embeddings": 16});
    let newer = json!({"max_position_embeddings": 256, "rope_parameters": parameters});
    let mut emptied = newer.clone();
    emptied["rope_scaling"] = json!({});
    let expected = RopeScaling::LongRope {
        short_factors: vec![1.0, 2.0],
        long_factors: vec![3.0, 4.0],
        original_context: 16,
        // The paper's sqrt(1 + ln(growth) / ln(original)), with both 16.
        attention_factor: std::f64::consts::SQRT_2,
    };
    assert_eq!(config(json!({"text_config": newer})).rotary_switch(), Some(16));
    for config in [older, newer, emptied].map(config) {
        let rope = Rope::read(&config.fields(), 4, 10_000.0, false).unwrap();
        assert_eq!((rope.base, rope.width, rope.scaling.as_ref()), (500.0, 4, Some(&expected)));
        assert_eq!(config.rotary_switch(), Some(16));
    }
}

#[test]
fn only_long_rope_switches_and_a_rope_that_cannot_be_exported_still_opens() {
    for (scaling, switch) in [
        (json!({"type": "yarn", "factor": 2}), None),
        (json!({"type": "dynamic", "factor": 2}), None),
        (json!({"type": "yarn", "long_factor": [1]}), Some(16)),
        (json!({"type": "longrope", "long_mscale": 1.2}), Some(16)),
    ] {
        let json = json!({"original_max_position_embeddings": 16, "rope_scaling": scaling});
        assert_eq!(config(json).rotary_switch(), switch, "{scaling}");
    }
}

#[test]
fn stop_tokens_are_gathered_from_every_config_and_declared_by_the_first() {
    let folder = folder_of(&[
        ("generation_config.json", json!({"eos_token_id": -1})),
        ("config.json", json!({"text_config": {"eos_token_id": [4, 3]}})),
        ("genai_config.json", json!({"model": {"eos_token_id": [3, 5]}})),
    ]);
    let (config, generation) =
        (Config::read(&folder).unwrap(), GenerationConfig::read(&folder).unwrap());
    assert_eq!(config.stop_tokens(&generation), [4, 3, 5]);
    assert_eq!(config.declared_stop_tokens(&generation), [4, 3]);
}

#[test]
fn quantization_settings_may_lie_in_a_file_of_their_own() {
    let read = |settings| {
        let folder = folder_of(&[("config.json", json!({})), ("quantize_config.json", settings)]);
        Config::of_checkpoint(&folder).unwrap().quantization()
    };
    let found = read(json!({"bits": 8, "group_size": -1})).unwrap().unwrap();
    assert_eq!((found.method, found.group_size), (QuantizationMethod::Gptq, None));
    let message = read(json!({"bits": 3})).unwrap_err().to_string();
    assert!(message.contains("quantize_config.json: `bits` is 3"), "{message}");
}

#[test]
fn a_silent_config_has_the_lengths_of_its_class() {
    let gemma3 = json!({"model_type": "gemma3", "text_config": {"hidden_size": 8}});
    assert_eq!(config(gemma3).context_length(), Some(131_072));
    assert_eq!(config(json!({"model_type": "gpt2", "n_positions": 9})).context_length(), Some(9));
    // Phi-3's class has this key at the top level, where it wins.
    let rope = json!({"rope_type": "longrope", "original_max_position_embeddings": 16});
    for (model_type, switch) in [("phi3", 4096), ("llama", 16)] {
        let json = json!({"model_type": model_type, "rope_parameters": rope});
        assert_eq!(config(json).rotary_switch(), Some(switch));
    }
}

#[test]
fn yarn_extends_the_context_to_its_factor_times_the_original() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768});
    for (declared_context, expected) in [(32768, 131_072), (40960, 131_072), (262_144, 262_144)] {
        let config =
            config(json!({"max_position_embeddings": declared_context, "rope_scaling": yarn}));
        assert_eq!(config.context_length(), Some(expected));
    }
}

#[test]
fn generation_settings_accept_the_types_that_python_accepts() {
    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default)]
    struct Settings {
        top_k: usize,
        top_p: f64,
        do_sample: bool,
        no_repeat_ngram_size: usize,
        suppress_tokens: Vec<u32>,
        seed: u64,
    }
    let read = |file: Value| {
        GenerationConfig::read(folder_of(&[("generation_config.json", file)])).unwrap().settings()
    };
    let file = json!({"top_k": 20.0, "top_p": 1.5, "do_sample": 1, "no_repeat_ngram_size": -1, "suppress_tokens": [3.0], "seed": -1});
    let expected = Settings {
        top_k: 20,
        top_p: 1.0,
        do_sample: true,
        suppress_tokens: vec![3],
        ..Settings::default()
    };
    assert_eq!(read(file).ok(), Some(expected));
    assert!(read(json!({"top_k": 20.5})).is_err_and(|error| error.to_string().contains("top_k")));
}
