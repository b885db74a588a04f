//! Qwen 2, 3 and 3.5.

use ortq_folder::{Fields, Result, Rope};

use super::common::{experts_chosen, layer_kinds, local_layers, taps};
use super::llama::{Defaults, LLAMA, Parts, sliding_window};
use crate::activation::Activation;
use crate::architecture::Architecture;
use crate::layer::Layer;
use crate::layer::delta_net::DeltaNet;
use crate::layer::experts::{ExpertNames, Experts};
use crate::norm::Norm;

const QWEN: Defaults =
    Defaults { vocabulary: 151_936, mlp_width: 22_016, key_heads: Some(32), ..LLAMA };

const EXPERTS: ExpertNames = ExpertNames {
    router: &["mlp.gate.weight"],
    experts: "mlp.experts",
    stacked_inputs: &["mlp.experts.gate_up_proj"],
    stacked_outputs: &["mlp.experts.down_proj"],
};

fn with_head_norms(config: &Fields, defaults: &Defaults) -> Result<Parts> {
    let mut parts = Parts::read(config, defaults)?.with_attention_bias(config)?;
    parts.attention.head_norm = Some(parts.outline.norm);
    Ok(parts)
}

fn window(config: &Fields) -> Result<Option<usize>> {
    config.skip("sliding_window");
    if config.flag("use_sliding_window", false)? { sliding_window(config) } else { Ok(None) }
}

fn dense_layers(config: &Fields, mut parts: Parts) -> Result<Architecture> {
    parts.attention.window = window(config)?;
    let first_local: i64 = config.get("max_window_layers")?.unwrap_or(28);
    let local = local_layers(config, parts.depth, |index| index as i64 >= first_local)?;
    Ok(parts.with_local_layers(&local))
}

pub(super) fn qwen2(config: &Fields) -> Result<Architecture> {
    let mut parts = Parts::read(config, &QWEN)?;
    parts.attention.qkv_bias = true;
    dense_layers(config, parts)
}

pub(super) fn qwen3(config: &Fields) -> Result<Architecture> {
    dense_layers(config, with_head_norms(config, &Defaults { head_size: Some(128), ..QWEN })?)
}

pub(super) fn qwen3_moe(config: &Fields) -> Result<Architecture> {
    let defaults =
        Defaults { hidden: 2048, mlp_width: 6144, layers: 24, key_heads: Some(4), ..QWEN };
    let mut parts = with_head_norms(config, &defaults)?;
    parts.attention.window = window(config)?;
    // transformers 5 saves the count under the second name.
    let count =
        config.size_or_zero("num_experts", config.size_or_zero("num_local_experts", 128)?)?;
    if count == 0 {
        return Ok(parts.uniform());
    }
    let experts = Experts {
        names: EXPERTS,
        count,
        chosen: experts_chosen(config, "num_experts_per_tok", Some(8), count)?,
        width: config.size("moe_intermediate_size", 768)?,
        activation: parts.mlp.activation,
        renormalized: config.flag("norm_topk_prob", false)?,
        shared: None,
    };
    let period = config.size("decoder_sparse_step", 1)?;
    let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    Ok(parts.with_layers(|index| {
        match (index + 1).is_multiple_of(period) && !dense.contains(&index) {
            true => Layer::new(parts.attention, experts),
            false => Layer::new(parts.attention, parts.mlp),
        }
    }))
}

/// Its RoPE has three axes for images, which all count a text's tokens alike.
pub(super) fn qwen3_5(config: &Fields) -> Result<Architecture> {
    let defaults = Defaults {
        vocabulary: 248_320,
        mlp_width: 12_288,
        heads: 16,
        key_heads: Some(4),
        head_size: Some(256),
        norm_offset: 1.0,
        rope: |config, head_size| Rope::read(config, head_size, 10_000.0, true),
        ..LLAMA
    };
    let mut parts = with_head_norms(config, &defaults)?;
    parts.attention.gated = true;
    // It follows the convolutions too, whose operator has no other.
    if !matches!(parts.mlp.activation, Activation::Silu) {
        return Err(config.unsupported("hidden_act"));
    }
    let delta_net = DeltaNet {
        key_heads: config.size("linear_num_key_heads", 16)?,
        key_size: config.size("linear_key_head_dim", 128)?,
        value_heads: config.size("linear_num_value_heads", 32)?,
        value_size: config.size("linear_value_head_dim", 128)?,
        taps: taps(config, "linear_conv_kernel_dim", 4)?,
        norm: Norm::Rms { epsilon: parts.outline.norm.epsilon(), offset: 0.0 },
    };
    if !delta_net.value_heads.is_multiple_of(delta_net.key_heads) {
        return Err(
            config.error("linear_num_value_heads", "is not a multiple of `linear_num_key_heads`")
        );
    }
    let period = config.size("full_attention_interval", 4)?;
    let is_linear = layer_kinds(config, parts.depth, &["linear_attention"], |index| {
        !(index + 1).is_multiple_of(period)
    })?;
    Ok(parts.with_layers(|index| match is_linear[index] {
        true => Layer::new(delta_net, parts.mlp),
        false => Layer::new(parts.attention, parts.mlp),
    }))
}
