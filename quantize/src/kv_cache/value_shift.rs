//! Zero points for the values, which GroupQueryAttention's cache does not have.
//!
//! Attention's weights sum to one, so what is taken from every value can be added to its result.

use ndarray::{Array1, Array2, Axis, s};
use ortq_graph::grouped_attention::{HEAD_SINK, QUERIES, VALUES};
use ortq_graph::{Graph, Node, NodeId, Tensor};

use crate::error::Result;
use crate::transform::apply::with_vector;

pub(super) fn fits(attention: &Node) -> bool {
    attention.input(HEAD_SINK).is_none() && attention.int("smooth_softmax").unwrap_or(0) <= 0
}

/// Takes `shift`, which is `[cached heads, head size]`, from the node's values.
pub(super) fn insert(graph: &mut Graph, attention: NodeId, shift: &Array2<f32>) -> Result<()> {
    let node = graph.node(attention).clone();
    let heads = node.int("num_heads").and_then(|heads| usize::try_from(heads).ok()).unwrap_or(0);
    let group = heads / shift.nrows().max(1);
    let sources: Vec<_> =
        (0..shift.nrows()).flat_map(|head| std::iter::repeat_n(head, group)).collect();
    let restored = Array1::from_iter(shift.select(Axis(0), &sources));
    // Packed values follow the queries and keys.
    let (index, before) = if node.input(VALUES).is_some() {
        (VALUES, 0)
    } else {
        (QUERIES, restored.len() + shift.len())
    };
    let mut taken = Array1::zeros(before + shift.len());
    taken.slice_mut(s![before..]).assign(&shift.flatten());

    let Some((values, result)) = node.input(index).zip(node.output(0)) else { return Ok(()) };
    let shifted = with_vector(graph, "Sub", &format!("{}/shift_values", node.name), values, taken);
    graph.set_input(attention, index, shifted);
    let name = format!("{}/restore_values", node.name);
    let restored = graph.constant(&name, Tensor::from_array(restored));
    graph.insert_after(result, Node::new("Add", &name).with_inputs([restored]))?;
    Ok(())
}
