//! Gemma 1, 2 and 3.

use ortq_folder::{Fields, Result, Rope};

use super::common::local_layers;
use super::llama::{Defaults, LLAMA, Parts, sliding_window};
use crate::activation::Activation;
use crate::architecture::{Architecture, Outline, Placement};
use crate::layer::Layer;
use crate::layer::attention::Attention;

const GEMMA: Defaults = Defaults {
    vocabulary: 256_000,
    hidden: 3072,
    mlp_width: 24_576,
    layers: 28,
    heads: 16,
    key_heads: Some(16),
    head_size: Some(256),
    activation: ("hidden_act", Activation::GeluTanh),
    norm_offset: 1.0,
    tied: true,
    ..LLAMA
};

pub(super) const GEMMA2: Defaults = Defaults {
    hidden: 2304,
    mlp_width: 9216,
    layers: 26,
    heads: 8,
    key_heads: Some(4),
    activation: ("hidden_activation", Activation::GeluTanh),
    ..GEMMA
};

fn scaled_embedding(config: &Fields, defaults: &Defaults) -> Result<Parts> {
    config.refuse(&["use_bidirectional_attention"])?;
    with_scaled_table(config, defaults)
}

pub(super) fn with_scaled_table(config: &Fields, defaults: &Defaults) -> Result<Parts> {
    let mut parts = Parts::read(config, defaults)?.with_attention_bias(config)?;
    parts.outline.embedding_scale = Some((parts.outline.hidden as f32).sqrt());
    Ok(parts)
}

pub(super) fn put_norms_around_branches(outline: &mut Outline) {
    outline.names.feed_forward_norm = "pre_feedforward_layernorm";
    outline.placement = Placement::Around {
        after_mixer: "post_attention_layernorm",
        after_feed_forward: "post_feedforward_layernorm",
    };
}

/// Norms on both sides of each branch, and local layers with a global one after every `period - 1` of them.
fn alternating(config: &Fields, defaults: &Defaults, period: usize) -> Result<(Parts, Vec<bool>)> {
    let mut parts = scaled_embedding(config, defaults)?;
    put_norms_around_branches(&mut parts.outline);
    parts.attention.window = sliding_window(config)?;
    parts.attention.scale = config.positive("query_pre_attn_scalar", 256.0)?.sqrt().recip() as f32;
    let local = local_layers(config, parts.depth, |index| !(index + 1).is_multiple_of(period))?;
    Ok((parts, local))
}

pub(super) fn gemma(config: &Fields) -> Result<Architecture> {
    let mut parts = scaled_embedding(config, &GEMMA)?;
    // The released configs say this and mean the approximation, as transformers knows.
    if config.get::<String>("hidden_act")?.as_deref() == Some("gelu") {
        parts.mlp.activation = Activation::GeluTanh;
    }
    Ok(parts.uniform())
}

pub(super) fn gemma2(config: &Fields) -> Result<Architecture> {
    let (mut parts, local) = alternating(config, &GEMMA2, 2)?;
    let cap = |field, default| config.nullable(field, default, Fields::optional_positive);
    parts.attention.cap = cap("attn_logit_softcapping", 50.0)?.map(|cap| cap as f32);
    parts.outline.logit_cap = cap("final_logit_softcapping", 30.0)?.map(|cap| cap as f32);
    Ok(parts.with_local_layers(&local))
}

pub(super) fn gemma3_text(config: &Fields) -> Result<Architecture> {
    let mut model = gemma3(config)?;
    model.outline.logit_cap =
        config.optional_positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(model)
}

/// As the language model of the multimodal class, which never caps its logits.
pub(super) fn gemma3(config: &Fields) -> Result<Architecture> {
    let rope = |config: &Fields, head_size| Rope::read_global(config, head_size, 1_000_000.0);
    let defaults = Defaults { vocabulary: 262_208, rope, ..GEMMA2 };
    let (mut parts, local) =
        alternating(config, &defaults, config.size("sliding_window_pattern", 6)?)?;
    parts.attention.head_norm = Some(parts.outline.norm);
    let global_attention = Attention { window: None, ..parts.attention };
    let local_attention = Attention { rotary: Some(1), ..parts.attention };
    let mut model = parts.with_layers(|index| {
        Layer::new(if local[index] { local_attention } else { global_attention }, parts.mlp)
    });
    let local_rope = Rope::read_local(config, local_attention.heads.size, 10_000.0)?;
    model.rotaries.push(local_attention.rotary_for(&local_rope));
    Ok(model)
}
