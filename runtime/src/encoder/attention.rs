//! Rewrites an encoder's attention as it loads, so that memory is linear in a text's length.
//!
//! ONNX Runtime's attention is linear only without a mask, and a bias has an entry for each two
//! tokens. A file needs both for clients that pad on either side. ortq pads on the right, and runs
//! a long text alone.

mod window;

use ortq_graph::grouped_attention::BIAS;
use ortq_graph::{
    Attribute, DataType, Graph, Model, Node, NodeId, Role, Signature, Tensor, TensorType, ValueId,
};

use self::window::Window;
use super::batches::CPU_TOKENS;
use crate::session::Adapted;
use crate::{Provider, Result, SessionOptions};

/// The index of MultiHeadAttention's `key_padding_mask` input.
const MASK: usize = 4;

/// `max_tokens` is the model's limit. With `stock_kernels` the file runs as it is written.
pub(super) fn adapt_encoder(
    mut model: Model,
    max_tokens: usize,
    options: &SessionOptions,
) -> Result<Adapted> {
    if options.stock_kernels || options.unoptimized || max_tokens <= CPU_TOKENS {
        return Adapted::for_model(model, options);
    }
    let mut is_changed = remove_causal_padding_bias(&mut model.graph)?;
    let mut adapted = Adapted::for_model(model.clone(), options)?;
    if options.provider == Provider::Cpu {
        let graph = adapted
            .rewritten
            .as_mut()
            .map_or(&mut model.graph, |rewritten| &mut rewritten.model.graph);
        is_changed |= unmask_long_texts(graph)?;
    }
    if is_changed && adapted.rewritten.is_none() {
        adapted.rewritten = Adapted::in_memory(model).rewritten;
    }
    Ok(adapted)
}

/// The first input of the node that writes `value`, if that is an `op_type`.
fn find_source(graph: &Graph, value: ValueId, op_type: &str) -> Option<ValueId> {
    graph.producer(value).filter(|node| node.op_type == op_type)?.input(0)
}

/// In causal attention no token sees the padding after it, so a bias that only hides padding is
/// redundant. Returns whether there was one.
fn remove_causal_padding_bias(graph: &mut Graph) -> Result<bool> {
    let mask = Signature::of(graph).input(Role::Mask).map(|port| port.value);
    let only_hides_padding = |node: &Node| {
        let row = find_source(graph, node.input(BIAS)?, "Expand")?;
        let by_key = find_source(graph, row, "Unsqueeze")?;
        let source = find_source(graph, find_source(graph, by_key, "Where")?, "Cast")?;
        let visible_bias = graph.constant_scalar(graph.producer(by_key)?.input(1)?)?;
        Some(Some(source) == mask && visible_bias == 0.0 && node.int("causal") != Some(0))
    };
    let nodes = graph
        .nodes()
        .filter(|(_, node)| node.is_grouped_attention() && only_hides_padding(node) == Some(true));
    let nodes: Vec<_> = nodes.map(|(id, node)| (id, node.clone())).collect();
    let is_changed = !nodes.is_empty();
    for (id, mut node) in nodes {
        node.inputs[BIAS] = None;
        graph.replace_node(id, node)?;
    }
    graph.prune();
    Ok(is_changed)
}

/// Puts each masked MultiHeadAttention in an If, whose branch for texts too long to share a batch
/// has no mask and no bias for each two tokens. Returns whether the graph has changed.
fn unmask_long_texts(graph: &mut Graph) -> Result<bool> {
    let signature = Signature::of(graph);
    let Some(mask) = signature.input(Role::Mask).map(|port| port.value) else { return Ok(false) };
    let window = Window::find(graph);
    let window_bias = window.map(|window| window.bias);
    let is_masked = |node: &Node| {
        node.op_type == "MultiHeadAttention"
            && node.outputs.len() == 1
            && node.input(MASK).and_then(|input| find_source(graph, input, "Cast")) == Some(mask)
            && (node.inputs.len() == MASK + 1 || node.inputs[MASK + 1..] == [window_bias])
    };
    let ids: Vec<NodeId> =
        graph.nodes().filter(|(_, node)| is_masked(node)).map(|(id, _)| id).collect();
    if ids.is_empty() && window.is_none() {
        return Ok(false);
    }
    let shape = graph.op("Shape", "long_text/shape", [mask], []);
    let length = apply_constant(graph, "Gather", shape, Tensor::scalar(1i64));
    let is_long = apply_constant(graph, "Greater", length, Tensor::scalar(CPU_TOKENS as i64));
    if let Some(window) = window {
        window.bound_bias(graph, length, &ids);
    }
    for id in ids {
        let masked = graph.node(id).clone();
        let long = build_branch(graph, &masked, "long", |branch, mut node| match window {
            Some(window) if node.input(MASK + 1).is_some() => {
                let length = branch.value_named(graph.value(length).name());
                window.attend_in_blocks(branch, node, length)
            }
            _ => {
                node.inputs.truncate(MASK);
                add_attention(branch, node)
            }
        })?;
        let choice = Node::new("If", &masked.name)
            .with_inputs([is_long])
            .with_outputs(masked.outputs.clone())
            .with_attribute("then_branch", long)
            .with_attribute("else_branch", build_branch(graph, &masked, "short", add_attention)?);
        graph.replace_node(id, choice)?;
    }
    graph.prune();
    Ok(true)
}

/// An operator whose second input is a constant, named after `graph` so that no branch shadows a name.
fn apply_constant(graph: &mut Graph, op_type: &str, x: ValueId, constant: Tensor) -> ValueId {
    let name = format!("{}/long_text/{op_type}", graph.name);
    let constant = graph.constant(&format!("{name}/constant"), constant);
    graph.op(op_type, &name, [x, constant], [])
}

/// Adds `node` with a new output, and returns that.
fn add_attention(graph: &mut Graph, mut node: Node) -> Result<ValueId> {
    let output = graph.add_value(&format!("{}/attended", node.name));
    node.outputs = vec![Some(output)];
    graph.add_node(node)?;
    Ok(output)
}

/// A subgraph that `build` fills from a copy of `node`, which reads its inputs from `outer`.
fn build_branch(
    outer: &Graph,
    node: &Node,
    suffix: &str,
    build: impl FnOnce(&mut Graph, Node) -> Result<ValueId>,
) -> Result<Attribute> {
    let (name, mut node) = (format!("{}/{suffix}", node.name), node.clone());
    let mut branch = Graph::new(&name);
    for input in node.inputs.iter_mut().flatten() {
        *input = branch.value_named(outer.value(*input).name());
    }
    node.name.clone_from(&name);
    let output = build(&mut branch, node)?;
    branch.add_output(output, &format!("{name}/output"), TensorType::any_shape(DataType::F32))?;
    Ok(Attribute::Graph(branch.into()))
}
