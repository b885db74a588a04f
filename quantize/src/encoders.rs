//! What differs where the model is an embedder, a reranker or a classifier.

use std::collections::HashSet;

use ortq_graph::{Graph, Node, NodeId, Product};
use ortq_runtime::EncoderTask;

use crate::settings::{Preset, Settings, Target};

/// A classifier's answers are few and mostly certain, so a measure of them needs more samples.
const SENSITIVITY_SAMPLES: usize = 24;
const MIN_STATIC_SHARE: f64 = 0.9;
/// An answer is the best of thousands of spans, so near-ties are far more common than among labels.
const ANSWER_TWO_TERM_FRACTION: f64 = 0.5;

impl Settings {
    /// The same settings, with an encoder's defaults for the keys of mixed precision that are not
    /// set. `target_kl` is then in the [task's own measure](EncoderTask::divergence).
    pub fn for_encoder(&self, task: EncoderTask) -> Self {
        let is_for_answers = task == EncoderTask::QuestionAnswering;
        let at_8_bits = match task {
            EncoderTask::Embedding | EncoderTask::QuestionAnswering => 0.0005,
            _ => 0.001,
        };
        let mut activations = self.activations.clone();
        if is_for_answers && self.preset == Preset::W8a8 && self.target != Target::Cuda {
            activations.two_term_share.get_or_insert(ANSWER_TWO_TERM_FRACTION);
        }
        let target = if self.preset == Preset::W4 { 20.0 * at_8_bits } else { at_8_bits };
        Self {
            activations,
            target_kl: self.target_kl.or(Some(target)),
            min_static_share: self.min_static_share.or(Some(MIN_STATIC_SHARE)),
            sensitivity_samples: self.sensitivity_samples.or(Some(SENSITIVITY_SAMPLES)),
            ..self.clone()
        }
    }
}

/// An encoder's nodes that work on one vector for each text. They take no time to speak of, and
/// calibration gives them only a row a sample.
pub(crate) fn after_pooling(graph: &Graph) -> HashSet<NodeId> {
    let mut pooled = HashSet::new();
    if !matches!(EncoderTask::of(graph, None), Ok(Some(_))) {
        return pooled;
    }
    let mut after_a_layer = HashSet::new();
    for id in graph.topological_order().unwrap_or_default() {
        let node = graph.node(id);
        let follows = |marked: &HashSet<NodeId>| {
            node.reads()
                .filter_map(|value| graph.value(value).producer())
                .any(|one| marked.contains(&one))
        };
        if follows(&pooled) || follows(&after_a_layer) && drops_token_axis(graph, node) {
            pooled.insert(id);
        }
        if follows(&after_a_layer) || Product::of(graph, id).is_some() {
            after_a_layer.insert(id);
        }
    }
    pooled
}

fn drops_token_axis(graph: &Graph, node: &Node) -> bool {
    match node.op_type.as_str() {
        "Gather" => {
            let index = node.input(1).and_then(|index| graph.constant_value(index));
            node.int("axis") == Some(1) && index.is_some_and(|index| index.dims().is_empty())
        }
        "ReduceSum" | "ReduceMean" | "ReduceMax" => {
            let axes = node.input(1).and_then(|axes| graph.constant_ints(axes));
            node.int("keepdims") == Some(0) && axes == Some(vec![1])
        }
        _ => false,
    }
}
