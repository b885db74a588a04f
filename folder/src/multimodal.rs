//! Models that also read images or sound, of which only the language model is exported.

use serde_json::{Value, json};

use crate::files::Object;
use crate::token_ids::TokenIds;

/// Where a multimodal model's config keeps that of its language model.
pub(crate) const TEXT_SECTION: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

/// A multimodal `model_type`, with the language model that it holds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Multimodal {
    /// Its own name in `config.json`.
    pub model_type: &'static str,
    /// The language model's.
    pub text_type: &'static str,
    /// Whether the head shares the token table where the outer config is silent.
    pub tied: bool,
    /// The language model's class in transformers.
    class: &'static str,
}

const fn holding(
    model_type: &'static str,
    text_type: &'static str,
    class: &'static str,
    tied: bool,
) -> Multimodal {
    Multimodal { model_type, text_type, tied, class }
}

/// A type that is listed twice holds the first unless its text section names the other.
const KNOWN: [Multimodal; 5] = [
    holding("gemma3", "gemma3_text", "Gemma3ForCausalLM", true),
    holding("gemma4", "gemma4_text", "Gemma4ForCausalLM", true),
    holding("mistral3", "mistral", "MistralForCausalLM", true),
    holding("mistral3", "ministral3", "Ministral3ForCausalLM", true),
    holding("qwen3_5", "qwen3_5_text", "Qwen3_5ForCausalLM", false),
];

impl Multimodal {
    /// Each type's name, once or more.
    pub fn model_types() -> impl Iterator<Item = &'static str> {
        KNOWN.iter().map(|known| known.model_type)
    }

    pub(crate) fn of(config: &Value) -> Option<Self> {
        let own = || KNOWN.into_iter().filter(|known| config["model_type"] == known.model_type);
        match config[TEXT_SECTION]["model_type"].as_str() {
            Some(text) if own().count() > 1 => own().find(|known| known.text_type == text),
            _ => own().next(),
        }
    }

    /// The config of the language model by itself.
    pub(crate) fn text_config(self, outer: &Object) -> Option<Object> {
        let mut config = outer.get(TEXT_SECTION)?.as_object()?.clone();
        config.insert("architectures".into(), json!([self.class]));
        config.insert("model_type".into(), json!(self.text_type));
        if self.model_type == "gemma3" {
            // The multimodal class applies no such cap, but the text class would.
            config.entry("final_logit_softcapping").and_modify(|cap| *cap = Value::Null);
        }
        if outer.get(TIED).and_then(Value::as_bool).unwrap_or(self.tied) {
            config.insert(TIED.into(), true.into());
        }
        let is_token = |(key, value): &(String, Value)| {
            TokenIds::KEYS.contains(&key.as_str()) && !value.is_null()
        };
        config.extend(outer.clone().into_iter().filter(is_token));
        Some(config)
    }
}
