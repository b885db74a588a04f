//! One short description for each family of models, which says from its config what it is made of.
//!
//! Defaults are those of the matching configuration class in transformers.

pub(crate) mod common;
mod gemma;
mod gemma4;
mod gpt2;
mod granite;
mod lfm2;
mod llama;
mod opt;
mod qwen;

use std::collections::BTreeSet;

use ortq_folder::{Config, Fields, Multimodal};

use crate::architecture::Architecture;
use crate::error::{Error, Result};

type Description = fn(&Fields) -> ortq_folder::Result<Architecture>;

/// By `model_type`. A multimodal type that is not listed has the description of its language model.
const FAMILIES: &[(&str, Description)] = &[
    ("gemma", gemma::gemma),
    ("gemma2", gemma::gemma2),
    ("gemma3", gemma::gemma3),
    ("gemma3_text", gemma::gemma3_text),
    ("gemma4_text", gemma4::gemma4),
    ("gpt2", gpt2::gpt2),
    ("granite", granite::granite),
    ("granitemoe", granite::moe),
    ("granitemoehybrid", granite::moe_hybrid),
    ("granitemoeshared", granite::moe_shared),
    ("lfm2", lfm2::lfm2),
    ("llama", llama::llama),
    ("ministral3", llama::ministral3),
    ("mistral", llama::mistral),
    ("opt", opt::opt),
    ("phi3", llama::phi3),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_5_text", qwen::qwen3_5),
    ("qwen3_moe", qwen::qwen3_moe),
    ("smollm3", llama::smollm3),
];

/// Fields that change the maths of some decoder. Where a family's description does not read one,
/// transformers does not either, but the config's author may have meant it: the user is told.
const MATHS_FIELDS: [&str; 25] = [
    "alibi",
    "attention_bias",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "blocksparse_block_size",
    "clip_qkv",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "layer_types",
    "lm_head_bias",
    "mlp_bias",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
    "parallel_attn",
    "pruned_heads",
    "query_pre_attn_scalar",
    "rope_interleaved",
    "rope_parameters",
    "rope_scaling",
    "sliding_window",
    "use_bidirectional_attention",
    "use_parallel_residual",
    "use_qk_norm",
    "use_sliding_window",
];

/// The same, for factors that do nothing at 1.
const MATHS_FACTORS: [&str; 8] = [
    "attention_multiplier",
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "partial_rotary_factor",
    "residual_multiplier",
    "rotary_pct",
    "scale_emb",
];

/// The architecture, and the keys that look as if they changed it but do not.
pub(crate) fn describe(config: &Config) -> Result<(Architecture, Vec<String>)> {
    let found = config.model_type()?;
    let multimodal = config.multimodal();
    let named = |wanted: &str| FAMILIES.iter().find(|(name, _)| *name == wanted);
    let Some(&(family, description)) = named(&found).or_else(|| named(multimodal?.text_type))
    else {
        return Err(unknown(config, found));
    };
    let outer = config.fields();
    let nested = multimodal.map(|_| config.nested_text_fields()).transpose()?;
    let fields = nested.as_ref().unwrap_or(&outer);
    for fields in [&outer, fields] {
        fields.refuse(&["configuration_files"])?;
        // transformers applies it to any architecture, but only this one is known to need it.
        if family != "gemma4_text" {
            fields.refuse(&[gemma4::OVERRIDES])?;
        }
    }
    if !fields.flag("is_causal", !fields.has("is_causal"))? {
        return Err(fields.unsupported("is_causal").into());
    }
    let mut architecture = description(fields)?;
    if let Some(multimodal) = multimodal {
        // transformers 4 asks the text config, and 5 the outer one. A stored head overrides both.
        architecture.outline.tied |= common::tied(&outer, multimodal.tied)?;
    }
    let idle = fields.unread(changes_maths);
    Ok((architecture, idle.into_iter().map(str::to_owned).collect()))
}

/// Whether `field`, whose value is `number` if it is numeric, changes the maths of some decoder.
pub(crate) fn changes_maths(field: &str, number: Option<f64>) -> bool {
    MATHS_FIELDS.contains(&field) || (MATHS_FACTORS.contains(&field) && number != Some(1.0))
}

pub(crate) fn describe_idle_key(key: &str, model_type: &str) -> String {
    format!("`{key}` in config.json has no effect on a {model_type} model, as in transformers")
}

fn unknown(config: &Config, mut found: String) -> Error {
    // A known wrapper round an unknown language model.
    if Multimodal::model_types().any(|known| known == found)
        && let Ok(text) = config.nested_text_fields().and_then(|text| text.require("model_type"))
    {
        found = text;
    }
    let names = FAMILIES.iter().map(|(name, _)| *name).chain(Multimodal::model_types());
    let names: Vec<_> = names.collect::<BTreeSet<_>>().into_iter().collect();
    Error::UnknownArchitecture { found, supported: names.join(", ") }
}
