//! Writes a site's transforms into the float model: their steps before the MatMuls, and their
//! inverses into the weights.
//!
//! Nodes are named by the transforms' keys. Written models hold those names, so they must stay.

use std::ops::Range;

use ndarray::{Array1, Array2, Axis, s};
use ortq_graph::{Attribute, Graph, Node, Tensor, ValueId};

use super::rotation::{multiply_after_lookup, multiply_before_head};
use crate::error::Result;
use crate::float_model::{FloatModel, LayerId};
use crate::math::hadamard::OnlineHadamard;
use crate::math::site_transform::{Mixing, SiteTransform};
use crate::site::Site;
use crate::trace::{Columns, Origin};

pub(crate) fn site_transform(
    float_model: &mut FloatModel,
    site: &Site,
    origin: &Origin,
    transform: &SiteTransform,
) -> Result<()> {
    let Some(&first) = site.layers.first() else { return Ok(()) };
    let name = format!("{}/input", float_model.layers[first].name);
    let outliers = (!transform.outliers.is_empty()).then(|| {
        let channels: Vec<i64> = transform.outliers.iter().map(|channel| *channel as i64).collect();
        Tensor::vector(channels)
    });
    let activation = float_model.activation(first)?;
    let outliers = outliers.map(|channels| {
        let (graph, name) = (&mut float_model.model.graph, format!("{name}/spikes"));
        let channels = graph.constant(&name, channels);
        graph.op("Gather", &name, [activation, channels], [("axis", Attribute::Int(-1))])
    });
    for &layer in &site.layers {
        adapt_layer(float_model, layer, transform, outliers)?;
    }

    if let (Some(heads), Origin::Attention(values)) = (&transform.heads, origin) {
        let Columns { layer, range } = &values.columns;
        float_model.edit_outputs(*layer, within(range, |part| heads.forward(part, 1)))?;
        float_model.edit_guide(*layer, within(range, |part| heads.backward(part, 1)))?;
    }
    let is_folded =
        float_model.table_of(first).is_some() && adapt_table(float_model, first, transform)?;
    let mut x = float_model.activation(first)?;
    if let Some(factors) = transform.factors.as_ref().filter(|_| !is_folded)
        && (outliers.is_some() || !fold(float_model, origin, factors)?)
    {
        x = with_vector(
            &mut float_model.model.graph,
            "Mul",
            &format!("{name}/smooth"),
            x,
            factors.clone(),
        );
    }
    let graph = &mut float_model.model.graph;
    if let Some(Mixing::OnlineHadamard(hadamard)) = &transform.mixing {
        x = emit_hadamard(graph, &name, x, hadamard, site.rank, float_model.layers[first].inputs);
    }
    if let Some(offset) = transform.offset() {
        x = with_vector(graph, "Sub", &format!("{name}/centre"), x, offset);
    }
    site.layers.iter().for_each(|layer| graph.set_input(float_model.layers[*layer].node, 0, x));
    Ok(())
}

pub(crate) fn with_vector(
    graph: &mut Graph,
    op_type: &str,
    name: &str,
    x: ValueId,
    vector: Array1<f32>,
) -> ValueId {
    let vector = graph.constant(name, Tensor::from_array(vector));
    graph.op(op_type, name, [x, vector], [])
}

fn adapt_layer(
    float_model: &mut FloatModel,
    layer: LayerId,
    transform: &SiteTransform,
    outliers: Option<ValueId>,
) -> Result<()> {
    let changes_weights = transform.factors.is_some() || transform.mixes();
    if !changes_weights && transform.centre.is_none() {
        return Ok(());
    }
    let weights = float_model.weights(layer)?;
    if let Some(bias) = transform.bias(weights.view()) {
        float_model.add_bias(layer, bias)?;
    }
    if let Some(outliers) = outliers {
        let (result, name) =
            (float_model.result(layer)?, format!("{}/spikes", float_model.layers[layer].name));
        let graph = &mut float_model.model.graph;
        let rows =
            graph.constant(&name, Tensor::from_array(weights.select(Axis(0), &transform.outliers)));
        let side = graph.op("MatMul", &name, [outliers, rows], []);
        // ONNX Runtime could merge an Add into a float Gemm, and lose the integer kernel.
        graph
            .insert_after(result, Node::new("Sum", &format!("{name}/join")).with_inputs([side]))?;
    }
    if changes_weights {
        float_model.set_weights(layer, transform.weights(weights))
    } else {
        Ok(())
    }
}

