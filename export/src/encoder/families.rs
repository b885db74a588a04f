//! One description for each family of encoders. Defaults are those of transformers' config classes.

use ortq_folder::{Config, Dimension, Fields, Result, Rope};

use super::description::{Classifier, Encoder, Names, Positions, Reach, TokenTypes};
use crate::activation::Activation;
use crate::families::common::{activation, layer_count, local_layers};
use crate::frequencies::Frequencies;
use crate::heads::Heads;
use crate::layer::dense::Dense;
use crate::linear::Modules;
use crate::norm::Norm;
use crate::rotary::Rotary;

type Description = fn(&Fields) -> Result<Encoder>;

const FAMILIES: [(&str, Description); 7] = [
    ("bert", bert),
    ("camembert", |config| roberta(config, 30_522)),
    ("distilbert", distilbert),
    ("modernbert", modernbert),
    ("mpnet", mpnet),
    ("roberta", |config| roberta(config, 50_265)),
    ("xlm-roberta", |config| roberta(config, 30_522)),
];

/// Fields that transformers applies to any encoder.
const UNSUPPORTED_FIELDS: [&str; 6] = [
    "add_cross_attention",
    "configuration_files",
    "is_causal",
    "is_decoder",
    "per_layer_config",
    "pruned_heads",
];

/// Fields that change the maths of some encoder, beside those that do so for a decoder.
const IDLE_FIELDS: [&str; 6] = [
    "attention_window",
    "causal_mask",
    "classifier_pooling",
    "local_attention",
    "relative_attention",
    "rope_theta",
];

const BERT: Names = Names {
    tokens: "embeddings.word_embeddings",
    embedding_norm: "embeddings.LayerNorm",
    layers: "encoder.layer",
    qkv: Modules {
        packed: "attention.self.qkv",
        parts: &["attention.self.query", "attention.self.key", "attention.self.value"],
    },
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    mlp_norm: "output.LayerNorm",
};

const POOLER: Classifier = Classifier {
    dense: "pooler.dense",
    bias: true,
    activation: Activation::Tanh,
    norm: None,
    output: "classifier",
    answer_output: "qa_outputs",
    reads_mean: false,
};

const ROBERTA_HEAD: Classifier =
    Classifier { dense: "classifier.dense", output: "classifier.out_proj", ..POOLER };

pub(crate) fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.into_iter().map(|(name, _)| name)
}

/// The encoder, and a note for each key that looks as if it changed the model but does not.
pub(super) fn describe(config: &Config) -> Result<Option<(Encoder, Vec<String>)>> {
    let found = config.model_type()?;
    let Some((_, description)) = FAMILIES.iter().find(|(name, _)| *name == found) else {
        return Ok(None);
    };
    let fields = config.fields();
    fields.refuse(&UNSUPPORTED_FIELDS)?;
    let encoder = description(&fields)?;
    let to_note = |key| crate::families::describe_idle_key(key, &found);
    let idle_keys = fields.unread(|field, number| {
        IDLE_FIELDS.contains(&field) || crate::families::changes_maths(field, number)
    });
    Ok(Some((encoder, idle_keys.into_iter().map(to_note).collect())))
}

fn heads(config: &Fields, hidden: usize) -> Result<Heads> {
    let count = config.dimension(Dimension::Heads, 12)?;
    if !hidden.is_multiple_of(count) {
        let problem = format!("is {count}, which does not divide the hidden size of {hidden}");
        return Err(config.error(config.key(Dimension::Heads), problem));
    }
    Ok(Heads { queries: count, keys: count, size: hidden / count })
}

fn bert(config: &Fields) -> Result<Encoder> {
    config.require_one_of("position_embedding_type", &["absolute"])?;
    let hidden = config.dimension(Dimension::Hidden, 768)?;
    let epsilon = config.positive("layer_norm_eps", 1e-12)? as f32;
    Ok(Encoder {
        names: BERT,
        vocabulary: config.dimension(Dimension::Vocabulary, 30_522)?,
        hidden,
        heads: heads(config, hidden)?,
        positions: Positions::Learned { rows: config.dimension(Dimension::Context, 512)? },
        token_types: Some(TokenTypes { rows: config.size("type_vocab_size", 2)?, is_input: true }),
        distance_buckets: None,
        norm: Norm::Layer { epsilon, affine: true },
        final_norm: None,
        attention_bias: true,
        mlp: Dense {
            input: Modules { packed: "intermediate.dense", parts: &[] },
            output: "output.dense",
            width: config.size("intermediate_size", 3072)?,
            gated: false,
            activation: activation(config, "hidden_act", Activation::Gelu)?,
            bias: true,
        },
        layers: vec![Reach::default(); layer_count(config, 12)?],
        classifier: POOLER,
    })
}

fn roberta(config: &Fields, vocabulary: usize) -> Result<Encoder> {
    let bert = bert(config)?;
    Ok(Encoder {
        vocabulary: config.dimension(Dimension::Vocabulary, vocabulary)?,
        positions: Positions::AfterPadding {
            rows: config.dimension(Dimension::Context, 512)?,
            padding: config.get::<u32>("pad_token_id")?.unwrap_or(1) as usize,
        },
        token_types: bert.token_types.map(|types| TokenTypes { is_input: false, ..types }),
        classifier: ROBERTA_HEAD,
        ..bert
    })
}

