//! Removes what exporters leave between a weight and its use, and gives every node a name.

use std::collections::HashSet;

use super::walk::nodes_of;
use crate::{Attribute, DataType, Graph, Node, NodeId, Result, Tensor, ValueId};

/// Operators whose outputs have the element type of their first input.
const TYPE_KEEPING: [&str; 29] = [
    "Add",
    "Concat",
    "Div",
    "Erf",
    "Expand",
    "Gather",
    "Gelu",
    "Gemm",
    "Identity",
    "LayerNormalization",
    "MatMul",
    "Mul",
    "Neg",
    "Pow",
    "RMSNormalization",
    "Reciprocal",
    "ReduceMean",
    "Relu",
    "Reshape",
    "Sigmoid",
    "Slice",
    "Softmax",
    "Split",
    "Sqrt",
    "Squeeze",
    "Sub",
    "Tanh",
    "Transpose",
    "Unsqueeze",
];

pub(super) fn simplify(graph: &mut Graph) -> Result<()> {
    fix_weights_given_as_inputs(graph);
    lift_constants(graph);
    remove_no_ops(graph)?;
    forget_inner_types(graph);
    fold_gain_offsets(graph)?;
    spell_out_private_norms(graph)
}

/// Some exporters list every weight as an input that a caller could override.
fn fix_weights_given_as_inputs(graph: &mut Graph) {
    let is_weight = |id: &ValueId| {
        graph.value(*id).initializer().is_some_and(|tensor| tensor.dtype().is_float())
    };
    graph.set_inputs(graph.inputs().iter().copied().filter(|id| !is_weight(id)).collect());
}

fn lift_constants(graph: &mut Graph) {
    for (id, node) in nodes_of(graph, "Constant") {
        let tensor = match node.attributes.values().next() {
            Some(Attribute::Tensor(tensor)) => tensor.clone(),
            Some(Attribute::Float(value)) => Tensor::scalar(*value),
            Some(Attribute::Int(value)) => Tensor::scalar(*value),
            Some(Attribute::Floats(values)) => Tensor::vector(values.clone()),
            Some(Attribute::Ints(values)) => Tensor::vector(values.clone()),
            _ => continue,
        };
        replace_with_constant(graph, id, tensor);
    }
}

fn replace_with_constant(graph: &mut Graph, id: NodeId, tensor: Tensor) {
    if let Some(output) =
        graph.node(id).output(0).filter(|output| !graph.outputs().contains(output))
    {
        graph.remove_node(id);
        graph.set_initializer(output, tensor);
    }
}

/// Removes Identity, and each Cast to a type that its input is known to have.
fn remove_no_ops(graph: &mut Graph) -> Result<()> {
    let declared = |id: ValueId| {
        let value = graph.value(id);
        value.initializer().map(Tensor::dtype).or_else(|| Some(value.tensor_type()?.dtype))
    };
    let mut floats: HashSet<_> = graph
        .values()
        .map(|(id, _)| id)
        .filter(|id| declared(*id) == Some(DataType::F32))
        .collect();
    for id in graph.topological_order()? {
        let node = graph.node(id);
        let (Some(input), Some(output), true) =
            (node.input(0), node.output(0), node.domain.is_empty())
        else {
            continue;
        };
        let cast = node.cast_type();
        let from = floats
            .contains(&input)
            .then_some(DataType::F32)
            .or(graph.constant_value(input).map(Tensor::dtype));
        if cast == Some(DataType::F32)
            || (from == Some(DataType::F32) && TYPE_KEEPING.contains(&node.op_type.as_str()))
        {
            floats.extend(node.writes());
        }
        if node.op_type == "Identity" || (cast.is_some() && cast == from) {
            bypass(graph, id, input, output)?;
        }
    }
    Ok(())
}

