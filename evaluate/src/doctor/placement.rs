//! Scales that cannot work, and quantizers on tensors that must stay float.

use std::collections::HashSet;

use ortq_graph::{Graph, Node, Origin, Scope, ValueId, names};

use super::finding::{Finding, Kind, Severity, count};
use super::patient::Patient;
use super::wiring::{is, label};
use crate::Error;

const ONLY_LINEAR_LAYERS: &str = "Quantize only the linear layers. In quantize_static, pass \
                             op_types_to_quantize=[\"MatMul\", \"Gemm\"] and name those with weights in nodes_to_quantize.";

/// Finds the quantizers on one kind of tensor that a node reads or writes.
type Search = for<'a> fn(&'a Graph, &'a Node) -> Vec<&'a Node>;

const MISPLACED: [(Kind, Search, &str, &str); 4] = [
    (
        Kind::QuantizedMask,
        on_mask,
        "The attention mask is quantized",
        "The mask holds a huge negative number, which takes the whole range. Every real attention score is then rounded \
         to the same value.",
    ),
    (
        Kind::QuantizedSoftmax,
        on_softmax,
        "Attention probabilities are quantized",
        "Most of them are below 1/255 in a long text, and are rounded to zero.",
    ),
    (
        Kind::QuantizedResidual,
        on_residual,
        "The residual stream is quantized",
        "A few of its channels are hundreds of times larger than the rest, which one scale rounds away. The error adds \
         up from layer to layer.",
    ),
    (
        Kind::QuantizedPositions,
        on_angles,
        "Rotary angles are quantized",
        "The angles grow with the position, so they are clipped past the calibration's length and coarse within it.",
    ),
];

pub(super) fn examine(patient: &mut Patient) -> Result<(), Error> {
    let root = &patient.model.graph;
    let mut findings = bad_scales(root)?;
    for (kind, search, what, cause) in MISPLACED {
        let mut seen = HashSet::new();
        let mut nodes = on_nodes(root, |graph, node| {
            search(graph, node).into_iter().map(|found| label(graph, found)).collect()
        });
        nodes.retain(|name| seen.insert(name.clone()));
        let summary = format!("{what}, at {}.", count(nodes.len(), "node"));
        findings.push(
            Finding::fault(kind, summary).cause(cause).remedy(ONLY_LINEAR_LAYERS).nodes(nodes),
        );
    }
    findings.push(uncalibrated_cache(root));
    findings.retain(|finding| !finding.nodes.is_empty());
    patient.diagnosis.findings.extend(findings);
    patient.checked("the graph's scales, and which tensors are quantized");
    Ok(())
}

fn on_nodes(root: &Graph, find: impl Fn(&Graph, &Node) -> Vec<String>) -> Vec<String> {
    let in_graph = |graph: &Graph| -> Vec<_> {
        graph.nodes().flat_map(|(_, node)| find(graph, node)).collect()
    };
    Scope::all(root).iter().map(Scope::graph).flat_map(in_graph).collect()
}

fn bad_scales(root: &Graph) -> Result<Vec<Finding>, Error> {
    let (mut unusable, mut partly_zero) = (Vec::new(), Vec::new());
    for scope in Scope::all(root) {
        let graph = scope.graph();
        for (_, node) in graph.nodes() {
            let inputs: &[usize] = match node.op_type.as_str() {
                _ if node.is_quantize() || node.is_dequantize() => &[1],
                "MatMulNBits" | "GatherBlockQuantized" => &[2],
                "QLinearMatMul" => &[1, 4, 6],
                _ => &[],
            };
            let stored = |&slot: &usize| scope.origin_through_qdq(node.input(slot)?).constant();
            for scales in inputs.iter().filter_map(stored) {
                let scales = scales.to_f32()?;
                let zeros = scales.iter().filter(|scale| **scale == 0.0).count();
                let divides = node.is_quantize();
                if scales.iter().any(|scale| !scale.is_finite())
                    || zeros > 0 && (divides || zeros == scales.len())
                {
                    unusable.push(label(graph, node));
                } else if zeros > 0 {
                    partly_zero.push(label(graph, node));
                }
            }
        }
    }
    let summary = format!("A scale is zero, infinite or NaN at {}.", count(unusable.len(), "node"));
    let unusable = Finding::fault(Kind::BadScale, summary)
        .cause("Calibration took in a mask's huge value, an overflow, a NaN or a tensor of zeros.")
        .remedy("Leave these tensors in float.")
        .nodes(unusable);
    let summary = format!("Some scales are zero in {}.", count(partly_zero.len(), "weight"));
    let partly_zero = Finding::new(Severity::Warning, Kind::BadScale, summary)
        .cause("Those channels or blocks are erased. That is right only if they were all zeros.")
        .remedy(
            "Measure the loss with --reference. Store the scales in float32 if they underflowed.",
        )
        .nodes(partly_zero);
    Ok(vec![unusable, partly_zero])
}

