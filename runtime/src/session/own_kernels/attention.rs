//! ONNX Runtime's RotaryEmbedding, GroupQueryAttention and MultiHeadAttention, in the forms that a program does.

use ortq_graph::grouped_attention::{
    BIAS, CACHE_SCALES, KEYS, LAST_SLOTS, PASTS, PRESENTS, QUERIES, TOTAL_LENGTH, VALUES,
};
use ortq_graph::{Attribute, DataType, Graph, Node, ValueId};
use ortq_kernels::program::{Attention, Bidirectional, Operation, RowOperation};

use super::fusion::{Forms, Fusion, Side};

/// All three operators take `[sequences, tokens, channels]`.
const LEADING_AXES: Option<usize> = Some(2);
/// GroupQueryAttention's.
const KNOWN_INPUTS: [&[usize]; 3] =
    [&[QUERIES, KEYS, VALUES, LAST_SLOTS, TOTAL_LENGTH, BIAS], &PASTS, &CACHE_SCALES];
const KNOWN_ATTRIBUTES: [&str; 8] = [
    "num_heads",
    "kv_num_heads",
    "scale",
    "softcap",
    "local_window_size",
    "k_quant_type",
    "v_quant_type",
    "kv_cache_bit_width",
];

pub(super) fn rotary(graph: &Graph, forms: &Forms, node: &Node) -> Option<Fusion> {
    let [Some(x), Some(positions), Some(cosines), Some(sines)] = node.inputs[..] else {
        return None;
    };
    let form = forms.get(&x).filter(|form| form.row.len() == 1)?;
    let (heads, turned) = (count(node, "num_heads")?, count(node, "rotary_embedding_dim")?);
    let (pairs, interleaved) = (turned / 2, node.int("interleaved") == Some(1));
    let fits = form.width().is_multiple_of(heads)
        && turned.is_multiple_of(2)
        && graph.constant_value(cosines).is_none_or(|table| table.dims().last() == Some(&pairs))
        && has_only(node, &["num_heads", "rotary_embedding_dim", "interleaved"]);
    let side = Some(Side::Angles { positions, cosines, sines });
    let mut fusion = Fusion { side, leading_axes: LEADING_AXES, ..Fusion::of(x, form) };
    fusion.on_row(
        RowOperation::Rotate { head_size: form.width() / heads, pairs, interleaved },
        &[0],
    )?;
    fits.then_some(fusion.giving(node.output(0)?, form.row.clone()))
}

pub(super) fn grouped(graph: &Graph, forms: &Forms, node: &Node) -> Option<Fusion> {
    let is_known = |(slot, input): (usize, &Option<_>)| {
        input.is_none() || KNOWN_INPUTS.concat().contains(&slot)
    };
    let is_plain = node.inputs.iter().enumerate().all(is_known)
        && node.writes().count() == 3
        && has_only(node, &KNOWN_ATTRIBUTES);
    let x = node.input(QUERIES).filter(|_| is_plain)?;
    let form = forms.get(&x).filter(|form| form.row.len() == 1)?;
    let (heads, cached_heads) = (count(node, "num_heads")?, count(node, "kv_num_heads")?);

    let mut fusion = Fusion::of(x, form);
    let mut apart = |value: ValueId| {
        let own = forms.get(&value).filter(|own| own.frame == form.frame && own.row.len() == 1)?;
        Some(fusion.read(value, own.clone()))
    };
    let (head_size, rows) = match (node.input(KEYS), node.input(VALUES)) {
        (Some(keys), Some(values)) => (form.width() / heads, [0, apart(keys)?, apart(values)?]),
        (None, None) => {
            let size = form.width() / (heads + 2 * cached_heads);
            let (keys, values) = (heads * size, (heads + cached_heads) * size);
            let parts = [0..keys, keys..values, values..form.width()];
            let [queries, keys, values] =
                parts.map(|part| fusion.push(Operation::Part(part), &[0]));
            (size, [queries?, keys?, values?])
        }
        _ => return None,
    };

    let pasts = [node.input(PASTS[0])?, node.input(PASTS[1])?];
    let [key_type, value_type] = pasts.map(|past| Some(graph.value(past).tensor_type()?.dtype));
    let mut attention = Attention::default();
    attention.int8_scales = match (key_type?, value_type?) {
        (DataType::F32, DataType::F32)
            if CACHE_SCALES.iter().all(|&slot| node.input(slot).is_none()) =>
        {
            None
        }
        (DataType::I8, DataType::I8) if node.int("kv_cache_bit_width") == Some(8) => {
            let scales =
                |slot, kind| int8_scales(graph, node, slot, kind, cached_heads * head_size);
            Some([
                scales(CACHE_SCALES[0], "k_quant_type")?,
                scales(CACHE_SCALES[1], "v_quant_type")?,
            ])
        }
        _ => return None,
    };
    (attention.heads, attention.cached_heads, attention.head_size) =
        (heads, cached_heads, head_size);
    let usual_scale = 1.0 / (head_size as f32).sqrt();
    attention.scale = node.float("scale").filter(|scale| *scale != 0.0).unwrap_or(usual_scale);
    attention.cap = node.float("softcap").filter(|cap| *cap > 0.0);
    attention.window = node.int("local_window_size").and_then(|window| window.try_into().ok());
    fusion.push(Operation::Attention(attention), &rows)?;

    let side = Some(Side::Cache {
        pasts,
        presents: [node.output(PRESENTS[0])?, node.output(PRESENTS[1])?],
        last_positions: node.input(LAST_SLOTS)?,
        total_length: node.input(TOTAL_LENGTH)?,
        bias: node.input(BIAS),
    });
    let fusion = Fusion { side, leading_axes: LEADING_AXES, ..fusion };
    Some(fusion.giving(node.output(0)?, vec![heads * head_size]))
}

