//! Traces an activation's channels back to the constants that scale them, so that a change of
//! those channels can be folded in at no cost. Every value on the way must have no other reader.

use std::ops::Range;

use ortq_graph::grouped_attention::{self, VALUES};
use ortq_graph::{Graph, Node, NodeId, Norm, ValueId, names};

use crate::experts::{Share, picks_rows};
use crate::float_model::{FloatModel, LayerId};

/// Some of a layer's output channels.
#[derive(Clone, Debug)]
pub(crate) struct Columns {
    pub layer: LayerId,
    pub range: Range<usize>,
}

/// The value projection behind an attention's output.
#[derive(Clone, Debug)]
pub(crate) struct Values {
    pub columns: Columns,
    pub head_size: usize,
    /// How many query heads share each value head.
    pub repeats: usize,
}

impl Values {
    /// For each channel of the attention's output, the value channel that it averages.
    pub(crate) fn sources(&self) -> Vec<usize> {
        let source = |channel: usize| {
            channel / self.head_size / self.repeats * self.head_size + channel % self.head_size
        };
        (0..self.columns.range.len() * self.repeats).map(source).collect()
    }
}

pub(crate) enum Origin {
    /// With whether anything else reads the norm.
    Norm {
        norm: Norm,
        shared: bool,
    },
    Attention(Values),
    /// An MLP's inner channels, with the projection that they are proportional to, if there is one.
    Inner(Option<Columns>),
}

impl Origin {
    /// An attention's values, if their projection can still be changed.
    pub(crate) fn own_values(&self, float_model: &FloatModel) -> Option<&Values> {
        let Self::Attention(values) = self else { return None };
        (!float_model.layers[values.columns.layer].is_final).then_some(values)
    }
}

pub(crate) fn reads_only_shape(node: &Node) -> bool {
    node.op_type == "Shape" || node.op_type == "Size"
}

fn is_read_only_by(graph: &Graph, value: ValueId, readers: &[NodeId]) -> bool {
    let expected = |id: &NodeId| readers.contains(id) || reads_only_shape(graph.node(*id));
    graph.value(value).consumers().iter().all(expected)
}

/// A walk against the flow of data, which notices when it passes a value that others read too.
#[derive(Clone, Copy)]
struct Walk<'a> {
    graph: &'a Graph,
    value: ValueId,
    shared: bool,
    /// Set while it follows one expert's rows through values that hold those of all.
    share: Option<Share>,
}

impl<'a> Walk<'a> {
    fn node(self) -> Option<&'a Node> {
        self.graph.producer(self.value)
    }

    /// Steps to an input of the producer. The cache may see a change, since only the model reads it.
    fn back(self, index: usize) -> Option<Self> {
        let producer = self.graph.value(self.value).producer()?;
        let value = self.graph.node(producer).input(index)?;
        let is_output = self.graph.outputs().contains(&value)
            && !names::is_present(self.graph.value(value).name());
        let shared = self.shared || is_output || !is_read_only_by(self.graph, value, &[producer]);
        Some(Self { value, shared, ..self })
    }

    fn back_while(mut self, passes: impl Fn(Self, &Node) -> bool) -> Self {
        while let Some(earlier) =
            self.node().filter(|node| passes(self, node)).and_then(|_| self.back(0))
        {
            self = earlier;
        }
        self
    }
}

