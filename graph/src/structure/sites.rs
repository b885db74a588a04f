//! Linear layers, grouped by the activation they read.

use std::collections::HashMap;

use crate::{Graph, NodeId, ValueId};

/// Narrower MatMuls are position arithmetic, such as rotary angles, and not learned layers.
const FEWEST_CHANNELS: usize = 8;

/// A linear layer: a MatMul or Gemm of an activation with a constant float matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    /// The MatMul or Gemm.
    pub node: NodeId,
    /// The stored matrix, behind any Transpose.
    pub weight: ValueId,
    /// Whether it is stored as `[outputs, inputs]`.
    pub transposed: bool,
    /// The channels that it reads.
    pub inputs: usize,
    /// The channels that it writes.
    pub outputs: usize,
}

impl Product {
    /// The linear layer that a node computes, if it is one.
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let node = graph.node(id);
        let mut transposed = match node.op_type.as_str() {
            "MatMul" => false,
            "Gemm" if node.int("transA").unwrap_or(0) == 0 => node.int("transB").unwrap_or(0) != 0,
            _ => return None,
        };
        node.output(0)?;
        if !node.domain.is_empty() || graph.constant_value(node.input(0)?).is_some() {
            return None;
        }
        let mut weight = node.input(1)?;
        if let Some(producer) = graph.producer(weight)
            && producer.op_type == "Transpose"
            && producer.ints("perm").is_none_or(|order| order == [1, 0])
        {
            (weight, transposed) = (producer.input(0)?, !transposed);
        }
        let tensor = graph.constant_value(weight).filter(|tensor| tensor.dtype().is_float())?;
        let &[rows, columns] = tensor.dims() else { return None };
        let (inputs, outputs) = if transposed { (columns, rows) } else { (rows, columns) };
        let product = Self { node: id, weight, transposed, inputs, outputs };
        (inputs >= FEWEST_CHANNELS && outputs > 0).then_some(product)
    }

    /// The number of elements in its weight.
    pub fn parameters(&self) -> usize {
        self.inputs * self.outputs
    }
}

/// One activation with the linear layers that read it. Its channels are its last axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    /// The value that they all multiply.
    pub activation: ValueId,
    /// The layers, in the order they run.
    pub products: Vec<Product>,
}

/// The graph's sites in the order they run. A graph with a cycle has none.
pub fn find_sites(graph: &Graph) -> Vec<Site> {
    let mut sites: Vec<Site> = Vec::new();
    let mut positions = HashMap::new();
    for id in graph.topological_order().unwrap_or_default() {
        let (Some(product), Some(activation)) = (Product::of(graph, id), graph.node(id).input(0))
        else {
            continue;
        };
        let position = *positions.entry((activation, product.inputs)).or_insert(sites.len());
        match sites.get_mut(position) {
            Some(site) => site.products.push(product),
            None => sites.push(Site { activation, products: vec![product] }),
        }
    }
    sites
}
