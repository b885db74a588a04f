//! Gemma 4: Gemma 3's layers, with heads that differ by layer, caches that layers share, per-layer
//! embeddings, and in the largest model experts.

use ortq_folder::{Fields, Result, Rope};

use super::common::{experts_chosen, heads, local_layers};
use super::gemma::{GEMMA2, put_norms_around_branches, with_scaled_table};
use super::llama::{Defaults, Parts};
use crate::architecture::Architecture;
use crate::heads::Heads;
use crate::layer::Layer;
use crate::layer::attention::{Attention, Keys};
use crate::layer::dense::Dense;
use crate::layer::experts::{ExpertNames, Experts};
use crate::layer::gemma_experts::{NormedDense, NormedExperts};
use crate::linear::Modules;
use crate::per_layer::PerLayerEmbeddings;

const GEMMA4: Defaults = Defaults {
    vocabulary: 262_144,
    layers: 30,
    norm_offset: 0.0,
    rope: |config, head_size| Rope::read_local(config, head_size, 10_000.0),
    ..GEMMA2
};

const EXPERTS: ExpertNames = ExpertNames {
    router: &["router.proj.weight"],
    experts: "experts",
    stacked_inputs: &["experts.gate_up_proj"],
    stacked_outputs: &["experts.down_proj"],
};

const QUERIES: Modules = Modules { packed: "self_attn.q_proj", parts: &[] };
const QUERIES_AND_KEYS: Modules =
    Modules { packed: "self_attn.qk_proj", parts: &["self_attn.q_proj", "self_attn.k_proj"] };
pub(super) const OVERRIDES: &str = "per_layer_config";
const SHARING: &str = "num_kv_shared_layers";

pub(super) fn gemma4(config: &Fields) -> Result<Architecture> {
    let parts = parts(config)?;
    let mut is_local = local_layers(config, parts.depth, |index| !(index + 1).is_multiple_of(6))?;
    // As transformers does, whatever the config says.
    is_local[parts.depth - 1] = false;
    let (local, global) = (parts.attention, global_attention(config, &parts, &is_local)?);
    let donors = donors(config, &is_local)?;
    let widens = config.flag("use_double_wide_mlp", false)?;
    let (experts, norm) = (experts(config, parts.mlp)?, parts.outline.norm);

    let mut model = parts.with_layers(|index| {
        let (mut attention, mut mlp) = (if is_local[index] { local } else { global }, parts.mlp);
        if let Some(donor) = donors[index] {
            (attention.keys, attention.names.qkv) = (Keys::SharedWith(donor), QUERIES);
            mlp.width *= if widens { 2 } else { 1 };
        }
        let Some(experts) = experts else { return Layer::new(attention, mlp) };
        Layer {
            beside: Some(Box::new(NormedExperts { experts, norm })),
            ..Layer::new(attention, NormedDense { mlp, norm })
        }
    });
    model.rotaries.push(global.rotary_for(&Rope::read_global(config, global.heads.size, 1e6)?));
    Ok(model)
}

/// With the attention of the local layers.
fn parts(config: &Fields) -> Result<Parts> {
    // With "vision", only an image's tokens see ahead.
    if config.get::<String>("use_bidirectional_attention")?.is_some_and(|of| of != "vision") {
        return Err(config.unsupported("use_bidirectional_attention"));
    }
    let mut parts = with_scaled_table(config, &GEMMA4)?;
    let (outline, attention) = (&mut parts.outline, &mut parts.attention);
    put_norms_around_branches(outline);
    outline.logit_cap = config.optional_positive("final_logit_softcapping")?.map(|cap| cap as f32);
    outline.layer_scale = Some("layer_scalar");
    let width = config.nullable("hidden_size_per_layer_input", 256, |config, field| {
        config.size_or_zero(field, 0).map(Some)
    })?;
    if let Some(width @ 1..) = width {
        let vocabulary = config.size("vocab_size_per_layer_input", 262_144)?;
        outline.per_layer =
            Some(PerLayerEmbeddings { vocabulary, width, activation: parts.mlp.activation });
    }
    attention.scale = 1.0;
    attention.window = Some(config.size("sliding_window", 512)?);
    attention.head_norm = Some(outline.norm);
    attention.value_norm = Some(outline.norm.without_weight());
    Ok(parts)
}

fn global_attention(config: &Fields, parts: &Parts, is_local: &[bool]) -> Result<Attention> {
    let mut global = Attention { window: None, rotary: Some(1), ..parts.attention };
    let Heads { queries, mut keys, .. } = global.heads;
    if config.flag("attention_k_eq_v", false)? {
        (global.keys, global.names.qkv) = (Keys::AlsoValues, QUERIES_AND_KEYS);
        keys = config.size("num_global_key_value_heads", keys)?;
    }
    let (keys, size) = match config.has(OVERRIDES) {
        true => listed_global_heads(config, global.heads, is_local)?,
        false => (keys, config.size("global_head_dim", 512)?),
    };
    Ok(Attention { heads: heads(config, queries, keys, size)?, ..global })
}

/// The key-value heads and head size of the global layers, as transformers 5 lists them by layer.
fn listed_global_heads(config: &Fields, local: Heads, is_local: &[bool]) -> Result<(usize, usize)> {
    const KEYS: [&str; 2] = ["num_key_value_heads", "head_dim"];
    let local = (local.keys, local.size);
    let mut by_layer = vec![local; is_local.len()];
    if let Some(listed) = config.section(OVERRIDES)? {
        for number in listed.keys() {
            let heads = number.parse().ok().and_then(|index: usize| by_layer.get_mut(index));
            let (Some(heads), Some(own)) = (heads, listed.section(number)?) else {
                return Err(listed.error(number, "is not a layer's number with its settings"));
            };
            if let Some(other) = own.keys().find(|key| !KEYS.contains(key)) {
                return Err(own.unsupported(other));
            }
            *heads = (own.size(KEYS[0], local.0)?, own.size(KEYS[1], local.1)?);
        }
    }
    let global = by_layer.last().copied().unwrap_or(local);
    let fits = |(heads, is_local): (&_, &bool)| *heads == if *is_local { local } else { global };
    match by_layer.iter().zip(is_local).all(fits) {
        true => Ok(global),
        false => Err(config.error(OVERRIDES, "must change all global layers alike, and no others")),
    }
}

/// For each of the last layers, the one whose cache it reads: the latest of its kind that has one.
fn donors(config: &Fields, is_local: &[bool]) -> Result<Vec<Option<usize>>> {
    let owners = is_local.len().saturating_sub(config.size_or_zero(SHARING, 0)?);
    let donor =
        |index: usize| match is_local[..owners].iter().rposition(|kind| *kind == is_local[index]) {
            _ if index < owners => Ok(None),
            None => Err(config
                .error(SHARING, format!("leaves layer {index} no cache of its kind to share"))),
            donor => Ok(donor),
        };
    (0..is_local.len()).map(donor).collect()
}

fn experts(config: &Fields, mlp: Dense) -> Result<Option<Experts>> {
    if !config.flag("enable_moe_block", false)? {
        return Ok(None);
    }
    let required =
        |field| config.optional_size(field)?.ok_or_else(|| config.error(field, "is missing"));
    let count = required("num_experts")?;
    Ok(Some(Experts {
        names: EXPERTS,
        count,
        chosen: experts_chosen(config, "top_k_experts", None, count)?,
        width: required("moe_intermediate_size")?,
        activation: mlp.activation,
        renormalized: true,
        shared: None,
    }))
}
