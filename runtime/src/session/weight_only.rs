//! Rewrites QDQ MatMuls to the form that CUDA fuses: a float activation and a quantized weight.
//!
//! CUDA has no integer kernel for static QDQ. It would round each activation, then dequantize it and
//! the whole weight on every run.

use std::ptr;

use ortq_graph::{Graph, MatMulForm, NodeId, QuantizedMatMul, ValueId};

use crate::Result;

/// The zero-point input of DequantizeLinear.
const ZERO_POINTS: usize = 2;

/// Returns whether `graph` changed.
pub(super) fn make_weight_only(graph: &mut Graph) -> Result<bool> {
    let ids: Vec<_> = list_weight_matmuls(graph).map(|matmul| matmul.id).collect();
    let mut is_changed = false;
    for id in ids {
        is_changed |= bypass_activation_quantizer(graph, id)?;
        is_changed |= remove_computed_zero_points(graph, id)?;
    }
    graph.prune();
    Ok(is_changed)
}

fn list_weight_matmuls(graph: &Graph) -> impl Iterator<Item = QuantizedMatMul<'_>> {
    QuantizedMatMul::all(graph).into_iter().filter(move |matmul| {
        ptr::eq(matmul.graph, graph)
            && matmul.form == MatMulForm::MatMul
            && matmul.weight.stored().is_some()
    })
}

fn bypass_activation_quantizer(graph: &mut Graph, id: NodeId) -> Result<bool> {
    let Some(matmul) = QuantizedMatMul::at(graph, id) else { return Ok(false) };
    let mut node = matmul.node.clone();
    if let Some(terms) = matmul.two_terms() {
        (node.inputs[0], node.outputs) = (Some(terms.quantizer.input), vec![Some(terms.output)]);
        graph.remove_node(terms.sum);
    } else if let Some(quantizer) = matmul.activation.and_then(|input| input.static_quantizer()) {
        node.inputs[0] = Some(quantizer.input);
    } else {
        return Ok(false);
    }
    graph.replace_node(id, node)?;
    Ok(true)
}

/// All-zero zero points are written only for a processor option. Without them, MatMulNBits uses
/// its symmetric kernel.
fn remove_computed_zero_points(graph: &mut Graph, id: NodeId) -> Result<bool> {
    let dequantizer = QuantizedMatMul::at(graph, id).and_then(|matmul| matmul.weight.dequantizer());
    let Some((id, node)) = dequantizer else { return Ok(false) };
    if !node.input(ZERO_POINTS).is_some_and(|value| is_filled_with_zero(graph, value)) {
        return Ok(false);
    }
    let mut node = node.clone();
    node.inputs.truncate(ZERO_POINTS);
    graph.replace_node(id, node)?;
    Ok(true)
}

fn is_filled_with_zero(graph: &Graph, value: ValueId) -> bool {
    let fill = graph.producer_of_type(value, "ConstantOfShape");
    matches!(
        fill.and_then(|node| node.attributes.get("value")),
        Some(ortq_graph::Attribute::Tensor(tensor)) if tensor.to_vec::<i8>().is_ok_and(|fill| fill == [0])
    )
}
