//! LFM2, Qwen3.5 and Gemma 4, whose layers differ in what they keep between passes.

use std::mem::take;

use serde_json::{Value, json};

use crate::model::TinyModel;
use crate::tokenizer::VOCABULARY;
use crate::weights::Maker;

pub(super) fn lfm2_config() -> Value {
    json!({"full_attn_idxs": [1], "block_auto_adjust_ff_dim": false})
}

pub(super) fn lfm2(maker: &mut Maker, base: &TinyModel) {
    let renamed = [
        ("model.norm", "model.embedding_norm"),
        ("input_layernorm", "operator_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("o_proj", "out_proj"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.up_proj", "feed_forward.w3"),
        ("mlp.down_proj", "feed_forward.w2"),
    ];
    let rename =
        |name| renamed.iter().fold(name, |name: String, (old, new)| name.replace(old, new));
    let tensors = take(&mut maker.weights.0).into_iter();
    maker.weights.0 = tensors.map(|(name, tensor)| (rename(name), tensor)).collect();

    let hidden = base.hidden;
    maker.remove("model.layers.0.self_attn.");
    maker.linear("model.layers.0.conv.in_proj", 3 * hidden, hidden);
    maker.add("model.layers.0.conv.conv.weight".into(), &[hidden, 1, 3], 0.0, 0.5);
    maker.linear("model.layers.0.conv.out_proj", hidden, hidden);
    for role in ["q", "k"] {
        maker.gain(&format!("model.layers.1.self_attn.{role}_layernorm"), base.head_size(), 1.0);
    }
}

/// Of the delta net, whose keys have half as many.
const VALUE_HEADS: usize = 4;
const HEAD_SIZE: usize = 16;

pub(super) fn qwen_config() -> Value {
    json!({
        "full_attention_interval": 2,
        "linear_num_key_heads": VALUE_HEADS / 2,
        "linear_num_value_heads": VALUE_HEADS,
        "linear_key_head_dim": HEAD_SIZE,
        "linear_value_head_dim": HEAD_SIZE,
    })
}

pub(super) fn qwen(maker: &mut Maker, base: &TinyModel) {
    // Its norms add one to their weight, but for the delta net's own.
    for (_, (_, gain)) in maker.weights.0.iter_mut().filter(|(name, _)| name.contains("norm")) {
        gain.iter_mut().for_each(|gain| *gain -= 1.0);
    }
    let (hidden, values) = (base.hidden, VALUE_HEADS * HEAD_SIZE);
    let name = |module: &str| format!("model.layers.0.linear_attn.{module}");
    maker.remove("model.layers.0.self_attn.");
    for (part, outputs) in
        [("qkv", 2 * values), ("z", values), ("b", VALUE_HEADS), ("a", VALUE_HEADS)]
    {
        maker.linear(&name(&format!("in_proj_{part}")), outputs, hidden);
    }
    maker.add(name("conv1d.weight"), &[2 * values, 1, 4], 0.0, 0.5);
    // The keys equal the queries. Random ones are nearly orthogonal, and the norm that follows
    // would turn the least rounding of their product into a change of sign.
    for (module, row) in [("in_proj_qkv.weight", hidden), ("conv1d.weight", 4)] {
        let queries = values / 2 * row;
        maker.weights.0.get_mut(&name(module)).unwrap().1.copy_within(..queries, queries);
    }
    maker.add(name("A_log"), &[VALUE_HEADS], -2.0, 0.5);
    maker.add(name("dt_bias"), &[VALUE_HEADS], 0.0, 0.5);
    maker.gain(&name("norm"), HEAD_SIZE, 1.0);
    maker.linear(&name("out_proj"), hidden, values);

    maker.linear("model.layers.1.self_attn.q_proj", 2 * hidden, hidden);
    for role in ["q", "k"] {
        maker.gain(&format!("model.layers.1.self_attn.{role}_norm"), base.head_size(), 0.0);
    }
}

const PER_LAYER_WIDTH: usize = 32;

pub(super) fn gemma_config(base: &TinyModel, window: usize) -> Value {
    json!({
        "sliding_window": window,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "global_head_dim": 2 * base.head_size(),
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": PER_LAYER_WIDTH,
    })
}

pub(super) fn gemma(maker: &mut Maker, base: &TinyModel) {
    let (hidden, all) = (base.hidden, base.layers * PER_LAYER_WIDTH);
    maker.table("model.embed_tokens_per_layer", VOCABULARY, all);
    maker.linear("model.per_layer_model_projection", all, hidden);
    maker.gain("model.per_layer_projection_norm", PER_LAYER_WIDTH, 1.0);
    for layer in 0..base.layers {
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        // The global layers' heads are twice as wide.
        let factor = 1 + layer % 2;
        let (queries, head_size) = (factor * hidden, factor * base.head_size());
        maker.remove(&name("self_attn."));
        maker.linear(&name("self_attn.q_proj"), queries, hidden);
        maker.linear(&name("self_attn.o_proj"), hidden, queries);
        // Attention scores get no other factor.
        maker.gain(&name("self_attn.q_norm"), head_size, 0.25);
        if layer < 2 {
            maker.linear(&name("self_attn.k_proj"), queries / 2, hidden);
            maker.linear(&name("self_attn.v_proj"), queries / 2, hidden);
            maker.gain(&name("self_attn.k_norm"), head_size, 1.0);
        }
        maker.linear(&name("per_layer_input_gate"), PER_LAYER_WIDTH, hidden);
        maker.linear(&name("per_layer_projection"), hidden, PER_LAYER_WIDTH);
        maker.gain(&name("post_per_layer_input_norm"), hidden, 1.0);
        maker.add(name("layer_scalar"), &[1], 0.6, 0.1);
    }
}
