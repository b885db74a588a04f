//! Granite 3 and 4: Llama with four multipliers, and perhaps experts.

use ortq_folder::{Fields, Result};

use super::common::{experts_chosen, layer_kinds};
use super::llama::{LLAMA, Parts};
use crate::architecture::Architecture;
use crate::layer::Layer;
use crate::layer::dense::Dense;
use crate::layer::experts::{ExpertNames, Experts};
use crate::linear::Modules;
use crate::norm::Norm;

/// As released, and as transformers 5 holds them in memory.
const EXPERTS: ExpertNames = ExpertNames {
    router: &["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    experts: "block_sparse_moe.experts",
    stacked_inputs: &[
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.experts.gate_up_proj",
    ],
    stacked_outputs: &[
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
    ],
};

/// Every branch's output is multiplied by `residual_multiplier`. The stream is kept divided by that
/// instead, which only the embeddings and the norms' epsilon notice, so no layer needs a node for it.
fn multiplied(config: &Fields) -> Result<Parts> {
    let mut parts = Parts::read(config, &LLAMA)?.with_attention_bias(config)?;
    let residual = config.positive("residual_multiplier", 1.0)?;
    let epsilon = f64::from(parts.outline.norm.epsilon()) / residual.powi(2);
    parts.outline.norm = Norm::Rms { epsilon: epsilon as f32, offset: 0.0 };
    parts.outline.embedding_scale =
        Some((config.positive("embedding_multiplier", 1.0)? / residual) as f32);
    parts.outline.logit_scale = Some(config.positive("logits_scaling", 1.0)?.recip() as f32);
    parts.attention.scale = config.positive("attention_multiplier", 1.0)? as f32;
    Ok(parts)
}

/// Experts, an MLP of `shared_width` that all tokens go through, or both.
fn with_experts(config: &Fields, parts: &Parts, shared_width: usize) -> Result<Architecture> {
    let shared = Dense {
        input: Modules { packed: "shared_mlp.input_linear", parts: &[] },
        output: "shared_mlp.output_linear",
        width: shared_width,
        ..parts.mlp
    };
    let count = match config.size_or_zero("num_local_experts", 8)? {
        0 if shared_width > 0 => {
            return Ok(parts.with_layers(|_| Layer::new(parts.attention, shared)));
        }
        count => count,
    };
    let experts = Experts {
        names: EXPERTS,
        count,
        chosen: experts_chosen(config, "num_experts_per_tok", Some(2), count)?,
        width: parts.mlp.width,
        activation: parts.mlp.activation,
        renormalized: true,
        shared: (shared_width > 0).then_some(shared),
    };
    Ok(parts.with_layers(|_| Layer::new(parts.attention, experts)))
}

pub(super) fn granite(config: &Fields) -> Result<Architecture> {
    let mut parts = multiplied(config)?;
    parts.mlp.bias = config.flag("mlp_bias", false)?;
    Ok(parts.uniform())
}

pub(super) fn moe(config: &Fields) -> Result<Architecture> {
    with_experts(config, &multiplied(config)?, 0)
}

pub(super) fn moe_shared(config: &Fields) -> Result<Architecture> {
    with_experts(config, &multiplied(config)?, config.size_or_zero("shared_intermediate_size", 0)?)
}

/// Granite 4 has this type whether or not it has Mamba layers or experts.
pub(super) fn moe_hybrid(config: &Fields) -> Result<Architecture> {
    let mut parts = multiplied(config)?;
    if layer_kinds(config, parts.depth, &["mamba", "linear_attention"], |_| true)?.contains(&true) {
        let problem = "gives the model Mamba layers, for which ONNX Runtime has no operator; \
                       the Granite 4 models without `-h-` in their name, such as ibm-granite/granite-4.0-350m, have none";
        return Err(config.error("layer_types", problem));
    }
    if config.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        parts.attention.rotary = None;
    }
    with_experts(config, &parts, config.size("shared_intermediate_size", 1024)?)
}
