//! The oldest ONNX Runtime that can run a graph, where that is newer than its operator sets show.

use crate::grouped_attention::{self, PASTS, PRESENTS};
use crate::{Graph, Model, Node};

/// The key in a model's metadata.
const KEY: &str = "least_onnxruntime";

/// A use of an operator that only newer versions of ONNX Runtime can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct RuntimeNeed {
    /// The `N` of the first version `1.N` that runs it on the processor.
    pub minor: u32,
    /// What needs that version, in words.
    pub feature: &'static str,
}

impl RuntimeNeed {
    fn of(node: &Node) -> Option<Self> {
        let (minor, feature) = match node.op_type.as_str() {
            "CausalConvWithState" | "LinearAttention" => (25, "convolution or delta net"),
            // Earlier versions crash on a node that only reads a cache.
            grouped_attention::OP_TYPE
                if node.input(PASTS[0]).is_some() && node.output(PRESENTS[0]).is_none() =>
            {
                (31, "shared KV cache")
            }
            // 1.27 runs it, but gives wrong results for a padded batch.
            grouped_attention::OP_TYPE if node.int("kv_cache_bit_width").unwrap_or(0) > 0 => {
                (28, "quantized KV cache")
            }
            _ => return None,
        };
        Some(Self { minor, feature })
    }
}

impl Graph {
    /// What in this graph or its subgraphs needs the newest ONNX Runtime, if anything needs a new one.
    pub fn runtime_need(&self) -> Option<RuntimeNeed> {
        let needs = self.nodes().flat_map(|(_, node)| {
            node.subgraphs().filter_map(Self::runtime_need).chain(RuntimeNeed::of(node))
        });
        needs.max()
    }
}

impl Model {
    /// Writes the version of [`Graph::runtime_need`] into the metadata, as `least_onnxruntime`.
    pub fn record_runtime_need(&mut self) {
        self.metadata.retain(|(key, _)| key != KEY);
        let version = self.graph.runtime_need().map(|need| format!("1.{}", need.minor));
        self.metadata.extend(version.map(|version| (KEY.to_owned(), version)));
    }
}
