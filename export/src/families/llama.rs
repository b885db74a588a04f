//! Llama, and the families that differ from it in a few points.

use ortq_folder::{Dimension, Fields, Result, Rope};

use super::common::{activation, heads, layer_count, local_layers, tied};
use crate::activation::Activation;
use crate::architecture::{Architecture, Outline};
use crate::layer::Layer;
use crate::layer::attention::{Attention, AttentionNames};
use crate::layer::dense::Dense;
use crate::linear::Modules;
use crate::names::Names;
use crate::norm::Norm;
use crate::rotary::QueryGrowth;

const NAMES: Names = Names {
    root: "model.",
    body: "model",
    tokens: "embed_tokens",
    layers: "layers",
    final_norm: "norm",
    mixer_norm: "input_layernorm",
    feed_forward_norm: "post_attention_layernorm",
    inputs_first: false,
};

pub(super) const ATTENTION: AttentionNames = AttentionNames {
    module: "self_attn",
    qkv: Modules {
        packed: "self_attn.qkv_proj",
        parts: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    },
    output: "self_attn.o_proj",
    head_norms: ["q_norm", "k_norm"],
};

/// What a family assumes where its config is silent.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub hidden: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: Option<usize>,
    pub head_size: Option<usize>,
    pub activation: (&'static str, Activation),
    pub epsilon: (&'static str, f64),
    pub norm_offset: f32,
    /// Reads the rotary parameters, given the head size.
    pub rope: fn(&Fields, usize) -> Result<Rope>,
    pub tied: bool,
}

pub(super) const LLAMA: Defaults = Defaults {
    vocabulary: 32_000,
    hidden: 4096,
    mlp_width: 11_008,
    layers: 32,
    heads: 32,
    key_heads: None,
    head_size: None,
    activation: ("hidden_act", Activation::Silu),
    epsilon: ("rms_norm_eps", 1e-6),
    norm_offset: 0.0,
    rope: |config, head_size| Rope::read(config, head_size, 10_000.0, false),
    tied: false,
};

/// RMS norms, rotary positions, grouped-query attention and a gated MLP. A variant of Llama reads
/// these, changes what differs, and lists its layers.
pub(super) struct Parts {
    pub outline: Outline,
    /// The number of layers.
    pub depth: usize,
    pub attention: Attention,
    pub mlp: Dense,
    rope: Rope,
}

impl Parts {
    pub fn read(config: &Fields, defaults: &Defaults) -> Result<Self> {
        let hidden = config.dimension(Dimension::Hidden, defaults.hidden)?;
        let queries = config.dimension(Dimension::Heads, defaults.heads)?;
        let keys = config.nullable(
            config.key(Dimension::KeyValueHeads),
            defaults.key_heads.unwrap_or(queries),
            Fields::optional_size,
        )?;
        let size = config
            .dimension(Dimension::HeadSize, defaults.head_size.unwrap_or(hidden / queries))?;
        let heads = heads(config, queries, keys.unwrap_or(queries), size)?;
        let epsilon = config.positive(defaults.epsilon.0, defaults.epsilon.1)? as f32;
        let norm = Norm::Rms { epsilon, offset: defaults.norm_offset };
        let vocabulary = config.dimension(Dimension::Vocabulary, defaults.vocabulary)?;
        Ok(Self {
            outline: Outline::new(NAMES, vocabulary, hidden, norm, tied(config, defaults.tied)?),
            depth: layer_count(config, defaults.layers)?,
            attention: Attention { rotary: Some(0), ..Attention::new(ATTENTION, heads) },
            mlp: Dense {
                input: Modules {
                    packed: "mlp.gate_up_proj",
                    parts: &["mlp.gate_proj", "mlp.up_proj"],
                },
                output: "mlp.down_proj",
                width: config.size("intermediate_size", defaults.mlp_width)?,
                gated: true,
                activation: activation(config, defaults.activation.0, defaults.activation.1)?,
                bias: false,
            },
            rope: (defaults.rope)(config, size)?,
        })
    }

    /// For the families that obey `attention_bias`.
    pub fn with_attention_bias(self, config: &Fields) -> Result<Self> {
        Ok(Self { attention: self.attention.biased(config.flag("attention_bias", false)?), ..self })
    }

    /// The model whose layer of each number is `layer`'s.
    pub fn with_layers(&self, layer: impl Fn(usize) -> Layer) -> Architecture {
        Architecture {
            outline: self.outline,
            rotaries: vec![self.attention.rotary_for(&self.rope)],
            layers: (0..self.depth).map(layer).collect(),
        }
    }

    /// The model whose layers are all alike.
    pub fn uniform(&self) -> Architecture {
        self.with_layers(|_| Layer::new(self.attention, self.mlp))
    }

    /// The model in which only the `local` layers keep to attention's window.
    pub fn with_local_layers(&self, local: &[bool]) -> Architecture {
        self.with_layers(|index| {
            let window = self.attention.window.filter(|_| local[index]);
            Layer::new(Attention { window, ..self.attention }, self.mlp)
        })
    }
}

/// The window of the families that have one unless their config turns it off.
pub(super) fn sliding_window(config: &Fields) -> Result<Option<usize>> {
    config.nullable("sliding_window", 4096, Fields::optional_size)
}

pub(super) fn llama(config: &Fields) -> Result<Architecture> {
    let mut parts = Parts::read(config, &LLAMA)?.with_attention_bias(config)?;
    parts.mlp.bias = config.flag("mlp_bias", false)?;
    Ok(parts.uniform())
}

pub(super) fn mistral(config: &Fields) -> Result<Architecture> {
    let mut parts =
        Parts::read(config, &Defaults { mlp_width: 14_336, key_heads: Some(8), ..LLAMA })?;
    parts.attention.window = sliding_window(config)?;
    // With `layer_types`, transformers takes the model for a Ministral.
    Ok(parts.with_local_layers(&local_layers(config, parts.depth, |_| true)?))
}

pub(super) fn ministral3(config: &Fields) -> Result<Architecture> {
    let defaults = Defaults {
        vocabulary: 131_072,
        mlp_width: 14_336,
        layers: 34,
        key_heads: Some(8),
        head_size: Some(128),
        epsilon: ("rms_norm_eps", 1e-5),
        ..LLAMA
    };
    let mut parts = Parts::read(config, &defaults)?;
    parts.attention.window = config.optional_size("sliding_window")?;
    let (rate, period) = Rope::query_growth(config)?;
    let mut model = parts.uniform();
    model.rotaries[0].query_growth = Some(QueryGrowth { rate: rate as f32, period });
    Ok(model)
}

pub(super) fn smollm3(config: &Fields) -> Result<Architecture> {
    let defaults = Defaults {
        vocabulary: 128_256,
        hidden: 2048,
        layers: 36,
        heads: 16,
        key_heads: Some(4),
        rope: |config, head_size| Rope::read(config, head_size, 2e6, false),
        tied: true,
        ..LLAMA
    };
    let mut parts = Parts::read(config, &defaults)?.with_attention_bias(config)?;
    parts.mlp.bias = config.flag("mlp_bias", false)?;
    // Despite its name, the list holds 1 for the layers that do have RoPE.
    let period = config.size("no_rope_layer_interval", 4)?;
    let has_rope = match config.get::<Vec<u8>>("no_rope_layers")? {
        None => (1..=parts.depth).map(|number| !number.is_multiple_of(period)).collect(),
        Some(listed) if listed.len() >= parts.depth => {
            listed.iter().map(|on| *on != 0).collect::<Vec<_>>()
        }
        Some(_) => {
            return Err(config.error("no_rope_layers", "lists fewer layers than the model has"));
        }
    };
    let (slides, window) =
        (config.flag("use_sliding_window", false)?, config.optional_size("sliding_window")?);
    let local = local_layers(config, parts.depth, |index| slides && !has_rope[index])?;
    Ok(parts.with_layers(|index| {
        let (rotary, window) = (has_rope[index].then_some(0), window.filter(|_| local[index]));
        Layer::new(Attention { rotary, window, ..parts.attention }, parts.mlp)
    }))
}

pub(super) fn phi3(config: &Fields) -> Result<Architecture> {
    let defaults = Defaults {
        vocabulary: 32_064,
        hidden: 3072,
        mlp_width: 8192,
        epsilon: ("rms_norm_eps", 1e-5),
        rope: |config, head_size| Rope::read(config, head_size, 10_000.0, true),
        ..LLAMA
    };
    let mut parts = Parts::read(config, &defaults)?;
    parts.attention.names.qkv.parts = &[];
    parts.mlp.input.parts = &[];
    parts.attention.window = config.optional_size("sliding_window")?;
    Ok(parts.uniform())
}
