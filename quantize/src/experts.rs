//! Recognizes a mixture of experts by how its rows move.
//!
//! A Split whose sizes are computed in each run hands every expert its rows, and a Concat collects
//! them. Between the two, an expert's linear layers are sites like any other, with fewer rows.
//!
//! A node that each expert had of its own would run for the idle ones too. So an expert takes only
//! transforms that fold into weights, that its MatMul's kernel does, or that all have alike.

mod hoist;
mod pool;

use ortq_graph::{Graph, Node, NodeId, ValueId};

pub(crate) use self::hoist::hoist_common_steps;
pub(crate) use self::pool::{Pool, RARELY_REACHED};

/// What may lie between a router's MatMul and the choice that it decides.
const SCORING: [&str; 7] = ["Add", "Cast", "Flatten", "Identity", "Reshape", "Sigmoid", "Softmax"];

/// Whether this linear layer's outputs choose experts. Rounding would flip close choices.
pub(crate) fn is_router(graph: &Graph, layer: NodeId) -> bool {
    let mut scores: Vec<_> = graph.node(layer).writes().map(|value| (value, 0)).collect();
    while let Some((value, steps)) = scores.pop() {
        for node in graph.value(value).consumers().iter().map(|id| graph.node(*id)) {
            let is_bias = || node.reads().any(|read| graph.constant_value(read).is_some());
            match node.op_type.as_str() {
                "TopK" if node.input(0) == Some(value) => return true,
                "MoE" if node.input(1) == Some(value) => return true,
                "Add" if !is_bias() => {}
                op_type if steps < SCORING.len() && SCORING.contains(&op_type) => {
                    scores.extend(node.writes().map(|value| (value, steps + 1)));
                }
                _ => {}
            }
        }
    }
    false
}

/// Channels are counted by weights, so a Split whose sizes vary can only be of rows.
pub(crate) fn splits_rows(graph: &Graph, node: &Node) -> bool {
    node.op_type == "Split"
        && node.input(1).is_some_and(|sizes| graph.producer(sizes).is_some())
        && node.input(1).and_then(|sizes| graph.constant_value(sizes)).is_none()
}

/// Whether a node only picks, repeats or deals out whole rows of its first input.
pub(crate) fn picks_rows(graph: &Graph, node: &Node) -> bool {
    let has_three_axes = || {
        let reshape = graph.producer_of_type(node.input(0)?, "Reshape")?;
        Some(graph.constant_ints(reshape.input(1)?)?.len() == 3)
    };
    match (node.op_type.as_str(), node.int("axis").unwrap_or(0)) {
        ("Gather", 0) => true,
        ("Gather", 1) => has_three_axes() == Some(true),
        _ => splits_rows(graph, node),
    }
}

/// One expert's share of the sorted rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Share {
    /// How many rows each expert has. It is the same value throughout one mixture.
    pub counts: ValueId,
    pub expert: usize,
}

impl Share {
    /// The share that `value` is, as it leaves the Split.
    pub(crate) fn of(graph: &Graph, value: ValueId) -> Option<Self> {
        let split = graph.producer(value).filter(|node| splits_rows(graph, node))?;
        let expert = split.outputs.iter().position(|output| *output == Some(value))?;
        Some(Self { counts: split.input(1)?, expert })
    }
}
