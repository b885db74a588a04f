//! Small questions about how a graph is wired, which several checks ask.

use ortq_graph::{DataType, Graph, Node, QuantizedMatMul, Scope, ValueId};

use crate::max_kl;

/// A node's name or, as names are optional, its output's.
pub(super) fn label(graph: &Graph, node: &Node) -> String {
    match node.writes().next() {
        Some(output) if node.name.is_empty() => graph.value(output).name().to_owned(),
        _ => node.name.clone(),
    }
}

pub(super) fn is(node: &Node, op_types: &[&str]) -> bool {
    op_types.contains(&node.op_type.as_str())
}

/// The float value of which this one is the rounded copy.
pub(super) fn before_rounding(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let integers = graph.producer(value).filter(|node| node.is_dequantize())?.input(0)?;
    graph.producer(integers).filter(|node| node.is_quantize())?.input(0)
}

/// The rounded copy of a value, if that is all that reads it.
pub(super) fn after_rounding(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let next = |value, is_wanted: fn(&Node) -> bool| {
        Some(graph.node(graph.sole_consumer(value)?)).filter(|node| is_wanted(node))?.output(0)
    };
    next(next(value, Node::is_quantize)?, Node::is_dequantize)
}

/// The quantized MatMuls of linear layers: those with a stored weight, in any branch.
pub(super) fn linear_layers(graph: &Graph) -> Vec<QuantizedMatMul<'_>> {
    let mut layers = QuantizedMatMul::all(graph);
    layers.retain(|layer| {
        layer.weight.stored().is_some_and(|weight| !layer.is_qdq() || weight.dims().len() == 2)
    });
    layers
}

/// Those of them that are written with DequantizeLinear, outside any branch.
pub(super) fn outer_qdq_layers(graph: &Graph) -> Vec<QuantizedMatMul<'_>> {
    let mut layers = linear_layers(graph);
    layers.retain(|layer| layer.is_qdq() && std::ptr::eq(layer.graph, graph));
    layers
}

fn any_node(graph: &Graph, holds: impl Fn(&Node) -> bool) -> bool {
    Scope::all(graph).iter().flat_map(|scope| scope.graph().nodes()).any(|(_, node)| holds(node))
}

pub(super) fn is_quantized(graph: &Graph) -> bool {
    let marks = ["Quantize", "quantize", "QLinear", "NBits", "Integer", "QGemm"];
    any_node(graph, |node| marks.iter().any(|mark| node.op_type.contains(mark)))
}

/// The limit of the preset that writes a graph of this precision.
pub(super) fn usual_max_kl(graph: &Graph) -> f64 {
    let rounds = |node: &Node| node.is_quantize() || node.op_type.starts_with("DynamicQuantize");
    if has_four_bits(graph) {
        max_kl::W4
    } else if any_node(graph, rounds) {
        max_kl::W8A8
    } else {
        max_kl::W8
    }
}

fn has_four_bits(graph: &Graph) -> bool {
    let mut tensors = graph.values().filter_map(|(_, value)| value.initializer());
    tensors.any(|tensor| matches!(tensor.dtype(), DataType::I4 | DataType::U4))
        || QuantizedMatMul::all(graph).iter().any(|one| matches!(one.weight.bits(), Some(..8)))
}
