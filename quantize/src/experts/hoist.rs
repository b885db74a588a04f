//! Moves a step that all experts take alike, such as the online Hadamard transform, before the nodes
//! that deal out their rows. It then runs once a layer, and idle experts pay nothing for it.

use ortq_graph::{Graph, Node, NodeId, ValueId};

use super::{picks_rows, splits_rows};
use crate::error::Result;

pub(crate) fn hoist_common_steps(graph: &mut Graph) -> Result<()> {
    let splits = graph.nodes().filter(|(_, node)| splits_rows(graph, node)).map(|(id, _)| id);
    for split in splits.collect::<Vec<_>>() {
        // It repeats each token for every expert that it goes to.
        let gather = graph.node(split).input(0).and_then(|rows| graph.value(rows).producer());
        let gather = gather.filter(|id| picks_rows(graph, graph.node(*id)));
        for dealer in [split].into_iter().chain(gather) {
            let mut is_matrix_a_row = false;
            while let Some(steps) = common_step(graph, graph.node(dealer), &mut is_matrix_a_row) {
                hoist(graph, dealer, &steps)?;
            }
        }
    }
    Ok(())
}

/// The sole reader of each output, if they are all one step that treats each row by itself.
/// `is_matrix_a_row` follows whether the steps so far have given each row two axes or more.
fn common_step(graph: &Graph, dealer: &Node, is_matrix_a_row: &mut bool) -> Option<Vec<NodeId>> {
    let steps: Vec<_> =
        dealer.writes().map(|rows| graph.sole_consumer(rows)).collect::<Option<_>>()?;
    let (first, rows) = (graph.node(*steps.first()?), dealer.output(0)?);
    let slot = usize::from(first.input(0) == Some(rows));
    let constant = first.input(slot).filter(|_| first.inputs.len() == 2)?;
    let tensor = graph.constant_value(constant)?;
    let is_same = |other: ValueId| {
        let bytes = |value| graph.constant_value(value)?.bytes().ok();
        other == constant
            || tensor.dims().len() == 1 && bytes(other).is_some() && bytes(other) == bytes(constant)
    };
    let is_alike = |id: &NodeId| {
        let step = graph.node(*id);
        step.op_type == first.op_type
            && step.attributes.is_empty()
            && step.input(slot).is_some_and(is_same)
    };

    let kept_axes = usize::try_from(dealer.int("axis").unwrap_or(0)).ok()? + 1;
    let is_by_row = match first.op_type.as_str() {
        "Mul" => tensor.dims().len() == 1,
        "MatMul" => tensor.dims().len() == 2 && *is_matrix_a_row,
        "Reshape" => {
            let shape = graph.constant_ints(constant)?;
            *is_matrix_a_row = shape.len() >= kept_axes + 2;
            // A zero copies the dimension that is there.
            shape.get(..kept_axes)?.iter().all(|size| *size == 0)
        }
        _ => false,
    };
    (is_by_row && steps.iter().all(is_alike)).then_some(steps)
}

fn hoist(graph: &mut Graph, id: NodeId, steps: &[NodeId]) -> Result<()> {
    let (mut dealer, first) = (graph.node(id).clone(), graph.node(steps[0]).clone());
    let inputs = first
        .inputs
        .iter()
        .filter_map(|&input| if input == dealer.output(0) { dealer.input(0) } else { input });
    let name = format!("{}/{}", dealer.name, first.name.rsplit('/').next().unwrap_or_default());
    let output = graph.op(&first.op_type, &name, inputs, []);
    dealer.inputs[0] = Some(output);
    dealer.outputs = steps.iter().map(|step| graph.node(*step).output(0)).collect();
    steps.iter().for_each(|step| graph.remove_node(*step));
    Ok(graph.replace_node(id, dealer)?)
}