/// Where the activation of these layers comes from.
pub(crate) fn origin(
    float_model: &FloatModel,
    norms: &[Norm],
    activation: ValueId,
    layers: &[LayerId],
) -> Origin {
    let graph = float_model.graph();
    let readers: Vec<_> = layers.iter().map(|layer| float_model.layers[*layer].node).collect();
    let channels = layers.first().map_or(0, |layer| float_model.layers[*layer].inputs);
    let shared =
        graph.outputs().contains(&activation) || !is_read_only_by(graph, activation, &readers);
    let norm_at = |value| norms.iter().find(|norm| norm.output == value);
    let walk = Walk { graph, value: activation, shared, share: None }
        .back_while(|walk, node| norm_at(walk.value).is_none() && node.keeps_channels(graph));
    let share = Share::of(graph, walk.value);
    // An expert has a norm's rows in common with the others.
    let dealt = Walk { shared: true, ..walk }.back_while(|walk, node| {
        norm_at(walk.value).is_none() && (picks_rows(graph, node) || node.keeps_channels(graph))
    });
    let walk = match share.and(walk.back(0)) {
        Some(_) if norm_at(dealt.value).is_some() => dealt,
        Some(all_rows) => Walk { share, ..all_rows },
        None => walk,
    };

    if let Some(norm) = norm_at(walk.value) {
        let fits =
            |slot: &ortq_graph::Slot| slot.constant(graph).is_some_and(|t| t.dims() == [channels]);
        let shared = walk.shared || !fits(&norm.gain) || !norm.bias.iter().all(fits);
        return Origin::Norm { norm: norm.clone(), shared };
    }
    match attention_values(float_model, walk, channels) {
        Some(values) => Origin::Attention(values),
        None => Origin::Inner(
            proportional_columns(float_model, walk)
                .filter(|columns| columns.range.len() == channels),
        ),
    }
}

/// The ungated half of a gated MLP, or what a ReLU reads.
fn proportional_columns(float_model: &FloatModel, walk: Walk) -> Option<Columns> {
    let node = walk.node()?;
    match node.op_type.as_str() {
        "Mul" if node.input(0) != node.input(1) => {
            (0..2).find_map(|index| columns(float_model, walk.back(index)?))
        }
        "Relu" => columns(float_model, walk.back(0)?),
        _ => None,
    }
}

/// The layer outputs that a value consists of.
fn columns(float_model: &FloatModel, walk: Walk) -> Option<Columns> {
    let walk = walk.back_while(|_, node| node.keeps_channels(walk.graph));
    let id = walk.graph.value(walk.value).producer().filter(|_| !walk.shared)?;
    let ends_here = |layer: &crate::float_model::LinearLayer| {
        layer.bias.map_or(layer.node, |bias| bias.node) == id
    };
    if let Some(layer) = float_model.layers.iter().position(ends_here) {
        let rows = Share::of(walk.graph, float_model.activation(layer).ok()?);
        let is_own = walk.share.is_none_or(|share| rows == Some(share));
        return is_own.then_some(Columns { layer, range: 0..float_model.layers[layer].outputs });
    }
    if let Some((share, join)) = walk.share.zip(walk.node())
        && join.op_type == "Concat"
        && matches!(join.int("axis"), Some(0 | 1))
    {
        return columns(float_model, walk.back(share.expert)?);
    }

    let node = walk
        .node()
        .filter(|node| node.op_type == "Split" && matches!(node.int("axis"), Some(-1 | 2)))?;
    let whole = walk.back(0)?;
    let Columns { layer, range } = columns(float_model, whole)?;
    let sizes: Vec<usize> = match node.input(1) {
        Some(sizes) => walk
            .graph
            .constant_ints(sizes)?
            .iter()
            .map(|size| usize::try_from(*size).ok())
            .collect::<Option<_>>()?,
        // With no sizes to check, a Reshape into heads would go unnoticed.
        None if whole.node()?.op_type == "Reshape" => return None,
        None => vec![range.len() / node.outputs.len(); node.outputs.len()],
    };
    let total = sizes.iter().try_fold(0usize, |sum, size| sum.checked_add(*size));
    let position = node.outputs.iter().position(|output| *output == Some(walk.value))?;
    let start = range.start
        + sizes.get(..position).filter(|_| total == Some(range.len()))?.iter().sum::<usize>();
    Some(Columns { layer, range: start..start + sizes.get(position)? })
}

