//! Residual rotation, as in QuaRot (Ashkboos et al., arXiv:2404.00456). It is R1 of SpinQuant (Liu
//! et al., arXiv:2405.16406), but seeded and not learned.
//!
//! The residual stream is multiplied by an orthogonal matrix that is folded into the weights. All
//! channels then share each outlier, at no cost when the model runs.

use ndarray::{Array2, Axis};
use ortq_calibrate::Workspace;
use ortq_graph::{Node, NormKind, Slot, find_norms};
use ortq_linalg::{keep_constant_direction, product, seeded_rotation};

use super::residual_stream;
use crate::error::Result;
use crate::float_model::{FloatModel, LayerId};
use crate::names;
use crate::notes::Notes;

/// Returns whether the stream was rotated.
pub(crate) fn rotate_residual_stream(
    float_model: &mut FloatModel,
    seed: u64,
    notes: &mut Notes,
    workspace: &Workspace,
) -> Result<bool> {
    let norms = find_norms(float_model.graph());
    let stream = match residual_stream::find(float_model, &norms) {
        Ok(stream) => stream,
        Err(reason) => {
            notes.decline(names::RESIDUAL_ROTATION, reason);
            return Ok(false);
        }
    };
    let centring_norms =
        stream.readers.keys().filter(|index| norms[**index].kind == NormKind::Layer).count();
    let mut rotation = seeded_rotation(stream.width, seed);
    if centring_norms > 0 {
        rotation = keep_constant_direction(rotation);
    }
    // Where every reader takes the mean out, the writers need not put one in.
    let writing = if centring_norms == stream.readers.len() {
        &rotation - 1.0 / stream.width as f32
    } else {
        rotation.clone()
    };
    let written = |rows: Array2<f32>| product(rows.view(), writing.view());

    let steps = stream.readers.len() + stream.writers.len();
    for (step, (&index, layers)) in stream.readers.iter().enumerate() {
        let norm = &norms[index];
        let reading = &rotation.t() * &float_model.slot_matrix(norm.gain)?;
        let bias = norm.bias.map(|slot| float_model.slot_matrix(slot)).transpose()?;
        for &layer in layers {
            workspace.runtime.check_cancelled()?;
            rotate_reader(float_model, layer, &reading, bias.as_ref())?;
        }
        float_model.edit_slot(norm.gain, |gain| Array2::ones(gain.dim()))?;
        if let Some(slot) = norm.bias {
            float_model.edit_slot(slot, |bias| Array2::zeros(bias.dim()))?;
        }
        (workspace.progress)("rotating", step + 1, steps);
    }
    for (step, &layer) in stream.writers.iter().enumerate() {
        workspace.runtime.check_cancelled()?;
        float_model.set_weights(layer, written(float_model.weights(layer)?))?;
        (workspace.progress)("rotating", stream.readers.len() + step + 1, steps);
    }
    for slot in stream.constants {
        workspace.runtime.check_cancelled()?;
        let is_tied_lookup = |table: &crate::float_model::EmbeddingTable| {
            table.head.is_some() && slot == Slot { node: table.lookup, index: 0 }
        };
        if float_model.table.as_ref().is_some_and(is_tied_lookup) {
            multiply_after_lookup(float_model, writing.clone())?;
        } else {
            float_model.edit_slot(slot, written)?;
        }
    }
    notes.transforms.push(names::RESIDUAL_ROTATION.to_owned());
    Ok(true)
}

/// Makes a layer take in its norm's bias, and `reading`: the inverse rotation, then the norm's gain.
fn rotate_reader(
    float_model: &mut FloatModel,
    layer: LayerId,
    reading: &Array2<f32>,
    bias: Option<&Array2<f32>>,
) -> Result<()> {
    if let Some(bias) = bias.filter(|bias| bias.iter().any(|x| *x != 0.0)) {
        float_model.add_bias(
            layer,
            product(bias.view(), float_model.weights(layer)?.view()).remove_axis(Axis(0)),
        )?;
    }
    if float_model.table_of(layer).is_some() {
        return multiply_before_head(float_model, layer, reading.clone());
    }
    float_model.set_weights(layer, product(reading.view(), float_model.weights(layer)?.view()))
}

/// Multiplies looked-up rows by `matrix` before anything else happens to them.
pub(super) fn multiply_after_lookup(
    float_model: &mut FloatModel,
    matrix: Array2<f32>,
) -> Result<()> {
    let Some(table) = float_model.table.clone() else { return Ok(()) };
    if let Some(existing) = table.after_lookup {
        return float_model
            .set_matrix(existing, product(matrix.view(), float_model.matrix(existing)?.view()));
    }
    let (rows, tensor) = (float_model.output(table.lookup)?, float_model.stored(matrix)?);
    let graph = &mut float_model.model.graph;
    let name = format!("{}/basis", graph.node(table.lookup).name);
    let matrix = graph.constant(&name, tensor);
    graph.insert_after(rows, Node::new("MatMul", &name).with_inputs([matrix]))?;
    float_model.table =
        Some(crate::float_model::EmbeddingTable { after_lookup: Some(matrix), ..table });
    Ok(())
}

/// Multiplies a tied head's activation by `matrix` after all else has happened to it.
pub(super) fn multiply_before_head(
    float_model: &mut FloatModel,
    head: LayerId,
    matrix: Array2<f32>,
) -> Result<()> {
    let Some(table) = float_model.table.clone() else { return Ok(()) };
    if let Some(existing) = table.before_head {
        return float_model
            .set_matrix(existing, product(float_model.matrix(existing)?.view(), matrix.view()));
    }
    let (activation, tensor) = (float_model.activation(head)?, float_model.stored(matrix)?);
    let (graph, layer) = (&mut float_model.model.graph, &float_model.layers[head]);
    let name = format!("{}/basis", layer.name);
    let matrix = graph.constant(&name, tensor);
    let multiplied = graph.op("MatMul", &name, [activation, matrix], []);
    graph.set_input(layer.node, 0, multiplied);
    float_model.table =
        Some(crate::float_model::EmbeddingTable { before_head: Some(matrix), ..table });
    Ok(())
}
