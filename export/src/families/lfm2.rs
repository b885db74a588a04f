//! LFM2: short convolutions in most layers, and attention in the rest.

use ortq_folder::{Fields, Result, Rope};

use super::common::{layer_kinds, taps};
use super::llama::{Defaults, LLAMA, Parts};
use crate::activation::Activation;
use crate::architecture::Architecture;
use crate::layer::Layer;
use crate::layer::convolution::ShortConvolution;
use crate::layer::dense::Dense;
use crate::linear::Modules;

const LFM2: Defaults = Defaults {
    vocabulary: 65_536,
    hidden: 2560,
    mlp_width: 12_288,
    key_heads: Some(8),
    epsilon: ("norm_eps", 1e-5),
    rope: |config, head_size| Rope::read(config, head_size, 1e6, false),
    tied: true,
    ..LLAMA
};

pub(super) fn lfm2(config: &Fields) -> Result<Architecture> {
    let mut parts = Parts::read(config, &LFM2)?;
    let (outline, attention) = (&mut parts.outline, &mut parts.attention);
    outline.tied = config.flag("tie_embedding", outline.tied)?;
    outline.names.mixer_norm = "operator_norm";
    outline.names.feed_forward_norm = "ffn_norm";
    outline.names.final_norm = "embedding_norm";
    attention.names.output = "self_attn.out_proj";
    attention.names.head_norms = ["q_layernorm", "k_layernorm"];
    attention.head_norm = Some(outline.norm);
    let mlp = Dense {
        input: Modules {
            packed: "feed_forward.w1_w3",
            parts: &["feed_forward.w1", "feed_forward.w3"],
        },
        output: "feed_forward.w2",
        width: mlp_width(config, parts.mlp.width)?,
        activation: Activation::Silu,
        ..parts.mlp
    };
    let convolution = ShortConvolution {
        taps: taps(config, "conv_L_cache", 3)?,
        bias: config.flag("conv_bias", false)?,
    };
    let attending: Option<Vec<usize>> = config.get("full_attn_idxs")?;
    let by_list = |index| attending.as_ref().is_some_and(|listed| !listed.contains(&index));
    let convolves = layer_kinds(config, parts.depth, &["conv"], by_list)?;
    Ok(parts.with_layers(|index| match convolves[index] {
        true => Layer::new(convolution, mlp),
        false => Layer::new(parts.attention, mlp),
    }))
}

/// The config gives the width of an ungated MLP of the same size, as Meta's first Llama code did.
fn mlp_width(config: &Fields, intermediate_size: usize) -> Result<usize> {
    const MULTIPLIER: &str = "block_ffn_dim_multiplier";
    let given = config.size("block_ff_dim", intermediate_size)?;
    if !config.flag("block_auto_adjust_ff_dim", true)? {
        return Ok(given);
    }
    let gated = 2 * given / 3;
    let width = match config.nullable(MULTIPLIER, 1.0, Fields::optional_positive)? {
        Some(factor) => ((factor * gated as f64) as u32 as usize)
            .next_multiple_of(config.size("block_multiple_of", 256)?),
        None => gated,
    };
    if width == 0 { Err(config.error(MULTIPLIER, "leaves the MLP no channels")) } else { Ok(width) }
}