/// A tied table has changed with its head, which the lookup must undo. Returns whether the linear
/// steps went into the matrix before the head, and so need no nodes.
fn adapt_table(
    float_model: &mut FloatModel,
    head: LayerId,
    transform: &SiteTransform,
) -> Result<bool> {
    let Some(table) = float_model.table.clone() else { return Ok(false) };
    if transform.mixing.is_some() || transform.factors.is_some() && table.before_head.is_some() {
        let matrix = transform.linear(Array2::eye(float_model.layers[head].inputs));
        multiply_after_lookup(float_model, matrix.t().to_owned())?;
        multiply_before_head(float_model, head, matrix)?;
        return Ok(true);
    }
    if let Some(factors) = &transform.factors {
        let rows = float_model.output(table.lookup)?;
        let graph = &mut float_model.model.graph;
        let name = format!("{}/unsmooth", graph.node(table.lookup).name);
        let factors = graph.constant(&name, Tensor::from_array(factors.clone()));
        graph.insert_after(rows, Node::new("Mul", &name).with_inputs([factors]))?;
    }
    Ok(false)
}

/// Multiplies the factors into what produces the activation, and returns whether it could.
fn fold(float_model: &mut FloatModel, origin: &Origin, factors: &Array1<f32>) -> Result<bool> {
    match origin {
        Origin::Norm { shared: true, .. } | Origin::Inner(None) => Ok(false),
        Origin::Norm { norm, .. } => {
            for slot in std::iter::once(norm.gain).chain(norm.bias) {
                float_model.edit_slot(slot, |vector| vector * factors)?;
            }
            Ok(true)
        }
        Origin::Inner(Some(columns)) => scale_columns(float_model, columns, factors),
        Origin::Attention(values) => {
            let mut shared = Array1::ones(values.columns.range.len());
            values
                .sources()
                .into_iter()
                .zip(factors)
                .for_each(|(source, factor)| shared[source] = *factor);
            scale_columns(float_model, &values.columns, &shared)
        }
    }
}

fn scale_columns(
    float_model: &mut FloatModel,
    columns: &Columns,
    factors: &Array1<f32>,
) -> Result<bool> {
    if float_model.layers[columns.layer].is_final {
        return Ok(false);
    }
    float_model.edit_outputs(columns.layer, within(&columns.range, |part| part * factors))?;
    float_model.edit_guide(columns.layer, within(&columns.range, |part| part / factors))?;
    Ok(true)
}

/// Makes `edit` change these columns alone.
fn within(
    columns: &Range<usize>,
    edit: impl Fn(Array2<f32>) -> Array2<f32>,
) -> impl Fn(Array2<f32>) -> Array2<f32> {
    move |mut matrix| {
        let mut part = matrix.slice_mut(s![.., columns.clone()]);
        let changed = edit(part.to_owned());
        part.assign(&changed);
        matrix
    }
}

fn emit_hadamard(
    graph: &mut Graph,
    name: &str,
    x: ValueId,
    hadamard: &OnlineHadamard,
    rank: usize,
    channels: usize,
) -> ValueId {
    let reshape = |graph: &mut Graph, step: &str, x, last: &[usize]| {
        // A zero copies the dimension that is there.
        let shape: Vec<i64> =
            (1..rank).map(|_| 0).chain(last.iter().map(|size| *size as i64)).collect();
        let shape = shared_constant(graph, &format!("ortq/shape_{rank}_{last:?}"), || {
            Tensor::vector(shape)
        });
        graph.op("Reshape", &format!("{name}/{step}"), [x, shape], [])
    };
    let matrix = |graph: &mut Graph, matrix: &Array2<f32>| {
        shared_constant(graph, &format!("ortq/hadamard_{}", matrix.nrows()), || {
            Tensor::from_array(matrix.clone())
        })
    };
    let blocks = [channels / hadamard.width(), hadamard.width() / hadamard.block, hadamard.block];
    let mut mixed = reshape(graph, "blocks", x, &blocks);
    if let Some(within) = &hadamard.within {
        let within = matrix(graph, within);
        mixed = graph.op("MatMul", &format!("{name}/spread_within"), [mixed, within], []);
    }
    if let Some(across) = &hadamard.across {
        let across = match hadamard.across_weights {
            Some(_) => graph.constant(&format!("{name}/heads"), Tensor::from_array(across.clone())),
            None => matrix(graph, across),
        };
        mixed = graph.op("MatMul", &format!("{name}/spread_across"), [across, mixed], []);
    }
    reshape(graph, "channels", mixed, &[channels])
}

/// A constant that its name fully describes is stored once.
fn shared_constant(graph: &mut Graph, name: &str, make: impl FnOnce() -> Tensor) -> ValueId {
    let name = name.replace(", ", "x").replace(['[', ']'], "");
    graph.find_value(&name).unwrap_or_else(|| graph.constant(&name, make()))
}
