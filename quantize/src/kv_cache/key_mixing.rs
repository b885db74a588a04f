//! The online Hadamard transform of queries and keys (QuaRot, Ashkboos et al., arXiv:2404.00456).
//!
//! A few channels are large in both, and their rounding would outweigh that of all the others. One
//! orthogonal matrix on both spreads them over the head and leaves the scores as they are. It must
//! follow the rotary encoding, so it cannot be folded into a weight.

use ndarray::Array2;
use ortq_graph::grouped_attention::{KEYS, QUERIES};
use ortq_graph::{Attribute, Graph, Node, NodeId, Tensor, ValueId};

use crate::error::Result;

/// Whether queries and keys reach this GroupQueryAttention in their final form.
pub(super) fn fits(attention: &Node) -> bool {
    attention.int("do_rotary").unwrap_or(0) == 0
}

/// Multiplies each head of the node's queries and keys by `rotation`.
pub(super) fn insert(graph: &mut Graph, attention: NodeId, rotation: &Array2<f32>) -> Result<()> {
    let node = graph.node(attention).clone();
    let name = |step: &str| format!("{}/{step}", node.name);
    let (Some(packed), None) = (node.input(QUERIES), node.input(KEYS)) else {
        for (index, part) in ["queries", "keys"].into_iter().enumerate() {
            let Some(input) = node.input(index) else { continue };
            let mixed = mix(graph, &name(part), input, rotation);
            graph.set_input(attention, index, mixed);
        }
        return Ok(());
    };
    let [queries, keys] = ["num_heads", "kv_num_heads"]
        .map(|heads| node.int(heads).unwrap_or(0) * rotation.nrows() as i64);
    let [scored, values] = split(graph, &name("split"), packed, [queries + keys, keys])?;
    let mixed = mix(graph, &name("queries_keys"), scored, rotation);
    let [queries, keys] = split(graph, &name("split_keys"), mixed, [queries, keys])?;
    for (index, part) in [queries, keys, values].into_iter().enumerate() {
        graph.set_input(attention, index, part);
    }
    Ok(())
}

fn split(graph: &mut Graph, name: &str, x: ValueId, widths: [i64; 2]) -> Result<[ValueId; 2]> {
    let widths = graph.constant(&format!("{name}/widths"), Tensor::vector(widths));
    let parts = [0, 1].map(|part| graph.add_value(&format!("{name}/output_{part}")));
    let node = Node::new("Split", name).with_attribute("axis", Attribute::Int(-1));
    graph.add_node(node.with_inputs([x, widths]).with_outputs(parts))?;
    Ok(parts)
}

/// `x` is `[batch, tokens, heads x head size]`.
fn mix(graph: &mut Graph, name: &str, x: ValueId, rotation: &Array2<f32>) -> ValueId {
    let size = rotation.nrows();
    let mut shared = |what: &str, tensor: Tensor| {
        let name = format!("key_mixing/{size}/{what}");
        graph.find_value(&name).unwrap_or_else(|| graph.constant(&name, tensor))
    };
    let by_head = shared("by_head", Tensor::vector([0, 0, -1, size as i64]));
    let joined = shared("joined", Tensor::vector([0i64, 0, -1]));
    let rotation = shared("rotation", Tensor::from_array(rotation.clone()));
    let heads = graph.op("Reshape", &format!("{name}/heads"), [x, by_head], []);
    let mixed = graph.op("MatMul", &format!("{name}/spread"), [heads, rotation], []);
    graph.op("Reshape", &format!("{name}/channels"), [mixed, joined], [])
}
