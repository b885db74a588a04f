//! The weights that no linear layer holds, and that therefore stay in float.

use std::collections::HashSet;

use ortq_graph::{Node, Scope, Tensor, ValueId};

use crate::float_model::FloatModel;

#[derive(Clone)]
pub(crate) struct LeftOut {
    pub node: String,
    pub op_type: String,
    /// A weight that several nodes read counts for the first.
    pub parameters: usize,
}

/// Call it before any transform, whose own matrices are not the model's weights.
pub(super) fn find(float_model: &FloatModel) -> Vec<LeftOut> {
    let graph = float_model.graph();
    let layers: HashSet<_> = float_model.layers.iter().map(|layer| layer.node).collect();
    let (mut found, mut counted) = (Vec::new(), HashSet::new());
    for scope in Scope::all(graph) {
        for (id, node) in scope.graph().nodes() {
            let is_layer = std::ptr::eq(scope.graph(), graph) && layers.contains(&id);
            let inputs = weight_slots(node).iter().filter_map(|slot| node.input(*slot));
            let weights: Vec<_> = inputs.filter_map(|input| weight(&scope, input)).collect();
            if !is_layer && !weights.is_empty() {
                let new =
                    weights.into_iter().filter(|one| counted.insert(std::ptr::from_ref(*one)));
                found.push(LeftOut {
                    node: node.name.clone(),
                    op_type: node.op_type.clone(),
                    parameters: new.map(Tensor::element_count).sum(),
                });
            }
        }
    }
    found
}

/// The inputs at which an operator can multiply by learned weights.
fn weight_slots(node: &Node) -> &'static [usize] {
    match node.op_type.as_str() {
        "MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm" => &[0, 1],
        "Einsum" => &[0, 1, 2],
        "Conv" | "FusedConv" | "ConvTranspose" | "CausalConvWithState" => &[1],
        "Attention" if !node.domain.is_empty() => &[1],
        "LSTM" | "GRU" | "RNN" => &[1, 2],
        "MoE" => &[2, 4, 6],
        _ => &[],
    }
}

/// The stored weight that a value is, or is a part of, as one expert's matrix is of them all.
fn weight<'a>(scope: &Scope<'a>, value: ValueId) -> Option<&'a Tensor> {
    let mut origin = scope.origin(value);
    let mut least_rank = 2;
    while let Some(node) = origin.producer().filter(|_| origin.constant().is_none()) {
        match node.op_type.as_str() {
            // Rows gathered from a matrix are embeddings.
            "Gather" => least_rank += 1,
            "Slice" | "Split" | "Expand" | "Tile" => {}
            _ => return None,
        }
        origin = origin.scope.origin(node.input(0)?);
    }
    // A vector under any shape, such as rotary frequencies, is not a layer's weight.
    let rank = |tensor: &Tensor| tensor.dims().iter().filter(|size| **size > 1).count();
    origin.constant().filter(|tensor| tensor.dtype().is_float() && rank(tensor) >= least_rank)
}
