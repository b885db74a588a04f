//! The graph that ONNX Runtime really runs, after its fusions.

use std::path::Path;

use ortq_graph::{Graph, Model, ValueId};

use super::adapt::Adapted;
use super::load::{builder, commit};
use crate::{Error, Result, Runtime, SessionOptions};

/// A node of the optimized graph. A fused MatMul mostly keeps the name and output of the written one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizedNode {
    /// As in the written graph, or as a fusion has made it up.
    pub name: String,
    /// The operator that runs, such as `MatMulIntegerToFloat`.
    pub op_type: String,
    /// The names of the values that it reads; empty for an optional one that is left out.
    pub inputs: Vec<String>,
    /// The names of the values that it writes.
    pub outputs: Vec<String>,
}

/// The nodes that a session with these options runs, those of subgraphs included.
///
/// A copy of the weights passes through a temporary folder in `scratch`.
pub fn optimized_nodes(
    runtime: &Runtime,
    path: impl AsRef<Path>,
    options: &SessionOptions,
    scratch: impl AsRef<Path>,
) -> Result<Vec<OptimizedNode>> {
    let (path, scratch) = (path.as_ref(), scratch.as_ref());
    let folder = tempfile::tempdir_in(scratch).map_err(|error| Error::file(scratch, error))?;
    let optimized = folder.path().join("optimized.onnx");
    // Nothing runs, so nothing is packed; and weights go to their own file, not into one protobuf in memory.
    let adapted = Adapted::for_session(path, options)?;
    let options = &SessionOptions { one_shot: true, ..options.clone() };
    let builder = builder(runtime, &adapted.graph, options)?
        .with_prepacking(false)
        .map_err(Error::run)?
        .with_optimized_model_path(&optimized)
        .map_err(Error::run)?
        .with_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        .map_err(Error::run)?;
    drop(commit(builder, adapted, path, options)?);
    let mut nodes = Vec::new();
    collect(&Model::load(&optimized)?.graph, &mut nodes);
    Ok(nodes)
}

fn collect(graph: &Graph, nodes: &mut Vec<OptimizedNode>) {
    let names = |ids: &[Option<ValueId>]| -> Vec<String> {
        ids.iter().map(|id| id.map_or("", |id| graph.value(id).name()).to_owned()).collect()
    };
    for (_, node) in graph.nodes() {
        let (name, op_type) = (node.name.clone(), node.op_type.clone());
        nodes.push(OptimizedNode {
            name,
            op_type,
            inputs: names(&node.inputs),
            outputs: names(&node.outputs),
        });
        node.subgraphs().for_each(|inner| collect(inner, nodes));
    }
}
