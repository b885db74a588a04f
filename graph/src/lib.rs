//! Load, edit and save ONNX models.
//!
//! Protobuf is converted at the boundary only. Inside, nodes and values have ids, every value
//! knows its producer and consumers, and weights stay on disk until something reads them, so a
//! model of any size can be edited in little memory.
//!
//! ```
//! use ortq_graph::{DataType, Dim, Graph, Model, Tensor, TensorType, find_sites};
//!
//! # fn main() -> Result<(), ortq_graph::Error> {
//! let mut graph = Graph::new("example");
//! let rows = TensorType::new(DataType::F32, [Dim::named("tokens"), Dim::Fixed(8)]);
//! let x = graph.add_input("x", rows.clone());
//! let weight = graph.constant("weight", Tensor::from_values([8, 8], vec![0.5f32; 64])?);
//! let y = graph.op("MatMul", "projection", [x, weight], []);
//! graph.add_output(y, "y", rows)?;
//!
//! let model = Model::new(graph);
//! assert_eq!(find_sites(&model.graph).len(), 1);
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

pub mod digest;
mod dtype;
mod edit;
mod error;
mod file;
mod graph;
pub mod grouped_attention;
mod id;
mod ir;
mod least_runtime;
mod model;
pub mod names;
mod narrow;
mod node;
mod normalize;
mod pooling;
mod proto;
mod qdq;
mod signature;
mod storage;
mod structure;
mod tensor;
mod traverse;
mod two_terms;
mod value;

pub use dtype::{DataType, Element};
pub use error::{Error, Result};
pub use file::LinkedModel;
pub use id::{NodeId, ValueId};
pub use ir::{Attribute, Graph, Node, OpaqueAttribute};
pub use least_runtime::RuntimeNeed;
pub use model::Model;
pub use node::MICROSOFT_DOMAIN;
pub use qdq::{Granularity, QuantizedWeight};
pub use signature::{Port, Role, Signature, StatePair};
pub use structure::{
    MatMulForm, Norm, NormKind, Origin, Product, QuantizedMatMul, QuantizedOperand, Scaling, Scope,
    Site, Slot, StaticQuantizer, StoredMatrix, find_norms, find_sites,
};
pub use tensor::Tensor;
pub use two_terms::TwoTerms;
pub use value::{Dim, TensorType, Value};
