//! Brings any tool's float decoder into the one form that the quantizer reads.

mod cleanup;
mod legacy;
mod opset;
mod tables;
mod walk;
mod widen;

use crate::{Error, Graph, MICROSOFT_DOMAIN, Model, Node, Result};
use walk::{each_graph, find_node};

const QUANTIZED_OPERATORS: [&str; 14] = [
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "GatherBlockQuantized",
    "MatMulBnb4",
    "MatMulFpQ4",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinearMatMul",
    "QMoE",
    "QuantizeLinear",
];

impl Model {
    /// Rewrites a float decoder, without changing what it computes, as one flat float32 graph at
    /// opset 21 or later, whose nodes have names and whose weights are initializers, stored once.
    ///
    /// Weights stay on disk. Fails on a graph that is already quantized or cannot be converted.
    pub fn normalize(&mut self) -> Result<()> {
        let is_quantized = |node: &Node| QUANTIZED_OPERATORS.contains(&node.op_type.as_str());
        if let Some(node) = find_node(&self.graph, &is_quantized) {
            return Err(Error::Unsupported(format!(
                "the model is already quantized (it has {} nodes); start from its float form",
                node.op_type
            )));
        }
        if !self.passthrough.functions.is_empty() {
            let advice = "the model defines its own functions; expand them first with onnx.inliner";
            return Err(Error::Unsupported(advice.to_owned()));
        }
        let needs_mask = legacy::flatten_merged(&mut self.graph)?;
        let from = self.opset();
        self.opsets.insert(String::new(), opset::raised(from)?);
        self.opsets.entry(MICROSOFT_DOMAIN.to_owned()).or_insert(1);
        self.ir_version = self.ir_version.max(10);
        each_graph(&mut self.graph, &|graph| {
            opset::convert(graph, from)?;
            widen::to_float32(graph)
        })?;
        cleanup::simplify(&mut self.graph)?;
        tables::share_tied(&mut self.graph)?;
        if needs_mask {
            legacy::add_causal_mask(&mut self.graph)?;
        }
        cleanup::name_nodes(&mut self.graph)?;
        self.graph.prune();
        refuse_nested_matmuls(&self.graph)?;
        self.graph.validate()
    }

    /// A normalized copy, which shares this model's weights.
    pub fn normalized(&self) -> Result<Self> {
        let mut copy = self.clone();
        copy.normalize().map(|()| copy)
    }

    /// One graph for prompts and cached steps alike, from optimum's legacy `decoder_model` and
    /// `decoder_with_past_model`. It comes out normalized.
    pub fn from_legacy_pair(prompt: &Self, mut steps: Self) -> Result<Self> {
        legacy::free_lengths(&mut steps.graph);
        let needs_mask = legacy::lost_causal_mask(&prompt.graph, &steps.graph);
        steps.normalize()?;
        if needs_mask {
            legacy::add_causal_mask(&mut steps.graph)?;
        }
        Ok(steps)
    }
}

/// The quantizer sees only the outer graph, and must not pass a half-quantized model as whole.
fn refuse_nested_matmuls(graph: &Graph) -> Result<()> {
    let is_matmul = |node: &Node| ["MatMul", "Gemm"].contains(&node.op_type.as_str());
    let holds_matmul =
        |node: &&Node| node.subgraphs().any(|inner| find_node(inner, &is_matmul).is_some());
    match graph.nodes().map(|(_, node)| node).find(holds_matmul) {
        Some(node) => Err(Error::Unsupported(format!(
            "the {} node `{}` holds MatMuls; only optimum's merged decoder may do that",
            node.op_type, node.name
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests;