/// An encoder's: no cache, and a mask with an entry for each token.
pub(super) fn bidirectional(graph: &Graph, forms: &Forms, node: &Node) -> Option<Fusion> {
    let [Some(queries), Some(keys), Some(values), None, Some(mask), ref rest @ ..] =
        node.inputs[..]
    else {
        return None;
    };
    let given = graph.producer_of_type(mask, "Cast")?.input(0)?;
    let is_plain = rest.len() <= 1
        && node.writes().count() == 1
        && graph.value(given).tensor_type()?.shape?.len() == 2
        && has_only(node, &["num_heads", "scale", "mask_filter_value"])
        && node.float("mask_filter_value").is_none_or(|hidden| hidden <= -1e4);
    let form = forms.get(&queries).filter(|form| is_plain && form.row.len() == 1)?;
    let mut fusion = Fusion::of(queries, form);
    let [keys, values] = [keys, values]
        .map(|value| (forms.get(&value) == Some(form)).then(|| fusion.read(value, form.clone())));
    let mut attention = Bidirectional::default();
    attention.heads = count(node, "num_heads")?;
    let usual_scale = 1.0 / ((form.width() / attention.heads) as f32).sqrt();
    attention.scale = node.float("scale").filter(|scale| *scale != 0.0).unwrap_or(usual_scale);
    fusion.push(Operation::Bidirectional(attention), &[0, keys?, values?])?;
    let side = Some(Side::Sight { mask, bias: node.input(5) });
    let fusion = Fusion { side, leading_axes: LEADING_AXES, ..fusion };
    Some(fusion.giving(node.output(0)?, form.row.clone()))
}

/// One for each of the cache's `channels`.
fn int8_scales(
    graph: &Graph,
    node: &Node,
    slot: usize,
    kind: &str,
    channels: usize,
) -> Option<Vec<f32>> {
    let scales = graph.constant_value(node.input(slot)?)?.to_vec::<f32>().ok()?;
    let Attribute::String(kind) = node.attributes.get(kind)? else { return None };
    match (kind.as_slice(), scales.len()) {
        _ if !scales.iter().all(|scale| scale.is_normal()) => None,
        (b"PER_CHANNEL", _) => Some(scales),
        (b"PER_TENSOR", 1) => Some(scales.repeat(channels)),
        _ => None,
    }
}

/// An attribute that must be positive, and small enough to reckon with.
fn count(node: &Node, name: &str) -> Option<usize> {
    u16::try_from(node.int(name)?).ok().filter(|count| *count > 0).map(usize::from)
}

fn has_only(node: &Node, attributes: &[&str]) -> bool {
    node.attributes.keys().all(|name| attributes.contains(&name.as_str()))
}
