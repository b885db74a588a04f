//! Replaces a Split and the gated SiLU on its halves with one SwiGLU node.
//!
//! ONNX Runtime fuses the activation but keeps the Split, which costs a launch in every layer.

use ortq_graph::{Graph, MICROSOFT_DOMAIN, Node, ValueId};

use crate::Result;

pub(super) fn fuse_swiglu(graph: &mut Graph) -> Result<()> {
    let matches = graph.nodes().filter_map(|(id, node)| {
        let fused = Node::new("SwiGLU", &node.name).in_domain(MICROSOFT_DOMAIN);
        Some((
            id,
            fused.with_inputs([match_swiglu(graph, node)?]).with_outputs(node.outputs.clone()),
        ))
    });
    for (id, fused) in matches.collect::<Vec<_>>() {
        graph.replace_node(id, fused)?;
    }
    graph.prune();
    Ok(())
}

/// The value that is split into `gate` and `up`, if `product` is `gate * sigmoid(gate) * up`.
fn match_swiglu(graph: &Graph, product: &Node) -> Option<ValueId> {
    let [Some(activated), Some(up)] = product.inputs[..] else { return None };
    let [Some(gate), Some(sigmoid)] = graph.producer_of_type(activated, "Mul")?.inputs[..] else {
        return None;
    };
    let split = graph.producer_of_type(gate, "Split")?;
    let has_equal_halves = split.input(1).is_none_or(|sizes| {
        matches!(graph.constant_ints(sizes).as_deref(), Some([first, second]) if first == second)
    });
    let is_match = product.op_type == "Mul"
        && graph.producer_of_type(sigmoid, "Sigmoid")?.input(0) == Some(gate)
        && split.outputs == [Some(gate), Some(up)]
        && split.int("axis") == Some(-1)
        && has_equal_halves;
    split.input(0).filter(|_| is_match)
}