/// The quantizers on the way to a value, and the node that computes what they round.
fn quantizers(graph: &Graph, value: Option<ValueId>) -> (Vec<&Node>, Option<&Node>) {
    let Some(origin) = value.map(|value| upstream(graph, value)) else { return (Vec::new(), None) };
    (origin.steps.iter().copied().filter(|node| node.is_quantize()).collect(), origin.producer())
}

fn upstream(graph: &Graph, value: ValueId) -> Origin<'_> {
    Scope::root(graph).origin_through_qdq(value)
}

/// A softmax reads masked scores: a sum of the scores and the mask, or a choice between them.
fn on_mask<'a>(graph: &'a Graph, node: &'a Node) -> Vec<&'a Node> {
    if !is(node, &["Softmax"]) {
        return Vec::new();
    }
    let (mut found, Some(masking)) = quantizers(graph, node.input(0)) else { return Vec::new() };
    if !is(masking, &["Add", "Where"]) {
        return Vec::new();
    }
    for operand in masking.reads() {
        let (rounding, source) = quantizers(graph, Some(operand));
        let is_scores = source.is_some_and(|node| is(node, &["MatMul", "Mul", "Div", "Tanh"]));
        found.extend(rounding.into_iter().filter(|_| !is_scores));
    }
    found
}

fn on_softmax<'a>(graph: &'a Graph, node: &'a Node) -> Vec<&'a Node> {
    if is(node, &["QLinearSoftmax"]) {
        return vec![node];
    }
    if !is(node, &["MatMul"]) {
        return Vec::new();
    }
    // Exporters put a Where behind the softmax, to zero the rows that are masked whole.
    let (mut found, mut source) = quantizers(graph, node.input(0));
    if let Some(guard) = source.filter(|node| is(node, &["Where"])) {
        let (more, behind) = quantizers(graph, guard.input(2));
        found.extend(more);
        source = behind;
    }
    found.retain(|_| source.is_some_and(|node| is(node, &["Softmax"])));
    found
}

/// The stream is what an Add writes and a norm reads.
fn on_residual<'a>(graph: &'a Graph, node: &'a Node) -> Vec<&'a Node> {
    let feeds_mean = || {
        let readers = node.writes().flat_map(|output| graph.value(output).consumers());
        readers
            .map(|id| graph.node(*id))
            .any(|reader| is(reader, &["ReduceMean"]) || reader.is_quantize())
    };
    let starts_norm = node.op_type.ends_with("Normalization") && !node.op_type.starts_with("Skip")
        || is(node, &["ReduceMean"])
        || is(node, &["Pow"]) && exponent_is_two(graph, node) && feeds_mean();
    if !starts_norm {
        return Vec::new();
    }
    let (mut found, source) = quantizers(graph, node.input(0));
    found.retain(|_| source.is_some_and(|node| is(node, &["Add"])));
    found
}

fn exponent_is_two(graph: &Graph, power: &Node) -> bool {
    power.input(1).and_then(|value| graph.constant_scalar(upstream(graph, value).source))
        == Some(2.0)
}

fn on_angles<'a>(graph: &'a Graph, node: &'a Node) -> Vec<&'a Node> {
    if is(node, &["Cos", "Sin"]) { quantizers(graph, node.input(0)).0 } else { Vec::new() }
}

/// Calibrators give a scale of exactly 1 to a tensor that was always empty or zero.
fn uncalibrated_cache(root: &Graph) -> Finding {
    let nodes = on_nodes(root, |graph, node| {
        let reads_cache =
            |id| graph.producer(id).is_none() && names::is_past(graph.value(id).name());
        let scale = || node.input(1).and_then(|scale| graph.constant_scalar(scale));
        let found = node.is_quantize() && node.input(0).is_some_and(reads_cache);
        (found && scale() == Some(1.0)).then(|| label(graph, node)).into_iter().collect()
    });
    let summary =
        format!("The KV cache is rounded to whole numbers, at {}.", count(nodes.len(), "node"));
    Finding::fault(Kind::UncalibratedCache, summary)
        .cause("Calibration saw only an empty or all-zero cache, so every token after the first is damaged.")
        .remedy(ONLY_LINEAR_LAYERS)
        .nodes(nodes)
}
