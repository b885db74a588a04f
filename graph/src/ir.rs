//! Graphs, nodes and attributes. Each can hold the others, so they are declared together; their
//! methods are in `graph`, `node`, `edit` and `traverse`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::proto::{AttributeProto, GraphProto, NodeProto};
use crate::{Tensor, Value, ValueId};

/// A computation: nodes joined by values. Each value knows its producer and its consumers, and
/// every edit keeps that current. A clone shares nodes, names and weights, so it is cheap.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// A label for tools that show the graph.
    pub name: String,
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) removed: Vec<bool>,
    pub(crate) values: Vec<Value>,
    pub(crate) inputs: Vec<ValueId>,
    pub(crate) outputs: Vec<ValueId>,
    pub(crate) value_names: HashMap<Arc<str>, ValueId>,
    /// Names used inside subgraphs, which a new outer value must not take.
    pub(crate) nested_names: HashSet<Arc<str>>,
    pub(crate) node_names: HashSet<Arc<str>>,
    /// Fields of the source file that only need to be written back.
    pub(crate) passthrough: Box<GraphProto>,
}

/// One operator. An omitted optional input or output is `None`.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Unique in its graph, or empty. Job files and reports refer to nodes by it.
    pub name: String,
    /// The operator, such as `MatMul`.
    pub op_type: String,
    /// The operator set that defines it; empty for the standard one.
    pub domain: String,
    /// What it reads, in the order of the operator's specification.
    pub inputs: Vec<Option<ValueId>>,
    /// What it writes, likewise.
    pub outputs: Vec<Option<ValueId>>,
    /// Its fixed parameters, by name.
    pub attributes: BTreeMap<String, Attribute>,
    /// Outer values that the node's subgraphs read.
    pub(crate) captures: Vec<ValueId>,
    /// Fields of the source file that only need to be written back.
    pub(crate) passthrough: Option<Box<NodeProto>>,
}

/// A fixed parameter of a node.
#[derive(Clone, Debug)]
pub enum Attribute {
    /// A number, such as an epsilon.
    Float(f32),
    /// An integer, such as an axis, a flag or an element type.
    Int(i64),
    /// Text, which ONNX does not require to be UTF-8.
    String(Vec<u8>),
    /// A tensor, such as the value of a Constant.
    Tensor(Tensor),
    /// A branch of an `If`, or the body of a loop.
    Graph(Box<Graph>),
    /// A list of numbers.
    Floats(Vec<f32>),
    /// A list of integers, such as a permutation.
    Ints(Vec<i64>),
    /// A list of tensors.
    Tensors(Vec<Tensor>),
    /// A list of nested graphs.
    Graphs(Vec<Graph>),
    /// Any other kind.
    Opaque(OpaqueAttribute),
}

/// An attribute of a kind that is only ever written back as it was read.
#[derive(Clone, Debug)]
pub struct OpaqueAttribute(pub(crate) Box<AttributeProto>);
