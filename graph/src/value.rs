//! The edges of a graph, and their declared types.

use std::sync::Arc;

use crate::proto::{DimensionProto, ShapeProto, TensorTypeProto, TypeProto, ValueInfoProto};
use crate::{DataType, NodeId, Tensor};

/// One dimension of a declared shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// The same size in every run.
    Fixed(usize),
    /// A size that each run decides. Dimensions of one name are equal.
    Named(String),
    /// A size of which nothing is declared.
    Unknown,
}

impl Dim {
    /// A size that each run decides, such as `batch_size`.
    pub fn named(name: impl Into<String>) -> Self {
        Self::Named(name.into())
    }

    /// The size, if it is the same in every run.
    pub fn fixed(&self) -> Option<usize> {
        match self {
            Self::Fixed(size) => Some(*size),
            _ => None,
        }
    }
}

/// The declared type of a tensor value. `shape` is `None` where even the rank is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorType {
    /// The type of its elements.
    pub dtype: DataType,
    /// Its dimensions, the outermost first.
    pub shape: Option<Vec<Dim>>,
}

impl TensorType {
    /// A type of known rank.
    pub fn new(dtype: DataType, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self { dtype, shape: Some(shape.into_iter().collect()) }
    }

    /// A type that says nothing of the shape.
    pub fn any_shape(dtype: DataType) -> Self {
        Self { dtype, shape: None }
    }
}

/// A graph input, an initializer or a node's output.
#[derive(Clone, Debug, Default)]
pub struct Value {
    pub(crate) name: Arc<str>,
    pub(crate) info: Option<Box<ValueInfoProto>>,
    pub(crate) initializer: Option<Tensor>,
    pub(crate) producer: Option<NodeId>,
    pub(crate) consumers: Vec<NodeId>,
}

impl Value {
    /// Unique in its graph. Subgraphs and sessions refer to the value by it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The stored tensor. On a graph input it is only a default.
    pub fn initializer(&self) -> Option<&Tensor> {
        self.initializer.as_ref()
    }

    /// The node that writes it; `None` for an input or an initializer.
    pub fn producer(&self) -> Option<NodeId> {
        self.producer
    }

    /// Each node that reads this value, once, including those that read it inside a subgraph.
    pub fn consumers(&self) -> &[NodeId] {
        &self.consumers
    }

    /// The declared type, if there is one and it is a tensor's.
    pub fn tensor_type(&self) -> Option<TensorType> {
        let declared = self.info.as_ref()?.r#type.as_ref()?.tensor_type.as_ref()?;
        let dim = |dim: &DimensionProto| match (dim.dim_value.map(usize::try_from), &dim.dim_param)
        {
            (Some(Ok(size)), _) => Dim::Fixed(size),
            (_, Some(name)) => Dim::named(name),
            _ => Dim::Unknown,
        };
        let shape = declared.shape.as_ref().map(|shape| shape.dim.iter().map(dim).collect());
        Some(TensorType { dtype: DataType(declared.elem_type.unwrap_or(0)), shape })
    }

    pub(crate) fn declare(&mut self, declared: TensorType) {
        let dim = |dim: Dim| match dim {
            Dim::Fixed(size) => {
                DimensionProto { dim_value: Some(size as i64), ..Default::default() }
            }
            Dim::Named(name) => DimensionProto { dim_param: Some(name), ..Default::default() },
            Dim::Unknown => DimensionProto::default(),
        };
        let shape =
            declared.shape.map(|dims| ShapeProto { dim: dims.into_iter().map(dim).collect() });
        let tensor_type = Some(TensorTypeProto { elem_type: Some(declared.dtype.0), shape });
        self.info.get_or_insert_default().r#type =
            Some(TypeProto { tensor_type, ..Default::default() });
    }
}
