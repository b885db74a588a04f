//! Which channels of a key the rotary position encoding turns together.

use ortq_graph::grouped_attention::{KEYS, QUERIES, ROTARY_TABLES};
use ortq_graph::{Graph, Node, ValueId};

#[derive(Clone, Copy)]
pub(super) struct RotaryPairs {
    /// Whether partners are neighbours, and not half of the rotated channels apart.
    interleaved: bool,
    /// How many of a head's first channels are rotated; all, if the graph does not say.
    width: Option<usize>,
}

impl RotaryPairs {
    /// Those of a GroupQueryAttention's keys, if it or a node since their projection rotates them.
    pub(super) fn of(graph: &Graph, attention: &Node) -> Option<Self> {
        let is_set = |node: &Node, flag| node.int(flag).unwrap_or(0) != 0;
        if is_set(attention, "do_rotary") {
            let width = table_width(graph, attention.input(ROTARY_TABLES[0]));
            return Some(Self { interleaved: is_set(attention, "rotary_interleaved"), width });
        }
        let keys = attention.input(KEYS).or(attention.input(QUERIES))?;
        let is_projected = |value| {
            graph.producer(value).is_some_and(|node| ["MatMul", "Gemm"].contains(&&*node.op_type))
        };
        let steps = graph.ancestors(&[keys], is_projected).into_iter();
        let rotary =
            graph.node(steps.filter(|&id| graph.node(id).op_type == "RotaryEmbedding").min()?);
        let declared = rotary.int("rotary_embedding_dim").and_then(|width| width.try_into().ok());
        // Both the standard operator and ONNX Runtime's have a table as their third input.
        let width = declared.filter(|&width| width > 0).or(table_width(graph, rotary.input(2)));
        Some(Self { interleaved: is_set(rotary, "interleaved"), width })
    }

    /// The channels that turn together in a head of `size` channels.
    pub(super) fn pairs(self, size: usize) -> impl Iterator<Item = (usize, usize)> {
        let half = self.width.unwrap_or(size).min(size) / 2;
        (0..half).map(move |pair| match self.interleaved {
            true => (2 * pair, 2 * pair + 1),
            false => (pair, pair + half),
        })
    }
}

/// A table of cosines or sines has a column for each pair.
fn table_width(graph: &Graph, table: Option<ValueId>) -> Option<usize> {
    let table = table?;
    let pairs = match graph.constant_value(table) {
        Some(tensor) => *tensor.dims().last()?,
        None => graph.value(table).tensor_type()?.shape?.last()?.fixed()?,
    };
    Some(2 * pairs)
}
