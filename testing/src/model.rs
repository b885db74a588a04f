//! A tiny checkpoint whose size and quirks a test chooses.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::tokenizer::{self, END_OF_TEXT, END_OF_TURN, VOCABULARY};
use crate::weights::{Maker, Weights};

const OUTLIER_FACTOR: f32 = 1000.0;

/// The kinds of [`TinyModel`]. [`Architecture`](crate::Architecture) has every kind that can be exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// RMS norms, rotary positions, grouped-query attention and a gated MLP.
    Llama,
    /// As Llama, with a scaled token table and norms whose gain is one plus their weight.
    Gemma,
    /// Layer norms, learned positions, biases and a plain MLP.
    Gpt2,
}

/// A decoder with random weights and a byte-level tokenizer: one token a byte, and three special ones.
#[derive(Clone, Copy, Debug)]
pub struct TinyModel {
    /// What its layers are made of.
    pub family: Family,
    /// How many there are.
    pub layers: usize,
    /// The width of the residual stream, a multiple of 32. There are four heads, and the MLP is
    /// twice as wide.
    pub hidden: usize,
    /// The most tokens that it can read.
    pub context: usize,
    /// Whether the head shares the token table.
    pub tied: bool,
    /// Plants outliers: makes a few input channels of the last layer's last projection a thousand
    /// times larger than the rest, and their weights as much smaller.
    pub spikes: bool,
    /// Whether the tokenizer has a ChatML template.
    pub chat_template: bool,
    /// Decides the weights.
    pub seed: u64,
}

impl Default for TinyModel {
    fn default() -> Self {
        Self {
            family: Family::Llama,
            layers: 2,
            hidden: 64,
            context: 2048,
            tied: true,
            spikes: false,
            chat_template: true,
            seed: 0,
        }
    }
}

impl TinyModel {
    const HEADS: usize = 4;

    /// Writes a safetensors checkpoint with its config and tokenizer, making the folder.
    pub fn write(&self, folder: impl AsRef<Path>) {
        self.write_with(&self.config(), &self.weights(), folder.as_ref());
    }

    pub(crate) fn write_with(&self, config: &Value, weights: &Weights, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        write_json(folder, "config.json", config);
        write_json(
            folder,
            "generation_config.json",
            &json!({"eos_token_id": [END_OF_TURN, END_OF_TEXT]}),
        );
        write_json(folder, "tokenizer.json", &tokenizer::definition());
        write_json(folder, "tokenizer_config.json", &tokenizer::config(self.chat_template));
        weights.write(&folder.join("model.safetensors"));
    }

    /// Writes the folder that `ortq export` would, and returns the path of its `.onnx` file.
    pub fn write_onnx(&self, folder: impl AsRef<Path>) -> PathBuf {
        exported(|checkpoint| self.write(checkpoint), folder.as_ref())
    }

    /// The contents of its `config.json`.
    pub fn config(&self) -> Value {
        let mut config = match self.family {
            Family::Gpt2 => json!({
                "model_type": "gpt2",
                "n_embd": self.hidden,
                "n_inner": self.mlp_width(),
                "n_head": Self::HEADS,
                "n_layer": self.layers,
                "n_positions": self.context,
            }),
            Family::Llama | Family::Gemma => json!({
                "model_type": if self.family == Family::Llama { "llama" } else { "gemma" },
                "hidden_size": self.hidden,
                "intermediate_size": self.mlp_width(),
                "num_attention_heads": Self::HEADS,
                "num_key_value_heads": Self::HEADS / 2,
                "head_dim": self.head_size(),
                "num_hidden_layers": self.layers,
                "max_position_embeddings": self.context,
            }),
        };
        config["vocab_size"] = json!(VOCABULARY);
        config["tie_word_embeddings"] = json!(self.tied);
        config["bos_token_id"] = json!(END_OF_TEXT);
        config["eos_token_id"] = json!(END_OF_TEXT);
        config
    }

    pub(crate) fn head_size(&self) -> usize {
        self.hidden / Self::HEADS
    }

    pub(crate) fn mlp_width(&self) -> usize {
        2 * self.hidden
    }

