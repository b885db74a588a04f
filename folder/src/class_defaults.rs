//! The lengths and rotary parameters that transformers' config classes assume where a file is
//! silent. The runtime needs them as much as the exporter, which holds the other defaults itself.

use serde_json::json;

use crate::fields::Dimension;
use crate::files::Object;
use crate::rope::{NEWER, ORIGINAL_CONTEXT, SHARE};

/// By `model_type`.
pub(crate) fn context(model_type: &str) -> Option<usize> {
    Some(match model_type {
        "gpt2" => 1024,
        "llama" | "opt" => 2048,
        "granite" | "granitemoe" | "granitemoehybrid" | "granitemoeshared" => 2048,
        "phi3" => 4096,
        "gemma" | "gemma2" => 8192,
        "qwen2" | "qwen3" | "qwen3_moe" | "qwen3_5_text" | "smollm3" => 32_768,
        "lfm2" => 128_000,
        "gemma3" | "gemma3_text" | "gemma4_text" | "mistral" => 131_072,
        "ministral3" => 262_144,
        _ => return None,
    })
}

/// Adds them to the keys of a language model.
pub(crate) fn fill(model_type: &str, keys: &mut Object) {
    let names = Dimension::Context.keys();
    if let Some(context) = context(model_type)
        && names.iter().all(|name| keys.get(*name).is_none_or(|value| value.is_null()))
    {
        keys.insert(names[0].into(), context.into());
    }
    let (key, default) = match model_type {
        "phi3" => (ORIGINAL_CONTEXT, json!(4096)),
        "qwen3_5_text" => (SHARE, json!(0.25)),
        "ministral3" => (
            NEWER,
            json!({
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL_CONTEXT: 16_384,
                "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
            }),
        ),
        "gemma4_text" => {
            (NEWER, json!({"full_attention": {"rope_type": "proportional", SHARE: 0.25}}))
        }
        _ => return,
    };
    // Of these, only the rotary section takes null for its default.
    if keys.get(key).is_none_or(|given| key == NEWER && given.is_null()) {
        keys.insert(key.into(), default);
    }
}
