//! Follows a value back to where its numbers come from, out of a branch if need be.

use crate::{Attribute, DataType, Graph, Node, Tensor, ValueId};

/// Operators that hand on their first input with at most its type or layout changed.
const CARRIERS: [&str; 6] = ["Cast", "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze"];
/// Bounds every walk, since a damaged file can hold a cycle.
const LONGEST_CHAIN: usize = 32;

/// A graph, or a branch of an `If` or `Loop` with the graphs that enclose it.
#[derive(Clone, Debug)]
pub struct Scope<'a> {
    graph: &'a Graph,
    /// The outermost first.
    enclosing: Vec<&'a Graph>,
}

/// Where a value comes from, and what happens to it on the way.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Origin<'a> {
    /// The graph that defines `source`.
    pub scope: Scope<'a>,
    /// A constant, a graph input, or the output of a node that really computes.
    pub source: ValueId,
    /// The nodes that were passed, the one nearest to the reader first.
    pub steps: Vec<&'a Node>,
}

/// A stored vector or matrix that reaches its reader with every element's value unchanged.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StoredMatrix<'a> {
    /// As it is in the file, with one axis or two.
    pub tensor: &'a Tensor,
    /// Whether the reader sees its two axes swapped.
    pub transposed: bool,
}

impl<'a> Scope<'a> {
    /// A graph taken by itself.
    pub fn root(graph: &'a Graph) -> Self {
        Self { graph, enclosing: Vec::new() }
    }

    /// A graph, and then each of its branches at any depth.
    pub fn all(graph: &'a Graph) -> Vec<Self> {
        Self::root(graph).with_branches()
    }

    fn with_branches(self) -> Vec<Self> {
        let enclosing = [&self.enclosing[..], &[self.graph]].concat();
        let branches = self.graph.nodes().flat_map(|(_, node)| node.subgraphs());
        let inner =
            branches.flat_map(|graph| Self { graph, enclosing: enclosing.clone() }.with_branches());
        std::iter::once(self).chain(inner).collect()
    }

    /// The graph or branch itself.
    pub fn graph(&self) -> &'a Graph {
        self.graph
    }

    /// Follows a value of this graph back through casts and changes of layout.
    pub fn origin(&self, value: ValueId) -> Origin<'a> {
        self.follow(value, is_carrier)
    }

    /// Like [`Self::origin`], but through QuantizeLinear and DequantizeLinear too.
    pub fn origin_through_qdq(&self, value: ValueId) -> Origin<'a> {
        self.follow(value, |node| is_carrier(node) || node.is_quantize() || node.is_dequantize())
    }

    fn follow(&self, value: ValueId, passes: impl Fn(&Node) -> bool) -> Origin<'a> {
        let mut origin = Origin { scope: self.clone(), source: value, steps: Vec::new() };
        for _ in 0..LONGEST_CHAIN {
            if let Some(node) = origin.producer().filter(|node| passes(node))
                && let Some(input) = node.input(0)
            {
                origin.steps.push(node);
                origin.source = input;
            } else if let Some(outer) = origin.scope.captured(origin.source) {
                (origin.scope, origin.source) = outer;
            } else {
                break;
            }
        }
        origin
    }

    /// The same value in the enclosing graph, if this one only reads it.
    fn captured(&self, id: ValueId) -> Option<(Self, ValueId)> {
        let (graph, enclosing) = self.enclosing.split_last()?;
        let value = self.graph.value(id);
        let is_own = value.producer().is_some()
            || value.initializer().is_some()
            || self.graph.inputs().contains(&id);
        let outer = graph.find_value(value.name()).filter(|_| !is_own)?;
        Some((Self { graph, enclosing: enclosing.to_vec() }, outer))
    }
}

fn is_carrier(node: &Node) -> bool {
    node.domain.is_empty() && CARRIERS.contains(&node.op_type.as_str())
}

impl<'a> Origin<'a> {
    /// The node that writes the source.
    pub fn producer(&self) -> Option<&'a Node> {
        self.scope.graph.producer(self.source)
    }

    /// The source's tensor, if it is a constant.
    pub fn constant(&self) -> Option<&'a Tensor> {
        self.scope.graph.constant_value(self.source)
    }

    /// The element type that the reader sees, where a Cast or a stored tensor tells it.
    pub fn dtype(&self) -> Option<DataType> {
        match self.steps.iter().find(|node| node.op_type == "Cast") {
            Some(cast) => cast.cast_type(),
            None => {
                let default = || self.scope.graph.value(self.source).initializer();
                self.constant().or_else(default).map(Tensor::dtype)
            }
        }
    }

    /// The constant, if only a Cast of floats to float32 and then a Transpose, each optional, lie
    /// between it and the reader.
    pub fn matrix(&self) -> Option<StoredMatrix<'a>> {
        let tensor = self.constant()?;
        let transpose = self.steps.first().filter(|node| node.op_type == "Transpose");
        let keeps_values = match self.steps[usize::from(transpose.is_some())..] {
            [] => true,
            [cast] if cast.op_type == "Cast" => {
                [DataType::F16, DataType::BF16, DataType::F32].contains(&tensor.dtype())
                    && self.dtype() == Some(DataType::F32)
            }
            _ => false,
        };
        let is_matrix = match (transpose, tensor.dims().len()) {
            (None, rank) => (1..=2).contains(&rank),
            (Some(node), rank) => {
                rank == 2 && node.ints("perm").is_none_or(|order| order == [1, 0])
            }
        };
        (keeps_values && is_matrix)
            .then_some(StoredMatrix { tensor, transposed: transpose.is_some() })
    }

    /// Whether a ConstantOfShape fills it with zeros of at most a byte, which takes no room on disk.
    pub fn is_zero_fill(&self) -> bool {
        let filler = self.producer().filter(|node| node.op_type == "ConstantOfShape");
        let fill = filler.and_then(|node| node.attributes.get("value"));
        matches!(fill, Some(Attribute::Tensor(fill)) if fill.bytes().is_ok_and(|bytes| *bytes == [0]))
    }
}

impl StoredMatrix<'_> {
    /// The rows and columns that the reader sees. A vector is one row.
    pub fn shape(&self) -> (usize, usize) {
        match *self.tensor.dims() {
            [rows, columns] if self.transposed => (columns, rows),
            [rows, columns] => (rows, columns),
            _ => (1, self.tensor.element_count()),
        }
    }
}