    /// The tensors of its checkpoint, for a test to change before writing them.
    pub fn weights(&self) -> Weights {
        let mut maker = Maker::new(Weights::default(), self.seed);
        match self.family {
            Family::Llama => self.gated(&mut maker, 1.0),
            Family::Gemma => self.gated(&mut maker, 0.0),
            Family::Gpt2 => self.gpt2(&mut maker),
        }
        if !self.tied {
            maker.table("lm_head", VOCABULARY, self.hidden);
        }
        maker.weights
    }

    fn gated(&self, maker: &mut Maker, gain: f32) {
        let (hidden, wide) = (self.hidden, self.mlp_width());
        maker.table("model.embed_tokens", VOCABULARY, hidden);
        if self.family == Family::Gemma {
            // Gemma scales the table up on the way in, where it would drown what the layers add.
            let (_, table) = maker.weights.0.get_mut("model.embed_tokens.weight").unwrap();
            table.iter_mut().for_each(|value| *value /= 4.0);
        }
        maker.gain("model.norm", hidden, if self.family == Family::Gemma { 3.0 } else { gain });
        for layer in 0..self.layers {
            let name = |module: &str| format!("model.layers.{layer}.{module}");
            maker.gain(&name("input_layernorm"), hidden, gain);
            maker.gain(&name("post_attention_layernorm"), hidden, gain);
            for (module, outputs, inputs) in [
                ("self_attn.q_proj", hidden, hidden),
                ("self_attn.k_proj", hidden / 2, hidden),
                ("self_attn.v_proj", hidden / 2, hidden),
                ("self_attn.o_proj", hidden, hidden),
                ("mlp.gate_proj", wide, hidden),
                ("mlp.up_proj", wide, hidden),
                ("mlp.down_proj", hidden, wide),
            ] {
                maker.matrix(&name(module), [outputs, inputs], inputs);
            }
            if self.spikes && layer + 1 == self.layers {
                maker.weights.scale_channels(&name("mlp.up_proj.weight"), 0, OUTLIER_FACTOR);
                maker.weights.scale_channels(
                    &name("mlp.down_proj.weight"),
                    1,
                    OUTLIER_FACTOR.recip(),
                );
            }
        }
    }

    fn gpt2(&self, maker: &mut Maker) {
        let (hidden, wide) = (self.hidden, self.mlp_width());
        maker.table("transformer.wte", VOCABULARY, hidden);
        maker.table("transformer.wpe", self.context, hidden);
        maker.layer_norm("transformer.ln_f", hidden);
        for layer in 0..self.layers {
            let name = |module: &str| format!("transformer.h.{layer}.{module}");
            for norm in ["ln_1", "ln_2"] {
                maker.layer_norm(&name(norm), hidden);
            }
            for (module, inputs, outputs) in [
                ("attn.c_attn", hidden, 3 * hidden),
                ("attn.c_proj", hidden, hidden),
                ("mlp.c_fc", hidden, wide),
                ("mlp.c_proj", wide, hidden),
            ] {
                maker.matrix(&name(module), [inputs, outputs], inputs);
                maker.bias(&name(module), outputs);
            }
            if self.spikes && layer + 1 == self.layers {
                maker.weights.scale_channels(&name("mlp.c_fc.weight"), 1, OUTLIER_FACTOR);
                maker.weights.scale_channels(&name("mlp.c_proj.weight"), 0, OUTLIER_FACTOR.recip());
            }
        }
    }
}

/// Exports the checkpoint that `write` makes into `folder`.
pub(crate) fn exported(write: impl Fn(&Path), folder: &Path) -> PathBuf {
    let checkpoint = folder.join("checkpoint");
    write(&checkpoint);
    let model = ortq_export::export(&checkpoint).unwrap();
    let path = ortq_export::write_folder(&checkpoint, &model, folder).unwrap();
    fs::remove_dir_all(checkpoint).unwrap();
    path
}

pub(crate) fn write_json(folder: &Path, name: &str, value: &Value) {
    fs::write(folder.join(name), value.to_string()).unwrap();
}