fn bypass(graph: &mut Graph, id: NodeId, input: ValueId, output: ValueId) -> Result<()> {
    let is_captured = graph
        .value(output)
        .consumers()
        .iter()
        .any(|reader| graph.node(*reader).captures.contains(&output));
    if !is_captured && !graph.outputs().contains(&output) {
        graph.remove_node(id);
        graph.replace_uses(output, input)?;
    }
    Ok(())
}

/// Some exporters declare wrong shapes, which fail `onnx.checker` and mislead ONNX Runtime's reuse
/// of buffers. Both infer the right ones by themselves.
fn forget_inner_types(graph: &mut Graph) {
    for id in graph.values().map(|(id, _)| id).collect::<Vec<_>>() {
        if !graph.inputs().contains(&id) && !graph.outputs().contains(&id) {
            graph.set_type(id, None);
        }
    }
}

/// Gemma's norms scale by `1 + weight`, which some exporters leave to be computed.
fn fold_gain_offsets(graph: &mut Graph) -> Result<()> {
    for (id, node) in nodes_of(graph, "Add") {
        let parts = |vector: usize| {
            let weight = graph.constant_value(node.input(vector)?)?;
            let offset = node
                .input(1 - vector)
                .filter(|id| graph.constant_value(*id).is_some_and(|t| t.dims().len() <= 1))?;
            (weight.dtype() == DataType::F32 && weight.dims().len() == 1)
                .then_some((weight, graph.constant_scalar(offset)?))
        };
        if let Some((weight, offset)) = parts(0).or_else(|| parts(1)) {
            let gain: Vec<f32> = weight.to_f32()?.iter().map(|value| value + offset).collect();
            replace_with_constant(graph, id, Tensor::vector(gain));
        }
    }
    Ok(())
}

/// onnxruntime-genai's builder puts this operator in the standard domain, where no specification
/// has it. Spelled out it is valid ONNX, and ONNX Runtime fuses it again.
fn spell_out_private_norms(graph: &mut Graph) -> Result<()> {
    for (id, node) in nodes_of(graph, "SimplifiedLayerNormalization") {
        let (Some(x), Some(gain), Some(output)) = (node.input(0), node.input(1), node.output(0))
        else {
            continue;
        };
        if node.writes().count() > 1 || node.int("axis").unwrap_or(-1) != -1 {
            continue;
        }
        let step = |step: &str| format!("{}/{step}", node.name);
        let mut value = x;
        for (op_type, name, constant) in [
            ("Pow", "square", Tensor::scalar(2f32)),
            ("ReduceMean", "mean", Tensor::vector([-1i64])),
            ("Add", "epsilon", Tensor::scalar(node.float("epsilon").unwrap_or(1e-5))),
        ] {
            let constant = graph.constant(&format!("{}/constant", step(name)), constant);
            value = graph.op(op_type, &step(name), [value, constant], []);
        }
        let root = graph.op("Sqrt", &step("root"), [value], []);
        let unit = graph.op("Div", &step("divide"), [x, root], []);
        graph.replace_node(
            id,
            Node::new("Mul", &node.name).with_inputs([unit, gain]).with_outputs([output]),
        )?;
    }
    Ok(())
}

/// Names an unnamed node after its weight or its output, since users exclude nodes by name.
pub(super) fn name_nodes(graph: &mut Graph) -> Result<()> {
    let unnamed = graph.nodes().filter(|(_, node)| node.name.is_empty());
    for (id, mut node) in unnamed.map(|(id, node)| (id, node.clone())).collect::<Vec<_>>() {
        let name = |id: &ValueId| graph.value(*id).name();
        let module = node.inputs.iter().flatten().find_map(|id| name(id).strip_suffix(".weight"));
        let output = node.outputs.iter().flatten().next().map_or("", name);
        let traced = output.strip_suffix("_output_0").map(str::to_owned);
        node.name =
            traced.unwrap_or_else(|| format!("{}/{}", module.unwrap_or(output), node.op_type));
        graph.replace_node(id, node)?;
    }
    Ok(())
}