fn mpnet(config: &Fields) -> Result<Encoder> {
    let rows = config.dimension(Dimension::Context, 512)?;
    let buckets = config.size("relative_attention_num_buckets", 32)?;
    if buckets < 32 {
        return Err(config.unsupported("relative_attention_num_buckets"));
    }
    let parts = &["attention.attn.q", "attention.attn.k", "attention.attn.v"];
    Ok(Encoder {
        names: Names {
            qkv: Modules { packed: "attention.attn.qkv", parts },
            attention_output: "attention.attn.o",
            attention_norm: "attention.LayerNorm",
            ..BERT
        },
        positions: Positions::AfterPadding { rows, padding: 1 },
        token_types: None,
        distance_buckets: Some(buckets),
        ..roberta(config, 30_527)?
    })
}

fn distilbert(config: &Fields) -> Result<Encoder> {
    let bert = bert(config)?;
    let parts = &["attention.q_lin", "attention.k_lin", "attention.v_lin"];
    Ok(Encoder {
        names: Names {
            layers: "transformer.layer",
            qkv: Modules { packed: "attention.qkv_lin", parts },
            attention_output: "attention.out_lin",
            attention_norm: "sa_layer_norm",
            mlp_norm: "output_layer_norm",
            ..BERT
        },
        token_types: None,
        norm: Norm::Layer { epsilon: 1e-12, affine: true },
        mlp: Dense {
            input: Modules { packed: "ffn.lin1", parts: &[] },
            output: "ffn.lin2",
            width: config.size("hidden_dim", 3072)?,
            activation: activation(config, "activation", Activation::Gelu)?,
            ..bert.mlp
        },
        layers: vec![Reach::default(); layer_count(config, 6)?],
        classifier: Classifier { dense: "pre_classifier", activation: Activation::Relu, ..POOLER },
        ..bert
    })
}

fn modernbert(config: &Fields) -> Result<Encoder> {
    let hidden = config.dimension(Dimension::Hidden, 768)?;
    let heads = heads(config, hidden)?;
    if !heads.size.is_multiple_of(2) {
        return Err(config.error(config.key(Dimension::Heads), "gives heads of an odd size"));
    }
    let rotary = |is_local, key, base| -> Result<Rotary> {
        let rope = Rope::read_by_layer(config, heads.size, is_local, key, base)?;
        Ok(Rotary {
            frequencies: Frequencies::of(&rope),
            heads,
            may_pack: false,
            query_growth: None,
        })
    };
    let global = rotary(false, "global_rope_theta", 160_000.0)?;
    let local = rotary(true, "local_rope_theta", 10_000.0)?;
    let period = config.size("global_attn_every_n_layers", 3)?;
    // `sliding_window` is the distance to each side, and overrides the total width.
    let half_width = config.size("local_attention", 128)? / 2;
    let window =
        Reach { window: Some(config.size_or_zero("sliding_window", half_width)?), rotary: 1 };
    let layers = local_layers(config, layer_count(config, 22)?, |index| index % period > 0)?;
    let reach = |is_local| if is_local { window } else { Reach::default() };
    let epsilon = config.positive("norm_eps", 1e-5)? as f32;
    Ok(Encoder {
        names: Names {
            tokens: "embeddings.tok_embeddings",
            embedding_norm: "embeddings.norm",
            layers: "layers",
            qkv: Modules { packed: "attn.Wqkv", parts: &[] },
            attention_output: "attn.Wo",
            attention_norm: "attn_norm",
            mlp_norm: "mlp_norm",
        },
        vocabulary: config.dimension(Dimension::Vocabulary, 50_368)?,
        hidden,
        heads,
        positions: Positions::Rotary(vec![global, local]),
        token_types: None,
        distance_buckets: None,
        norm: match config.flag("norm_bias", false)? {
            true => Norm::Layer { epsilon, affine: true },
            false => Norm::LayerWithoutBias { epsilon },
        },
        final_norm: Some("final_norm"),
        attention_bias: config.flag("attention_bias", false)?,
        mlp: Dense {
            input: Modules { packed: "mlp.Wi", parts: &[] },
            output: "mlp.Wo",
            width: config.size("intermediate_size", 1152)?,
            gated: true,
            activation: activation(config, "hidden_activation", Activation::Gelu)?,
            bias: config.flag("mlp_bias", false)?,
        },
        layers: layers.into_iter().map(reach).collect(),
        classifier: Classifier {
            dense: "head.dense",
            bias: config.flag("classifier_bias", false)?,
            activation: activation(config, "classifier_activation", Activation::Gelu)?,
            norm: Some("head.norm"),
            output: "classifier",
            answer_output: "classifier",
            reads_mean: config.require_one_of("classifier_pooling", &["cls", "mean"])?
                == Some("mean"),
        },
    })
}
