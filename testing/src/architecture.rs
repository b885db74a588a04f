//! A tiny checkpoint of every architecture that can be exported, with the features that set it apart.

mod experts;
mod hybrids;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::model::{Family, TinyModel, exported};
use crate::tokenizer::VOCABULARY;
use crate::weights::{Maker, Weights};

/// Shorter than most test prompts, so that a sliding window hides something.
const WINDOW: usize = 12;

/// A `model_type` that can be exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// The default [`TinyModel`].
    Llama,
    /// With a sliding window and a head of its own.
    Mistral,
    /// With biases on the queries, keys and values.
    Qwen2,
    /// With norms on each head's query and key.
    Qwen3,
    /// With a scaled token table.
    Gemma,
    /// With norms on both sides of each branch, soft caps, and a local and a global layer.
    Gemma2,
    /// With Gemma 2's layers, head norms, and a RoPE for each kind of layer.
    Gemma3,
    /// The same as the language model of a checkpoint that also sees images.
    Gemma3Multimodal,
    /// With packed projections, RoPE on half of each head, and a head of its own.
    Phi3,
    /// With learned positions and biases.
    Gpt2,
    /// With ReLU, and learned positions that start at the table's third row.
    Opt,
    /// With multipliers on the embeddings, the branches, attention and the logits.
    Granite,
    /// With Granite's multipliers, and stacked experts.
    GraniteMoe,
    /// With a shared MLP beside those experts.
    GraniteMoeShared,
    /// With the shared MLP alone, as the dense Granite 4 models are.
    GraniteMoeHybrid,
    /// With a layer that has no RoPE.
    SmolLm3,
    /// With YaRN, and queries that grow with their position.
    Ministral3,
    /// The same as the language model of a checkpoint that also sees images.
    Ministral3Multimodal,
    /// With experts that are stored one by one, in one of its layers.
    Qwen3Moe,
    /// With a short convolution in its first layer.
    Lfm2,
    /// With a gated delta net in its first layer, and gated attention in its second.
    Qwen3_5,
    /// The same as the language model of a checkpoint that also sees images.
    Qwen3_5Multimodal,
    /// With per-layer embeddings, wider global heads, and two more layers that share those caches.
    Gemma4,
    /// The same as the language model of a checkpoint that also sees images.
    Gemma4Multimodal,
}

impl Architecture {
    /// Every one of them.
    pub const ALL: &[Self] = &[
        Self::Llama,
        Self::Mistral,
        Self::Qwen2,
        Self::Qwen3,
        Self::Gemma,
        Self::Gemma2,
        Self::Gemma3,
        Self::Gemma3Multimodal,
        Self::Phi3,
        Self::Gpt2,
        Self::Opt,
        Self::Granite,
        Self::GraniteMoe,
        Self::GraniteMoeShared,
        Self::GraniteMoeHybrid,
        Self::SmolLm3,
        Self::Ministral3,
        Self::Ministral3Multimodal,
        Self::Qwen3Moe,
        Self::Lfm2,
        Self::Qwen3_5,
        Self::Qwen3_5Multimodal,
        Self::Gemma4,
        Self::Gemma4Multimodal,
    ];

