//! OPT.

use ortq_folder::{Dimension, Fields, Result};

use super::common::{activation, layer_count, tied, ungrouped_heads};
use super::llama;
use crate::activation::Activation;
use crate::architecture::{Architecture, LearnedPositions, Outline, Placement};
use crate::layer::Layer;
use crate::layer::attention::{Attention, AttentionNames};
use crate::layer::dense::Dense;
use crate::linear::Modules;
use crate::names::Names;
use crate::norm::Norm;

const NAMES: Names = Names {
    root: "model.",
    body: "model.decoder",
    tokens: "embed_tokens",
    layers: "layers",
    final_norm: "final_layer_norm",
    mixer_norm: "self_attn_layer_norm",
    feed_forward_norm: "final_layer_norm",
    inputs_first: false,
};

const ATTENTION: AttentionNames =
    AttentionNames { output: "self_attn.out_proj", ..llama::ATTENTION };

pub(super) fn opt(config: &Fields) -> Result<Architecture> {
    let hidden = config.dimension(Dimension::Hidden, 768)?;
    let bias = config.flag("enable_bias", true)?;
    let attention = Attention::new(ATTENTION, ungrouped_heads(config, hidden, 12)?).biased(bias);
    let mlp = Dense {
        input: Modules { packed: "fc1", parts: &[] },
        output: "fc2",
        width: config.size("ffn_dim", 3072)?,
        gated: false,
        activation: activation(config, "activation_function", Activation::Relu)?,
        bias,
    };
    let layers = (0..layer_count(config, 12)?).map(|_| Layer::new(attention, mlp)).collect();

    let affine = config.flag("layer_norm_elementwise_affine", true)?;
    let norm = Norm::Layer { epsilon: 1e-5, affine };
    let norm_first = config.flag("do_layer_norm_before", true)?;
    let vocabulary = config.dimension(Dimension::Vocabulary, 50_272)?;
    let count = config.dimension(Dimension::Context, 2048)?;
    let outline = Outline {
        narrow_embedding: config
            .optional_size("word_embed_proj_dim")?
            .filter(|&width| width != hidden),
        learned_positions: Some(LearnedPositions { name: "embed_positions", count, offset: 2 }),
        placement: if norm_first { Placement::Before } else { Placement::After },
        final_norm: norm_first && !config.flag("_remove_final_layer_norm", false)?,
        ..Outline::new(NAMES, vocabulary, hidden, norm, tied(config, true)?)
    };
    Ok(Architecture { outline, rotaries: Vec::new(), layers })
}
