//! Float16 activations for the `cuda` target, wherever calibration shows that they fit.
//!
//! The sizes are measured in float32. Running the narrowed graph would prove nothing, since the
//! processor's kernels widen as they please and so hide an overflow.

use std::collections::{BTreeSet, HashSet};

use ortq_calibrate::Workspace;
use ortq_graph::{Attribute, DataType, Model, TensorType, ValueId};
use ortq_runtime::{Session, SessionOptions, find_task};

use crate::error::Result;
use crate::notes::Notes;

/// A quarter of float16's largest number, as room for text that calibration did not see.
const LARGEST: f32 = 65504.0 / 4.0;
const SAMPLES: usize = 16;

pub(crate) fn narrow(
    model: &mut Model,
    samples: &[Vec<u32>],
    notes: &mut Notes,
    workspace: &Workspace,
) -> Result<()> {
    let graph = &model.graph;
    let candidates = graph.narrowable(&HashSet::new())?;
    let values: BTreeSet<_> = candidates.iter().flat_map(|&id| graph.activations(id)).collect();
    let too_large = too_large(model, &values, samples, workspace)?;
    for &value in values.iter().filter(|value| too_large.contains(value)) {
        notes.warn(
            "an activation could overflow float16, so its nodes stay float32",
            graph.value(value).name(),
        );
    }
    let chosen = graph.narrowable(&too_large)?;
    Ok(model.graph.narrow(&chosen, true)?)
}

fn too_large(
    model: &Model,
    values: &BTreeSet<ValueId>,
    samples: &[Vec<u32>],
    workspace: &Workspace,
) -> Result<HashSet<ValueId>> {
    let mut found = HashSet::new();
    if values.is_empty() {
        return Ok(found);
    }
    let mut tapped = model.clone();
    let graph = &mut tapped.graph;
    let tap = |(index, &value): (usize, &ValueId)| {
        let sizes = graph.op("Abs", &format!("peak/{index}/sizes"), [value], []);
        let peak = graph.op(
            "ReduceMax",
            &format!("peak/{index}"),
            [sizes],
            [("keepdims", Attribute::Int(0))],
        );
        graph.set_type(peak, Some(TensorType::new(DataType::F32, [])));
        peak
    };
    let peaks = values.iter().enumerate().map(tap).collect();
    graph.set_outputs(peaks);
    let path = workspace.scratch.join("peaks.onnx");
    tapped.save(&path)?;

    let options =
        SessionOptions { threads: workspace.threads, one_shot: true, ..SessionOptions::default() };
    let mut session = Session::open(workspace.runtime, &path, &options)?;
    let task = find_task(&model.graph, workspace.folder)?;
    let samples: Vec<_> = samples.iter().step_by(samples.len().div_ceil(SAMPLES).max(1)).collect();
    for (done, tokens) in samples.iter().enumerate() {
        (workspace.progress)("checking for float16 overflow", done, samples.len());
        let peaks = session.run(&task.feeds(tokens)?)?;
        for (&value, (_, peak)) in values.iter().zip(peaks) {
            if !peak.to_f32()?.iter().all(|peak| *peak <= LARGEST) {
                found.insert(value);
            }
        }
    }
    Ok(found)
}