    /// Its name in `config.json`.
    pub fn model_type(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Mistral => "mistral",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Gemma => "gemma",
            Self::Gemma2 => "gemma2",
            Self::Gemma3 => "gemma3_text",
            Self::Gemma3Multimodal => "gemma3",
            Self::Phi3 => "phi3",
            Self::Gpt2 => "gpt2",
            Self::Opt => "opt",
            Self::Granite => "granite",
            Self::GraniteMoe => "granitemoe",
            Self::GraniteMoeShared => "granitemoeshared",
            Self::GraniteMoeHybrid => "granitemoehybrid",
            Self::SmolLm3 => "smollm3",
            Self::Ministral3 => "ministral3",
            Self::Ministral3Multimodal => "mistral3",
            Self::Qwen3Moe => "qwen3_moe",
            Self::Lfm2 => "lfm2",
            Self::Qwen3_5 => "qwen3_5_text",
            Self::Qwen3_5Multimodal => "qwen3_5",
            Self::Gemma4 => "gemma4_text",
            Self::Gemma4Multimodal => "gemma4",
        }
    }

    /// Writes a checkpoint of the default [`TinyModel`]'s size, with its tokenizer, making the folder.
    pub fn write(self, folder: impl AsRef<Path>) {
        let base = self.base();
        base.write_with(&self.config(&base), &self.weights(&base), folder.as_ref());
    }

    /// Writes the folder that `ortq export` would, and returns the path of its `.onnx` file.
    pub fn write_onnx(self, folder: impl AsRef<Path>) -> PathBuf {
        exported(|checkpoint| self.write(checkpoint), folder.as_ref())
    }

    /// The language model of a multimodal checkpoint.
    fn text_model(self) -> Option<Self> {
        match self {
            Self::Gemma3Multimodal => Some(Self::Gemma3),
            Self::Ministral3Multimodal => Some(Self::Ministral3),
            Self::Qwen3_5Multimodal => Some(Self::Qwen3_5),
            Self::Gemma4Multimodal => Some(Self::Gemma4),
            _ => None,
        }
    }

    /// The nearest [`TinyModel`], whose config and weights are then changed.
    pub(crate) fn base(self) -> TinyModel {
        let text = self.text_model().unwrap_or(self);
        let family = match text {
            Self::Gemma | Self::Gemma2 | Self::Gemma3 => Family::Gemma,
            Self::Gpt2 => Family::Gpt2,
            _ => Family::Llama,
        };
        let tied = !matches!(self, Self::Mistral | Self::Phi3);
        let layers = if text == Self::Gemma4 { 4 } else { 2 };
        TinyModel { family, tied, layers, ..TinyModel::default() }
    }

    pub(crate) fn config(self, base: &TinyModel) -> Value {
        if let Some(text) = self.text_model() {
            return json!({"model_type": self.model_type(), "text_config": text.config(base)});
        }
        let head_size = base.head_size();
        let own = match self {
            Self::Mistral => json!({"sliding_window": WINDOW}),
            Self::Gemma2 => json!({"sliding_window": WINDOW, "query_pre_attn_scalar": head_size}),
            Self::Gemma3 => json!({
                "sliding_window": WINDOW,
                "sliding_window_pattern": 2,
                "query_pre_attn_scalar": head_size,
            }),
            Self::Phi3 => json!({"partial_rotary_factor": 0.5}),
            Self::Opt => json!({"ffn_dim": base.mlp_width()}),
            Self::Granite | Self::GraniteMoe | Self::GraniteMoeShared | Self::GraniteMoeHybrid => {
                experts::granite_config(self, base)
            }
            Self::SmolLm3 => json!({"no_rope_layers": [1, 0]}),
            Self::Qwen3Moe => experts::qwen_config(),
            Self::Lfm2 => hybrids::lfm2_config(),
            Self::Qwen3_5 => hybrids::qwen_config(),
            Self::Gemma4 => hybrids::gemma_config(base, WINDOW),
            _ => json!({}),
        };
        let mut config = base.config();
        config["model_type"] = self.model_type().into();
        config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        config
    }

    pub(crate) fn weights(self, base: &TinyModel) -> Weights {
        if self == Self::Opt {
            return opt(base);
        }
        if let Some(text) = self.text_model() {
            return self.with_vision(text.weights(base), base);
        }
        let mut maker = Maker::new(base.weights(), base.seed + 1);
        for layer in 0..base.layers {
            self.change_layer(&mut maker, base, &format!("model.layers.{layer}"));
        }
        match self {
            Self::GraniteMoe | Self::GraniteMoeShared | Self::GraniteMoeHybrid => {
                experts::granite(self, &mut maker, base)
            }
            Self::Qwen3Moe => experts::qwen(&mut maker, base),
            Self::Lfm2 => hybrids::lfm2(&mut maker, base),
            Self::Qwen3_5 => hybrids::qwen(&mut maker, base),
            Self::Gemma4 => hybrids::gemma(&mut maker, base),
            _ => {}
        }
        maker.weights
    }

    /// Under the names that each model was released with.
    fn with_vision(self, text: Weights, base: &TinyModel) -> Weights {
        let (body, vision) = match self {
            Self::Qwen3_5Multimodal => ("model.language_model.", "model.visual.merger.norm"),
            Self::Gemma4Multimodal => ("model.language_model.", "model.embed_vision.norm"),
            _ => ("language_model.model.", "vision_tower.vision_model.post_layernorm"),
        };
        let nested = |(name, tensor): (String, _)| (name.replacen("model.", body, 1), tensor);
        let mut maker = Maker::new(Weights(text.0.into_iter().map(nested).collect()), base.seed);
        maker.gain(vision, base.hidden, 1.0);
        maker.weights
    }

    fn change_layer(self, maker: &mut Maker, base: &TinyModel, layer: &str) {
        let name = |module: &str| format!("{layer}.{module}");
        let qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(name);
        if self == Self::Qwen2 {
            for module in &qkv {
                let outputs = maker.weights.0[&format!("{module}.weight")].0[0];
                maker.bias(module, outputs);
            }
        }
        if self == Self::Phi3 {
            stack(&mut maker.weights, &qkv, &name("self_attn.qkv_proj"));
            let gate_up = ["mlp.gate_proj", "mlp.up_proj"].map(name);
            stack(&mut maker.weights, &gate_up, &name("mlp.gate_up_proj"));
        }
        // Gemma's norms add one to their weight.
        let gain = if base.family == Family::Gemma { 0.0 } else { 1.0 };
        if matches!(self, Self::Gemma2 | Self::Gemma3 | Self::Gemma4) {
            for norm in ["pre_feedforward_layernorm", "post_feedforward_layernorm"] {
                maker.gain(&name(norm), base.hidden, gain);
            }
        }
        if matches!(self, Self::Qwen3 | Self::Qwen3Moe | Self::Gemma3) {
            for norm in ["self_attn.q_norm", "self_attn.k_norm"] {
                maker.gain(&name(norm), base.head_size(), gain);
            }
        }
    }
}

