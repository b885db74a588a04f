//! The readings of a config that several families share.

use ortq_folder::{Dimension, Fields, Result};

use crate::activation::Activation;
use crate::heads::Heads;

const MOST_LAYERS: usize = 4096;

/// Fails if the numbers do not fit together.
pub(super) fn heads(config: &Fields, queries: usize, keys: usize, size: usize) -> Result<Heads> {
    let field = config.key(Dimension::Heads);
    if !queries.is_multiple_of(keys) {
        return Err(config
            .error(field, format!("is {queries}, not a multiple of the {keys} key-value heads")));
    }
    if size == 0 || size > 1 << 14 || !size.is_multiple_of(8) {
        let problem = format!(
            "gives heads of size {size}; ONNX Runtime's fused attention needs a multiple of 8"
        );
        return Err(config.error(field, problem));
    }
    Ok(Heads { queries, keys, size })
}

/// The heads of multi-head attention: each has its own keys and an even share of the hidden size.
pub(super) fn ungrouped_heads(config: &Fields, hidden: usize, default: usize) -> Result<Heads> {
    let count = config.dimension(Dimension::Heads, default)?;
    heads(config, count, count, hidden / count)
}

pub(crate) fn activation(config: &Fields, field: &str, default: Activation) -> Result<Activation> {
    match config.get::<String>(field)?.as_deref() {
        None => Ok(default),
        Some("silu" | "swish") => Ok(Activation::Silu),
        Some("relu") => Ok(Activation::Relu),
        Some("gelu" | "gelu_python") => Ok(Activation::Gelu),
        Some(
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_accurate",
        ) => Ok(Activation::GeluTanh),
        Some(_) => Err(config.unsupported(field)),
    }
}

pub(super) fn tied(config: &Fields, default: bool) -> Result<bool> {
    config.flag("tie_word_embeddings", default)
}

pub(crate) fn layer_count(config: &Fields, default: usize) -> Result<usize> {
    let field = config.key(Dimension::Layers);
    match config.size(field, default)? {
        count if count > MOST_LAYERS => {
            Err(config.error(field, format!("is {count}, over the limit of {MOST_LAYERS}")))
        }
        count => Ok(count),
    }
}

/// Which layers attend to a window only: as `layer_types` lists them, or else by the family's rule.
pub(crate) fn local_layers(
    config: &Fields,
    count: usize,
    rule: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    layer_kinds(config, count, &["sliding_attention"], rule)
}

/// Which layers are not full attention but of the family's other kind, which has these `names`.
pub(super) fn layer_kinds(
    config: &Fields,
    count: usize,
    names: &[&str],
    rule: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..count).map(rule).collect());
    };
    if types.len() != count {
        return Err(config.error(
            "layer_types",
            format!("lists {} layers, but the model has {count}", types.len()),
        ));
    }
    let is_other = |kind: &String| match kind.as_str() {
        kind if names.contains(&kind) => Ok(true),
        "full_attention" | "attention" => Ok(false),
        _ => Err(config.error("layer_types", format!("lists {kind:?}, which is not supported"))),
    };
    types.iter().map(is_other).collect()
}

/// How many of `count` experts each token goes to.
pub(super) fn experts_chosen(
    config: &Fields,
    field: &str,
    default: Option<usize>,
    count: usize,
) -> Result<usize> {
    match config.optional_size(field)?.or(default) {
        Some(chosen) if chosen <= count => Ok(chosen),
        Some(chosen) => {
            Err(config.error(field, format!("is {chosen}, but there are {count} experts")))
        }
        None => Err(config.error(field, "is missing")),
    }
}

/// The length of a causal convolution, which with one tap would have no state.
pub(super) fn taps(config: &Fields, field: &str, default: usize) -> Result<usize> {
    Some(config.size(field, default)?)
        .filter(|taps| *taps > 1)
        .ok_or_else(|| config.unsupported(field))
}
