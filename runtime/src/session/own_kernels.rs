//! Hands quantized MatMuls to ortq's own kernels, with as much around them as those can do: in a
//! decoder that ortq has exported, every layer. Each such region becomes one custom node.

mod attention;
mod choice;
mod compile;
mod fusion;
mod matching;
mod operator;
mod pattern;
mod regions;

use std::sync::{Arc, Mutex};

use ort::operator::OperatorDomain;
use ortq_graph::{Attribute, DataType, Graph, Model, Node, TensorType};
use ortq_kernels::{MatMuls, SupportedKernel};

use crate::{Error, Result, default_threads};
pub(super) use choice::Choice;
use compile::Compiled;
use fusion::Side;
use operator::{INDEX, KernelOperator, OPERATOR, Programs};
use pattern::Found;
use regions::Region;

const DOMAIN: &str = "ortq";

/// Replaces the nodes that the kernels take, and gives the operator that the graph then needs.
pub(super) fn install(
    model: &mut Model,
    Choice { kernel, with_signed }: Choice,
    threads: Option<usize>,
) -> Result<Option<OperatorDomain>> {
    let graph = &mut model.graph;
    let order = graph.topological_order()?;
    let regions = regions::gather(graph, &order, matching::find(graph, &order, with_signed));
    if regions.is_empty() {
        return Ok(None);
    }
    let mut found = Vec::new();
    let replace = |(index, region)| replace(graph, index, region, &mut found);
    let compiled = regions.into_iter().enumerate().map(replace).collect::<Result<_>>()?;
    graph.prune();
    model.opsets.insert(DOMAIN.to_owned(), 1);

    let threads = threads.filter(|threads| *threads > 0).unwrap_or_else(default_threads);
    let (matmuls, workspace) = (pack(kernel, found)?, Mutex::default());
    let operator = KernelOperator(Arc::new(Programs { matmuls, compiled, workspace, threads }));
    OperatorDomain::new(DOMAIN)
        .and_then(|domain| domain.add(operator))
        .map(Some)
        .map_err(Error::run)
}

/// The new node is named after the region's first MatMul.
fn replace(
    graph: &mut Graph,
    index: usize,
    region: Region,
    found: &mut Vec<Found>,
) -> Result<Compiled> {
    let first = region.fusions.iter().find_map(|(_, fusion)| Some(fusion.matmul.as_ref()?.node));
    let name = format!("{}/fused", first.map_or("attention", |id| &graph.node(id).name));
    region.fusions.iter().for_each(|(id, _)| graph.remove_node(*id));
    let (compiled, ports) = compile::compile(region, found)
        .ok_or_else(|| Error::run(format!("cannot compile `{name}`")))?;

    // ONNX Runtime infers nothing of a custom node's outputs, and checks what is declared of its inputs.
    let inputs = compiled.inputs.iter().map(|(place, _)| ports.inputs[*place]);
    let rows = inputs.chain(compiled.outputs.iter().map(|(place, _)| ports.outputs[*place]));
    let mut types: Vec<_> = rows.map(|value| (value, DataType::F32)).collect();
    for side in &compiled.sides {
        if let Side::Cache { pasts, presents, .. } = side
            && let Some(past) = graph.value(ports.inputs[pasts[0]]).tensor_type()
        {
            types.extend(presents.map(|place| (ports.outputs[place], past.dtype)));
        }
    }
    for (value, dtype) in types {
        if graph.value(value).tensor_type().is_none() {
            graph.set_type(value, Some(TensorType::any_shape(dtype)));
        }
    }
    let node = Node::new(OPERATOR, &name)
        .in_domain(DOMAIN)
        .with_inputs(ports.inputs)
        .with_outputs(ports.outputs);
    graph.add_node(node.with_attribute(INDEX, Attribute::Int(index as i64)))?;
    Ok(compiled)
}

fn pack(kernel: SupportedKernel, found: Vec<Found>) -> Result<MatMuls> {
    let layouts: Vec<_> = found.iter().map(|matmul| matmul.layout).collect();
    let mut matmuls = MatMuls::with_kernel(kernel, &layouts).map_err(Error::run)?;
    // The largest goes first, while little else is resident beside its source.
    let mut found: Vec<_> = found.into_iter().enumerate().collect();
    found.sort_by_key(|(_, matmul)| std::cmp::Reverse(matmul.parameters()));
    found.into_iter().try_for_each(|(index, matmul)| matmul.store(&mut matmuls, index))?;
    Ok(matmuls)
}

#[cfg(test)]
mod tests;
