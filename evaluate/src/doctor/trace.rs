//! Finds the node at which a NaN or an infinity begins.
//!
//! The first non-finite value in running order is often harmless, such as a mask's -inf. So every
//! value is tested, and the trail is followed back from the logits.

use std::collections::HashMap;

use ortq_graph::{Attribute, DataType, Graph, Node, Role, Signature, Tensor, ValueId};
use ortq_runtime::Session;

use super::finding::{Finding, Kind};
use super::patient::Patient;
use super::wiring::{is, label};
use crate::Error;

type Feeds = Vec<(String, Tensor)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Prompt,
    /// The last token alone, after the others have filled the cache.
    CachedStep,
}

/// A pass whose logits are not finite.
pub(super) struct BrokenPass {
    pub tokens: Vec<u32>,
    pub pass: Pass,
    /// When it happens, as the end of a sentence.
    pub occasions: String,
}

pub(super) fn report(patient: &mut Patient, broken: &BrokenPass) {
    patient.progress("tracing the NaN", 0, 0);
    let summary = format!("The logits are NaN or infinite {}.", broken.occasions);
    let finding = Finding::fault(Kind::NonFinite, summary);
    let other_runtime = "Try another version of ONNX Runtime with --ort-library, and report the fault to its makers.";
    let origin = match first_node(patient, broken, false) {
        Ok(None) => first_node(patient, broken, true).map(|node| (node, true)),
        as_written => as_written.map(|node| (node, false)),
    };
    let finding = match origin {
        Ok((Some(node), fused)) => {
            let (name, op_type) = (label(&patient.model.graph, node), &node.op_type);
            let when = if fused { ", but only with ONNX Runtime's fusions on" } else { "" };
            let remedy = "Check that node's scales and constants. If they are sound, keep it in float32, or try another ONNX Runtime.";
            finding
                .cause(format!("The first node to produce it is {name} ({op_type}){when}."))
                .remedy(if fused { other_runtime } else { remedy })
                .nodes(vec![name])
        }
        Ok((None, _)) => finding
            .cause("The nodes give finite values when each is observed, so a fused kernel is at fault.")
            .remedy(other_runtime),
        Err(error) => finding
            .cause(format!("The node that produces it could not be traced: {error}"))
            .remedy(other_runtime),
    };
    patient.report(finding);
}

fn first_node<'a>(
    patient: &'a Patient,
    broken: &BrokenPass,
    fused: bool,
) -> Result<Option<&'a Node>, Error> {
    let graph = &patient.model.graph;
    let logits = patient.task()?.compared_output();
    let mut tested = patient.model.clone();
    let tests = add_tests(&mut tested.graph, logits)?;
    let (mut session, _files) = patient.open_copy(&tested, fused)?;
    let outputs = run(&mut session, patient, broken)?;

    let mut excess = HashMap::new();
    for (value, (_, result)) in tests.iter().zip(outputs.iter().skip(graph.outputs().len())) {
        excess.insert(*value, result.to_f32()?.first().copied().unwrap_or(0.0));
    }
    let excess = |value: ValueId| excess.get(&value).copied().unwrap_or(0.0);
    let mut value = logits;
    while excess(value) != 0.0
        && let Some(node) = graph.producer(value)
    {
        let input = |holds: fn(f32) -> bool| node.reads().find(|input| holds(excess(*input)));
        // A NaN made from -inf, as by a row that is masked whole, is this node's own doing.
        let negative = || input(|excess| excess < 0.0).filter(|_| !excess(value).is_nan());
        match input(f32::is_nan).or_else(|| input(|excess| excess > 0.0)).or_else(negative) {
            Some(earlier) => value = earlier,
            None => return Ok(Some(node)),
        }
    }
    Ok(None)
}

/// Appends an output for each value returned: the sum of what lies beyond the finite floats, which
/// is zero, an infinity or NaN.
fn add_tests(graph: &mut Graph, logits: ValueId) -> Result<Vec<ValueId>, Error> {
    let needed = graph.ancestors(&[logits], |_| false);
    let nodes = graph.topological_order()?.into_iter().filter(|id| needed.contains(id));
    let testable = nodes.map(|id| graph.node(id)).filter(|node| {
        !is(node, &["Constant", "Shape"])
            && !node.is_quantize()
            && !node.op_type.contains("Sequence")
    });
    let is_used = |id: &ValueId| *id == logits || !graph.value(*id).consumers().is_empty();
    let values: Vec<_> = testable.flat_map(Node::writes).filter(is_used).collect();

    let lowest = graph.constant("trace/lowest", Tensor::scalar(f32::MIN));
    let highest = graph.constant("trace/highest", Tensor::scalar(f32::MAX));
    let mut outputs = graph.outputs().to_vec();
    for (index, &value) in values.iter().enumerate() {
        let name = |step: &str| format!("trace/{index}/{step}");
        let to = [("to", Attribute::Int(DataType::F32.0.into()))];
        let float = graph.op("Cast", &name("float"), [value], to);
        let finite = graph.op("Clip", &name("finite"), [float, lowest, highest], []);
        let excess = graph.op("Sub", &name("excess"), [float, finite], []);
        outputs.push(graph.op("ReduceSum", &name("sum"), [excess], []));
    }
    graph.set_outputs(outputs);
    Ok(values)
}

fn run(session: &mut Session, patient: &Patient, broken: &BrokenPass) -> Result<Feeds, Error> {
    let task = patient.task()?;
    let tokens = broken.tokens.as_slice();
    let (Pass::CachedStep, [before @ .., _]) = (broken.pass, tokens) else {
        return Ok(session.run(&task.feeds(tokens)?)?);
    };
    let filled = session.run(&task.feeds(before)?)?;
    let mut step = task.feeds(tokens)?;
    let states = Signature::of(&patient.model.graph).states;
    let left_for = |input: &str| {
        let present = states.iter().find(|state| state.past.name == input)?.present.as_ref()?;
        filled.iter().find(|(output, _)| *output == present.name).map(|(_, tensor)| tensor.clone())
    };
    for (name, tensor) in &mut step {
        *tensor = match Role::of(name) {
            Some(Role::Ids | Role::Positions | Role::CachePositions) => {
                // Multimodal positions have three equal rows.
                let (bytes, rows) = (tensor.bytes()?, tensor.element_count() / tokens.len());
                let last = bytes[bytes.len() - bytes.len() / tensor.element_count()..].repeat(rows);
                let dims = [&tensor.dims()[..tensor.dims().len() - 1], &[1]].concat();
                Tensor::from_bytes(tensor.dtype(), dims, last)?
            }
            Some(Role::UseCacheBranch) => {
                Tensor::from_bytes(DataType::BOOL, tensor.dims(), vec![1])?
            }
            _ => left_for(name).unwrap_or_else(|| tensor.clone()),
        };
    }
    Ok(session.run(&step)?)
}
