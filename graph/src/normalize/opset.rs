//! Raises the standard operator set, converting each operator whose form changed on the way.

use super::walk::nodes_of;
use crate::{Attribute, Error, Graph, Node, Result, Tensor};

const OLDEST: i64 = 11;
/// The first with blockwise QDQ.
const TARGET: i64 = 21;

/// An operator, its attribute that became its second input, and when.
const MOVED: [(&str, &str, i64); 13] = [
    ("ReduceSum", "axes", 13),
    ("Split", "split", 13),
    ("Squeeze", "axes", 13),
    ("Unsqueeze", "axes", 13),
    ("ReduceL1", "axes", 18),
    ("ReduceL2", "axes", 18),
    ("ReduceLogSum", "axes", 18),
    ("ReduceLogSumExp", "axes", 18),
    ("ReduceMax", "axes", 18),
    ("ReduceMean", "axes", 18),
    ("ReduceMin", "axes", 18),
    ("ReduceProd", "axes", 18),
    ("ReduceSumSquare", "axes", 18),
];

/// The rest of what changed incompatibly from 12 to 21, and when. No text model's export uses these.
const UNCONVERTED: [(&str, i64); 7] = [
    ("Dropout", 12),
    ("Resize", 13),
    ("BatchNormalization", 14),
    ("RoiAlign", 16),
    ("DFT", 20),
    ("GridSample", 20),
    ("GroupNormalization", 21),
];

pub(super) fn raised(from: i64) -> Result<i64> {
    if from < OLDEST {
        return Err(Error::Unsupported(format!(
            "the model uses opset {from}; export it at opset {OLDEST} or later"
        )));
    }
    Ok(from.max(TARGET))
}

pub(super) fn convert(graph: &mut Graph, from: i64) -> Result<()> {
    for (op_type, changed) in UNCONVERTED.into_iter().filter(|(_, changed)| from < *changed) {
        if let Some((_, node)) = nodes_of(graph, op_type).first() {
            return Err(Error::Unsupported(format!(
                "the {op_type} node `{}` changed meaning at opset {changed}; export the model at opset {TARGET}",
                node.name
            )));
        }
    }
    if from >= 18 {
        return Ok(());
    }
    for (op_type, attribute, _) in MOVED.into_iter().filter(|(.., moved)| from < *moved) {
        for (id, mut node) in nodes_of(graph, op_type) {
            if let (Some(Attribute::Ints(values)), Some(output)) =
                (node.attributes.remove(attribute), node.output(0))
            {
                // Named after the output, which is unique across nested graphs too.
                let name = format!("{}/{attribute}", graph.value(output).name());
                node.inputs.push(Some(graph.constant(&name, Tensor::vector(values))));
                graph.replace_node(id, node)?;
            }
        }
    }
    if from < 13 {
        flatten_softmaxes(graph)?;
    }
    for (id, node) in
        nodes_of(graph, "Split").into_iter().filter(|(_, node)| node.input(1).is_none())
    {
        let count = Attribute::Int(node.outputs.len() as i64);
        graph.replace_node(id, node.with_attribute("num_outputs", count))?;
    }
    Ok(())
}

/// Before opset 13, these took all axes from `axis` on as one.
fn flatten_softmaxes(graph: &mut Graph) -> Result<()> {
    for op_type in ["Softmax", "LogSoftmax", "Hardmax"] {
        for (id, node) in nodes_of(graph, op_type) {
            let axis = node.int("axis").unwrap_or(1);
            let (Some(input), Some(output), false) = (node.input(0), node.output(0), axis == -1)
            else {
                continue;
            };
            let name = graph.value(output).name().to_owned();
            let shape = graph.op("Shape", &format!("{name}/shape"), [input], []);
            let axis = [("axis", Attribute::Int(axis))];
            let rows = graph.op("Flatten", &format!("{name}/rows"), [input], axis);
            let flat = graph.op(op_type, &format!("{name}/flat"), [rows], []);
            let reshape = Node::new("Reshape", &node.name).with_inputs([flat, shape]);
            graph.replace_node(id, reshape.with_outputs([output]))?;
        }
    }
    Ok(())
}
