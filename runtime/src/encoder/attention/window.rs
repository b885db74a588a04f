//! Sliding-window attention, as in ModernBERT, without a bias for each two tokens of a long text.

use ndarray::Array4;
use ortq_graph::{Attribute, DataType, Graph, MICROSOFT_DOMAIN, Node, NodeId, Tensor, ValueId};

use super::{CPU_TOKENS, add_attention, apply_constant, find_source};
use crate::Result;

/// The queries that are computed together, against the keys within reach of any of them.
const BLOCK_TOKENS: i64 = 64;
/// A wider window gains nothing from blocks.
const MAX_REACH: i64 = 4096;

/// The bias `Unsqueeze(Cast(Abs(distances) > reach) * hidden)`, as ortq exports it.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub bias: ValueId,
    /// How many tokens to each side a query sees.
    reach: i64,
    /// The bias of the other tokens.
    hidden: f32,
    /// The Abs node.
    magnitude: NodeId,
}

impl Window {
    pub fn find(graph: &Graph) -> Option<Self> {
        graph.nodes().filter(|(_, node)| node.op_type == "Unsqueeze").find_map(|(_, node)| {
            let product = node.input(0)?;
            let is_far = find_source(graph, find_source(graph, product, "Mul")?, "Cast")?;
            let magnitudes = find_source(graph, is_far, "Greater")?;
            let positions = find_source(graph, find_source(graph, magnitudes, "Abs")?, "Sub")?;
            find_source(graph, positions, "Range")?;
            let reach = *graph.constant_ints(graph.producer(is_far)?.input(1)?)?.first()?;
            let window = Self {
                bias: node.output(0)?,
                reach,
                hidden: graph.constant_scalar(graph.producer(product)?.input(1)?)?,
                magnitude: graph.value(magnitudes).producer()?,
            };
            (0..=MAX_REACH).contains(&reach).then_some(window)
        })
    }

    /// Gives ortq's kernels a bias with one entry for each distance. If the only other readers are
    /// `short_readers`, which will read it for short texts alone, the full bias is bounded to those.
    /// `length` is the number of tokens.
    pub fn bound_bias(self, graph: &mut Graph, length: ValueId, short_readers: &[NodeId]) {
        let one = graph.constant("window/one", Tensor::scalar(1i64));
        let first = graph.op("Sub", "window/first_distance", [one, length], []);
        let distances = graph.op("Range", "window/distances", [first, length, one], []);
        let magnitudes = graph.op("Abs", "window/magnitudes", [distances], []);
        let is_far = apply_constant(graph, "Greater", magnitudes, Tensor::scalar(self.reach));
        let far = cast_value(graph, is_far, DataType::F32);
        let row = apply_constant(graph, "Mul", far, Tensor::scalar(self.hidden));
        let by_distance = apply_constant(graph, "Unsqueeze", row, Tensor::vector([0i64, 1, 2]));
        let mut is_bounded = true;
        for id in graph.value(self.bias).consumers().to_vec() {
            let node = graph.node(id);
            match node.inputs.iter().position(|input| *input == Some(self.bias)) {
                Some(index) if !is_stock(node) => graph.set_input(id, index, by_distance),
                _ => is_bounded &= short_readers.contains(&id),
            }
        }
        if is_bounded {
            let count = apply_constant(graph, "Min", length, Tensor::scalar(CPU_TOKENS as i64));
            let keys = count_up_to(graph, count, 1);
            let queries = apply_constant(graph, "Unsqueeze", keys, Tensor::vector([1i64]));
            let distances = graph.op("Sub", "window/short_distances", [keys, queries], []);
            graph.set_input(self.magnitude, 0, distances);
        }
    }

    /// Adds the MultiHeadAttention `node` for one unpadded text of `length` tokens, as a batch of
    /// blocks of queries.
    pub fn attend_in_blocks(
        self,
        graph: &mut Graph,
        node: Node,
        length: ValueId,
    ) -> Result<ValueId> {
        let starts = count_up_to(graph, length, BLOCK_TOKENS);
        let starts = apply_constant(graph, "Unsqueeze", starts, Tensor::vector([1i64]));
        let last = apply_constant(graph, "Sub", length, Tensor::scalar(1i64));
        // For each block, the nearest existing token to each offset from its start, and whether that is exact.
        let mut locate_tokens = |offsets: std::ops::Range<i64>| {
            let indices =
                apply_constant(graph, "Add", starts, Tensor::vector(Vec::from_iter(offsets)));
            let clamped = apply_constant(graph, "Max", indices, Tensor::scalar(0i64));
            let clamped = add_operator(graph, "Min", [clamped, last], []);
            (clamped, add_operator(graph, "Equal", [indices, clamped], []))
        };
        let (query_indices, _) = locate_tokens(0..BLOCK_TOKENS);
        let (key_indices, key_exists) = locate_tokens(-self.reach..BLOCK_TOKENS + self.reach);

        let mut inputs = Vec::new();
        for (input, indices) in node.reads().zip([query_indices, key_indices, key_indices]) {
            let rows = apply_constant(graph, "Squeeze", input, Tensor::vector([0i64]));
            inputs.push(Some(add_operator(graph, "Gather", [rows, indices], [])));
        }
        let (block, reach) = (BLOCK_TOKENS as usize, self.reach as usize);
        let bias = Array4::from_shape_fn((1, 1, block, block + 2 * reach), |(_, _, query, key)| {
            if key.abs_diff(query + reach) > reach { self.hidden } else { 0.0 }
        });
        let bias = graph.constant(&format!("{}/bias", node.name), Tensor::from_array(bias));
        inputs.extend([None, Some(cast_value(graph, key_exists, DataType::I32)), Some(bias)]);
        let mut blocked = node;
        blocked.inputs = inputs;
        let blocks = add_attention(graph, blocked)?;
        let rows = add_operator(graph, "Flatten", [blocks], [("axis", Attribute::Int(2))]);
        let positions = count_up_to(graph, length, 1);
        let positions = apply_constant(graph, "Unsqueeze", positions, Tensor::vector([0i64]));
        Ok(add_operator(graph, "Gather", [rows, positions], []))
    }
}

fn is_stock(node: &Node) -> bool {
    ["", MICROSOFT_DOMAIN].contains(&node.domain.as_str())
}

fn add_operator<const N: usize, const M: usize>(
    graph: &mut Graph,
    op_type: &str,
    inputs: [ValueId; N],
    attributes: [(&str, Attribute); M],
) -> ValueId {
    graph.op(op_type, &format!("{}/window/{op_type}", graph.name), inputs, attributes)
}

fn cast_value(graph: &mut Graph, x: ValueId, dtype: DataType) -> ValueId {
    add_operator(graph, "Cast", [x], [("to", Attribute::Int(dtype.0.into()))])
}

/// The multiples of `step` below `end`.
fn count_up_to(graph: &mut Graph, end: ValueId, step: i64) -> ValueId {
    let name = format!("{}/window/range", graph.name);
    let [start, step] = [0, step].map(|value| graph.constant(&name, Tensor::scalar(value)));
    add_operator(graph, "Range", [start, end, step], [])
}