/// Replaces the matrices of `parts` with one that has all their rows.
fn stack(weights: &mut Weights, parts: &[String], packed: &str) {
    let (shapes, values): (Vec<_>, Vec<_>) =
        parts.iter().map(|part| weights.0.remove(&format!("{part}.weight")).unwrap()).unzip();
    let shape = vec![shapes.iter().map(|shape| shape[0]).sum(), shapes[0][1]];
    weights.0.insert(format!("{packed}.weight"), (shape, values.concat()));
}

fn opt(base: &TinyModel) -> Weights {
    let (hidden, wide) = (base.hidden, base.mlp_width());
    let mut maker = Maker::new(Weights::default(), base.seed);
    maker.table("model.decoder.embed_tokens", VOCABULARY, hidden);
    maker.table("model.decoder.embed_positions", base.context + 2, hidden);
    maker.layer_norm("model.decoder.final_layer_norm", hidden);
    for layer in 0..base.layers {
        let name = |module: &str| format!("model.decoder.layers.{layer}.{module}");
        maker.layer_norm(&name("self_attn_layer_norm"), hidden);
        maker.layer_norm(&name("final_layer_norm"), hidden);
        let attention = ["q", "k", "v", "out"].map(|role| format!("self_attn.{role}_proj"));
        let square = attention.iter().map(|module| (module.as_str(), hidden, hidden));
        for (module, outputs, inputs) in
            square.chain([("fc1", wide, hidden), ("fc2", hidden, wide)])
        {
            maker.matrix(&name(module), [outputs, inputs], inputs);
            maker.bias(&name(module), outputs);
        }
    }
    maker.weights
}
