//! Rewrites a decoder's graph so that attention takes each row's length in place of a mask.
//!
//! With no bias, attention runs on CUDA's fused kernels. And no shape of a decoding step depends on
//! the position, so one session can both read prompts and replay steps.

use ortq_folder::Config;
use ortq_graph::grouped_attention::{BIAS, LAST_SLOTS, TOTAL_LENGTH};
use ortq_graph::{DataType, Dim, Graph, Node, NodeId, Role, Signature, TensorType, ValueId, names};

use crate::Result;
use crate::decoder::layout::Layout;

/// Returns `false` if the graph needs its mask, or if a step's shapes depend on its data. `graph` is
/// then unusable.
pub(super) fn make_ragged(graph: &mut Graph, config: &Config) -> Result<bool> {
    let (layout, signature) = (Layout::read(graph, config)?, Signature::of(graph));
    let Some(mask) = signature.input(Role::Mask).map(|port| port.value) else { return Ok(false) };
    let attention = graph.nodes().filter(|(_, node)| node.is_grouped_attention());
    let attention: Vec<_> = attention.map(|(id, _)| id).collect();
    let has_plain_bias =
        |id: &NodeId| graph.node(*id).input(BIAS).is_none_or(|bias| only_pads(graph, bias, mask));
    let is_supported = layout.in_place
        && !layout.has(Role::CachePositions)
        && layout.vocab_size.is_some()
        && signature.states.iter().all(|pair| pair.appender(graph).is_some())
        && attention.iter().all(has_plain_bias);
    if !is_supported {
        return Ok(false);
    }

    feed_lengths(graph, &attention)?;
    if let Some(count) = signature.input(Role::LogitsToKeep) {
        if count.declared != Some(TensorType::new(DataType::I64, [])) {
            return Ok(false);
        }
        feed_count_as_size(graph, count.value)?;
    }
    graph.prune();
    remove_input(graph, mask);
    let is_steady = graph.nodes().all(|(_, node)| has_steady_shapes(graph, node));
    Ok(is_steady && graph.value(mask).consumers().is_empty())
}

/// Whether the shapes of its results are the same for any data. Experts' shares of the tokens are not.
fn has_steady_shapes(graph: &Graph, node: &Node) -> bool {
    match node.op_type.as_str() {
        "NonZero" | "Compress" | "Unique" => false,
        "Split" => node.input(1).is_none_or(|sizes| graph.constant_value(sizes).is_some()),
        _ => node.subgraphs().next().is_none(),
    }
}

/// Whether the bias is zero wherever the mask is set.
fn only_pads(graph: &Graph, mut bias: ValueId, mask: ValueId) -> bool {
    while let Some(node) = graph.producer(bias) {
        let (Some(first), second) = (node.input(0), node.input(1)) else { break };
        let second = second.and_then(|value| graph.constant_scalar(value));
        match node.op_type.as_str() {
            "Cast" | "Expand" | "Unsqueeze" => bias = first,
            "Max" if node.inputs.len() == 2 && second.is_some_and(|floor| floor <= 0.0) => {
                bias = first;
            }
            "Where" if second == Some(0.0) => {
                let cast = graph.producer_of_type(first, "Cast");
                return cast.and_then(|cast| cast.input(0)).unwrap_or(first) == mask;
            }
            _ => break,
        }
    }
    false
}

fn feed_lengths(graph: &mut Graph, attention: &[NodeId]) -> Result<()> {
    let per_row = TensorType::new(DataType::I32, [Dim::named("rows")]);
    let last_slots = graph.add_input(names::LAST_SLOTS, per_row);
    let total_length = graph.add_input(names::TOTAL_LENGTH, TensorType::new(DataType::I32, []));
    for &id in attention {
        let mut node = graph.node(id).clone();
        node.inputs.resize(node.inputs.len().max(BIAS + 1), None);
        node.inputs[LAST_SLOTS] = Some(last_slots);
        node.inputs[TOTAL_LENGTH] = Some(total_length);
        node.inputs[BIAS] = None;
        while node.inputs.last() == Some(&None) {
            node.inputs.pop();
        }
        graph.replace_node(id, node)?;
    }
    Ok(())
}

/// Arithmetic on an input's value would run on the device and be copied to the host, which cannot be
/// captured. Arithmetic on a size stays on the host.
fn feed_count_as_size(graph: &mut Graph, count: ValueId) -> Result<()> {
    let declared = TensorType::new(DataType::I32, [Dim::named("kept_positions")]);
    let positions = graph.add_input(names::KEPT_POSITIONS, declared);
    let size = graph.op("Size", "ortq/logits_to_keep", [positions], []);
    graph.replace_uses(count, size)?;
    remove_input(graph, count);
    Ok(())
}

fn remove_input(graph: &mut Graph, input: ValueId) {
    graph.set_inputs(graph.inputs().iter().copied().filter(|&id| id != input).collect());
}
