//! GPT-2.

use ortq_folder::{Dimension, Fields, Result};

use super::common::{activation, layer_count, tied, ungrouped_heads};
use super::llama;
use crate::activation::Activation;
use crate::architecture::{Architecture, LearnedPositions, Outline};
use crate::layer::Layer;
use crate::layer::attention::{Attention, AttentionNames};
use crate::layer::dense::Dense;
use crate::linear::Modules;
use crate::names::Names;
use crate::norm::Norm;

const NAMES: Names = Names {
    root: "transformer.",
    body: "transformer",
    tokens: "wte",
    layers: "h",
    final_norm: "ln_f",
    mixer_norm: "ln_1",
    feed_forward_norm: "ln_2",
    inputs_first: true,
};

const ATTENTION: AttentionNames = AttentionNames {
    module: "attn",
    qkv: Modules { packed: "attn.c_attn", parts: &[] },
    output: "attn.c_proj",
    ..llama::ATTENTION
};

pub(super) fn gpt2(config: &Fields) -> Result<Architecture> {
    config.refuse(&["pruned_heads"])?;
    let hidden = config.dimension(Dimension::Hidden, 768)?;
    let attention = Attention::new(ATTENTION, ungrouped_heads(config, hidden, 12)?).biased(true);
    let mlp = Dense {
        input: Modules { packed: "mlp.c_fc", parts: &[] },
        output: "mlp.c_proj",
        width: config.size("n_inner", 4 * hidden)?,
        gated: false,
        activation: activation(config, "activation_function", Activation::GeluTanh)?,
        bias: true,
    };
    let scale = if config.flag("scale_attn_weights", true)? { attention.scale } else { 1.0 };
    let by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let layer = |depth| {
        let scale = if by_depth { scale / depth as f32 } else { scale };
        Layer::new(Attention { scale, ..attention }, mlp)
    };
    let layers = (1..=layer_count(config, 12)?).map(layer).collect();

    let epsilon = config.positive("layer_norm_epsilon", 1e-5)? as f32;
    let norm = Norm::Layer { epsilon, affine: true };
    let vocabulary = config.dimension(Dimension::Vocabulary, 50_257)?;
    let count = config.dimension(Dimension::Context, 1024)?;
    let outline = Outline {
        learned_positions: Some(LearnedPositions { name: "wpe", count, offset: 0 }),
        ..Outline::new(NAMES, vocabulary, hidden, norm, tied(config, true)?)
    };
    Ok(Architecture { outline, rotaries: Vec::new(), layers })
}
