//! The Granites, and Qwen3-MoE.

use serde_json::{Value, json};

use super::Architecture;
use crate::model::TinyModel;
use crate::weights::Maker;

const EXPERTS: usize = 4;
const CHOSEN: usize = 2;

pub(super) fn granite_config(architecture: Architecture, base: &TinyModel) -> Value {
    let mut config = json!({
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 2,
    });
    if architecture != Architecture::Granite {
        let is_dense = architecture == Architecture::GraniteMoeHybrid;
        config["num_local_experts"] = json!(if is_dense { 0 } else { EXPERTS });
        config["num_experts_per_tok"] = json!(if is_dense { 0 } else { CHOSEN });
        config["shared_intermediate_size"] = json!(base.mlp_width());
    }
    if architecture == Architecture::GraniteMoeHybrid {
        config["layer_types"] = json!(vec!["attention"; base.layers]);
        config["position_embedding_type"] = json!("rope");
    }
    config
}

pub(super) fn granite(architecture: Architecture, maker: &mut Maker, base: &TinyModel) {
    let (hidden, wide) = (base.hidden, base.mlp_width());
    for layer in 0..base.layers {
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        maker.remove(&name("mlp."));
        for (module, outputs, inputs) in
            [("input_linear", 2 * wide, hidden), ("output_linear", hidden, wide)]
        {
            if architecture != Architecture::GraniteMoe {
                maker.linear(&name(&format!("shared_mlp.{module}")), outputs, inputs);
            }
            if architecture != Architecture::GraniteMoeHybrid {
                let stack = name(&format!("block_sparse_moe.{module}.weight"));
                maker.add(stack, &[EXPERTS, outputs, inputs], 0.0, (inputs as f32).sqrt().recip());
            }
        }
        if architecture != Architecture::GraniteMoeHybrid {
            maker.linear(&name("block_sparse_moe.router.layer"), EXPERTS, hidden);
        }
    }
}

const QWEN_WIDTH: usize = 32;

pub(super) fn qwen_config() -> Value {
    json!({
        "num_experts": EXPERTS,
        "num_experts_per_tok": CHOSEN,
        "moe_intermediate_size": QWEN_WIDTH,
        "mlp_only_layers": [0],
    })
}

pub(super) fn qwen(maker: &mut Maker, base: &TinyModel) {
    let name = |module: &str| format!("model.layers.1.mlp.{module}");
    maker.remove(&name(""));
    maker.linear(&name("gate"), EXPERTS, base.hidden);
    for expert in 0..EXPERTS {
        let name = |module: &str| name(&format!("experts.{expert}.{module}"));
        maker.linear(&name("gate_proj"), QWEN_WIDTH, base.hidden);
        maker.linear(&name("up_proj"), QWEN_WIDTH, base.hidden);
        maker.linear(&name("down_proj"), base.hidden, QWEN_WIDTH);
    }
}
