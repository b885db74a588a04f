//! A graph with its operator set versions and metadata.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::proto::ModelProto;
use crate::{Attribute, Graph, MICROSOFT_DOMAIN, Tensor};

/// What an `.onnx` file holds.
#[derive(Clone, Debug)]
pub struct Model {
    /// The computation, with its weights.
    pub graph: Graph,
    /// The version of the file format, which is apart from those of the operators.
    pub ir_version: i64,
    /// Operator set version by domain. The standard domain is the empty string.
    pub opsets: BTreeMap<String, i64>,
    /// Free-form keys and values, in the order they are written.
    pub metadata: Vec<(String, String)>,
    /// Fields of the source file that only need to be written back.
    pub(crate) passthrough: Box<ModelProto>,
}

impl Model {
    /// IR 10 with opset 21: the oldest with blockwise QDQ, and loadable since ONNX Runtime 1.20.
    pub fn new(graph: Graph) -> Self {
        let passthrough = Box::new(ModelProto {
            producer_name: Some("ortq".to_owned()),
            producer_version: Some(env!("CARGO_PKG_VERSION").to_owned()),
            ..ModelProto::default()
        });
        let opsets = BTreeMap::from([(String::new(), 21), (MICROSOFT_DOMAIN.to_owned(), 1)]);
        Self { graph, ir_version: 10, opsets, metadata: Vec::new(), passthrough }
    }

    /// Another graph, such as an extract of this one, under the same operator sets and functions.
    pub fn with_graph(&self, graph: Graph) -> Self {
        Self {
            graph,
            ir_version: self.ir_version,
            opsets: self.opsets.clone(),
            metadata: self.metadata.clone(),
            passthrough: self.passthrough.clone(),
        }
    }

    /// The version of the standard operator set.
    pub fn opset(&self) -> i64 {
        self.opsets.get("").copied().unwrap_or(1)
    }

    /// The files that its weights are read from.
    pub fn files(&self) -> BTreeSet<PathBuf> {
        let (mut files, mut graphs) = (BTreeSet::new(), vec![&self.graph]);
        while let Some(graph) = graphs.pop() {
            let attributes = graph.nodes().flat_map(|(_, node)| node.attributes.values());
            let tensors = graph.values().filter_map(|(_, value)| value.initializer());
            let tensors = tensors.chain(attributes.flat_map(Attribute::tensors));
            files.extend(tensors.filter_map(Tensor::file_range).map(|(file, _)| file.to_owned()));
            graphs.extend(graph.nodes().flat_map(|(_, node)| node.subgraphs()));
        }
        files
    }
}