/// Whether a node only moves whole heads about.
fn keeps_heads(graph: &Graph, node: &Node) -> bool {
    match node.op_type.as_str() {
        "Transpose" => node.ints("perm") == Some(&[0, 2, 1, 3]),
        // Repeats each value head for its group of query heads.
        "Unsqueeze" => node.input(1).and_then(|axes| graph.constant_ints(axes)) == Some(vec![2]),
        "Expand" => true,
        _ => node.keeps_channels(graph),
    }
}

fn attention_values(float_model: &FloatModel, walk: Walk, channels: usize) -> Option<Values> {
    let walk = walk.back_while(|_, node| keeps_heads(walk.graph, node));
    let node = walk.node()?;
    let count = |name: &str| node.int(name).and_then(|count| usize::try_from(count).ok());
    let fused_head_size = || channels.checked_div(count("num_heads").or(count("q_num_heads"))?);
    let (columns, head_size) = match node.op_type.as_str() {
        grouped_attention::OP_TYPE if node.input(VALUES).is_none() => {
            let head_size = fused_head_size()?;
            let width = head_size.checked_mul(count("kv_num_heads")?)?;
            (
                packed_values(float_model, walk.back(0)?, channels.checked_add(width)?, width)?,
                head_size,
            )
        }
        "MultiHeadAttention" if node.input(3).is_some() => return None,
        "Attention" if !node.domain.is_empty() => return None,
        grouped_attention::OP_TYPE | "MultiHeadAttention" | "Attention" => {
            match columns(float_model, walk.back(2)?) {
                Some(columns) => (columns, fused_head_size()?),
                None => split_into_heads(float_model, walk.back(2)?)?,
            }
        }
        "MatMul" => split_into_heads(float_model, walk.back(1)?)?,
        _ => return None,
    };
    let width = columns.range.len();
    let fits = width > 0
        && head_size > 0
        && width.is_multiple_of(head_size)
        && channels.is_multiple_of(width);
    fits.then(|| Values { columns, head_size, repeats: channels / width })
}

/// The last `width` columns of packed queries, keys and values, which rotary may have passed over.
fn packed_values(
    float_model: &FloatModel,
    mut walk: Walk,
    before: usize,
    width: usize,
) -> Option<Columns> {
    if let Some(rotary) = walk.node().filter(|node| node.op_type == "RotaryEmbedding") {
        let rotary_width =
            rotary.int("rotary_embedding_dim").filter(|_| rotary.int("num_heads") == Some(1))?;
        walk = walk.back(0).filter(|_| usize::try_from(rotary_width) == Ok(before))?;
    }
    let Columns { layer, range } = columns(float_model, walk)?;
    (range.len().checked_sub(width) == Some(before))
        .then(|| Columns { layer, range: range.start + before..range.end })
}

/// Follows `[batch, heads, tokens, head size]` values through the cache to their projection.
fn split_into_heads<'a>(float_model: &FloatModel, mut walk: Walk<'a>) -> Option<(Columns, usize)> {
    let graph = walk.graph;
    let mut cached_head_size = None;
    loop {
        walk = walk.back_while(|_, node| node.op_type != "Transpose" && keeps_heads(graph, node));
        let node = walk.node()?;
        match (node.op_type.as_str(), node.input(0)) {
            ("Concat", Some(past)) if node.inputs.len() == 2 && graph.inputs().contains(&past) => {
                cached_head_size =
                    graph.value(past).tensor_type().and_then(|t| t.shape?.last()?.fixed());
                walk = walk.back(1)?;
            }
            ("Transpose", _) if keeps_heads(graph, node) => break,
            _ => return None,
        }
    }
    let heads = walk.back(0)?;
    let shape = heads.node().filter(|node| node.op_type == "Reshape")?.input(1)?;
    let last = match graph.producer_of_type(shape, "Concat") {
        Some(parts) => graph.constant_ints((*parts.inputs.last()?)?),
        None => graph.constant_ints(shape),
    };
    let declared = last.and_then(|sizes| usize::try_from(*sizes.last()?).ok());
    Some((columns(float_model, heads)?, declared.or(cached_head_size)?))
}
