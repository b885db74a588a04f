//! Optimum's legacy exports hold two graphs, in two files or under one `If`: one for the prompt,
//! and one for cached steps that was traced on a single token. Given an empty cache, the second
//! serves for both, once any causal mask that the trace skipped is put back.

use super::walk::nodes_of;
use crate::{Attribute, Dim, Error, Graph, Node, Result, Tensor, TensorType, ValueId, names};

/// What causal masks are built with.
const COMPARISONS: [&str; 5] = ["Trilu", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"];

/// Replaces a merged decoder's `If` with its cached branch. Returns whether that lacks a causal mask.
pub(super) fn flatten_merged(graph: &mut Graph) -> Result<bool> {
    let Some(switch) = graph.find_value(names::USE_CACHE_BRANCH) else { return Ok(false) };
    let mut needs_mask = false;
    for (id, node) in
        nodes_of(graph, "If").into_iter().filter(|(_, node)| node.input(0) == Some(switch))
    {
        let (Some(Attribute::Graph(steps)), Some(Attribute::Graph(prompt))) =
            (node.attributes.get("then_branch"), node.attributes.get("else_branch"))
        else {
            return Err(Error::Invalid(format!("the If node `{}` lacks a branch", node.name)));
        };
        needs_mask |= lost_causal_mask(prompt, steps);
        graph.remove_node(id);
        inline(graph, steps, &node.outputs)?;
        free_lengths(graph);
    }
    if graph.value(switch).consumers().is_empty() {
        graph.set_inputs(graph.inputs().iter().copied().filter(|input| *input != switch).collect());
    }
    Ok(needs_mask)
}

fn inline(graph: &mut Graph, branch: &Graph, results: &[Option<ValueId>]) -> Result<()> {
    let outer: Vec<ValueId> =
        branch.values().map(|(_, value)| graph.value_named(value.name())).collect();
    for (id, value) in branch.values() {
        if let Some(tensor) = value.initializer() {
            graph.set_initializer(outer[id.0], tensor.clone());
        }
    }
    for (_, node) in branch.nodes() {
        let mut node = node.clone();
        node.inputs.iter_mut().chain(&mut node.outputs).flatten().for_each(|id| *id = outer[id.0]);
        graph.add_node(node)?;
    }
    for (made, wanted) in branch.outputs().iter().map(|id| outer[id.0]).zip(results) {
        if wanted.is_some_and(|wanted| wanted != made) {
            graph
                .add_node(Node::new("Identity", "").with_inputs([made]).with_outputs([*wanted]))?;
        }
    }
    Ok(())
}

/// Declares any number of new tokens where the trace declared one, and forgets the shapes inferred from that.
pub(super) fn free_lengths(graph: &mut Graph) {
    const ALL: &str = "past_sequence_length + sequence_length";
    for id in graph.values().map(|(id, _)| id).collect::<Vec<_>>() {
        let is_public = graph.inputs().contains(&id) || graph.outputs().contains(&id);
        let mut declared = graph.value(id).tensor_type().filter(|_| is_public);
        let length = match graph.value(id).name() {
            names::INPUT_IDS | names::POSITION_IDS | names::LOGITS => Some((1, "sequence_length")),
            names::ATTENTION_MASK => Some((1, ALL)),
            name if names::is_present(name) => Some((2, ALL)),
            _ => None,
        };
        if let (Some(TensorType { shape: Some(shape), .. }), Some((axis, name))) =
            (&mut declared, length)
            && let Some(dim) =
                shape.get_mut(axis).filter(|dim| dim.fixed().is_none_or(|size| size == 1))
        {
            *dim = Dim::named(name);
        }
        graph.set_type(id, declared);
    }
}

pub(super) fn lost_causal_mask(prompt: &Graph, steps: &Graph) -> bool {
    let comparisons = |graph: &Graph| {
        graph.nodes().filter(|(_, node)| COMPARISONS.contains(&node.op_type.as_str())).count()
    };
    comparisons(steps) < comparisons(prompt)
}

/// Hides later tokens from every Softmax, whose last two axes are the new tokens and all tokens.
pub(super) fn add_causal_mask(graph: &mut Graph) -> Result<()> {
    let softmaxes = nodes_of(graph, "Softmax");
    // One that was raised from before opset 13 no longer has those axes.
    let is_flattened = |(_, softmax): &(_, Node)| {
        let source = softmax.input(0).and_then(|scores| graph.producer(scores));
        source.is_some_and(|node| node.op_type == "Flatten")
    };
    let (Some(ids), Some(mask), false) = (
        graph.find_value(names::INPUT_IDS),
        graph.find_value(names::ATTENTION_MASK),
        softmaxes.is_empty() || softmaxes.iter().any(is_flattened),
    ) else {
        let reason = "the cached graph takes one token at a time; use decoder_model.onnx alone, or export again";
        return Err(Error::Unsupported(reason.to_owned()));
    };
    let zero = graph.constant("causal/zero", Tensor::scalar(0i64));
    let one = graph.constant("causal/one", Tensor::scalar(1i64));
    let [new, all] = [("causal/new", ids), ("causal/all", mask)].map(|(name, of)| {
        let shape = graph.op("Shape", &format!("{name}/shape"), [of], []);
        graph.op("Gather", name, [shape, one], [])
    });
    let past = graph.op("Sub", "causal/past", [all, new], []);
    let keys = graph.op("Range", "causal/keys", [zero, all, one], []);
    let queries = graph.op("Range", "causal/queries", [past, all, one], []);
    let axis = graph.constant("causal/axis", Tensor::vector([1i64]));
    let column = graph.op("Unsqueeze", "causal/column", [queries, axis], []);
    let visible = graph.op("LessOrEqual", "causal/visible", [keys, column], []);
    let hidden = graph.constant("causal/hidden", Tensor::scalar(f32::MIN));
    for (id, softmax) in softmaxes {
        let Some(scores) = softmax.input(0) else { continue };
        let masked =
            graph.op("Where", &format!("{}/causal", softmax.name), [visible, scores, hidden], []);
        graph.set_input(id, 0, masked);
    }
    Ok(())
}
