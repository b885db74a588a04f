//! The static int8 KV cache: GroupQueryAttention's quantized cache, with a scale for each channel
//! of each head's keys and values.
//!
//! The ranges are measured on the finished model, so they are those of what it really caches.

mod grid;
mod key_mixing;
mod ranges;
mod rotary_pairs;
mod value_shift;

use ndarray::Axis;
use ortq_calibrate::Workspace;
use ortq_graph::grouped_attention::{CACHE_SCALES, CACHES};
use ortq_graph::{
    Attribute, DataType, Graph, Model, NodeId, Signature, StatePair, Tensor, TensorType, ValueId,
};
use ortq_runtime::{Session, SessionOptions, find_task};

use self::ranges::Ranges;
use self::rotary_pairs::RotaryPairs;
use crate::error::Result;
use crate::names;
use crate::notes::Notes;
use crate::recipe::Recipe;

const SAMPLES: usize = 32;
const NO_SUCH_ATTENTION: &str = "only a float32 cache that GroupQueryAttention appends to can be int8, and this graph has none; ortq's export of a checkpoint does";

/// One attention node that alone appends to a float32 cache.
struct Layer {
    attention: NodeId,
    /// The graph's input and output for its keys, then those for its values.
    caches: [(ValueId, ValueId); 2],
    ranges: Ranges,
}

pub(crate) fn quantize(
    model: &mut Model,
    samples: &[Vec<u32>],
    recipe: &Recipe,
    notes: &mut Notes,
    workspace: &Workspace,
) -> Result<()> {
    let states = Signature::of(&model.graph).states;
    let mut layers = layers(&model.graph, &states, recipe);
    if layers.is_empty() {
        notes.decline(names::INT8_KV_CACHE, NO_SUCH_ATTENTION.to_owned());
        notes.warn(NO_SUCH_ATTENTION, "kv_cache: int8");
        return Ok(());
    }
    let is_taken = |past| layers.iter().flat_map(|layer| layer.caches).any(|(own, _)| own == past);
    for StatePair { past, .. } in states.iter().filter(|pair| !is_taken(pair.past.value)) {
        notes.warn("stays float, since it is not GroupQueryAttention's alone", &past.name);
    }
    calibrate(model, &mut layers, samples, workspace)?;
    layers.iter().try_for_each(|layer| write(&mut model.graph, layer))?;
    model.record_runtime_need();
    notes.transforms.push(names::INT8_KV_CACHE.to_owned());
    Ok(())
}

fn layers(graph: &Graph, states: &[StatePair], recipe: &Recipe) -> Vec<Layer> {
    let is_float = |pair: &&StatePair| {
        pair.past.declared.as_ref().is_some_and(|declared| declared.dtype == DataType::F32)
    };
    let appended: Vec<_> = states
        .iter()
        .filter(is_float)
        .filter_map(|pair| Some((pair.appender(graph)?, pair.past.value)))
        .collect();
    let layer = |attention: NodeId| {
        let node = graph.node(attention);
        let cache = |(input, output)| {
            let past = node.input(input).filter(|&past| appended.contains(&(attention, past)));
            past.zip(node.output(output))
        };
        let caches = [cache(CACHES[0])?, cache(CACHES[1])?];
        let mixes_keys = recipe.online_hadamard && key_mixing::fits(node);
        let ranges = Ranges::new(RotaryPairs::of(graph, node), mixes_keys, recipe.seed);
        Some(Layer { attention, caches, ranges })
    };
    graph.nodes().filter_map(|(id, _)| layer(id)).collect()
}

fn calibrate(
    model: &Model,
    layers: &mut [Layer],
    samples: &[Vec<u32>],
    workspace: &Workspace,
) -> Result<()> {
    let mut tapped = model.clone();
    let presents = layers.iter().flat_map(|layer| layer.caches).map(|(_, present)| present);
    tapped.graph.set_outputs(presents.collect());
    tapped.graph.prune();
    let path = workspace.scratch.join("caches.onnx");
    tapped.save(&path)?;

    let options =
        SessionOptions { threads: workspace.threads, one_shot: true, ..SessionOptions::default() };
    let mut session = Session::open(workspace.runtime, &path, &options)?;
    let task = find_task(&model.graph, workspace.folder)?;
    let samples: Vec<_> = samples.iter().step_by(samples.len().div_ceil(SAMPLES).max(1)).collect();
    for (done, tokens) in samples.iter().enumerate() {
        (workspace.progress)("calibrating the KV cache", done, samples.len());
        let caches = session.run(&task.feeds(tokens)?)?;
        for (layer, [(_, keys), (_, values)]) in layers.iter_mut().zip(caches.as_chunks().0) {
            layer.ranges.observe(
                keys.to_matrix()?.view(),
                values.to_matrix()?.view(),
                tokens.len(),
            );
        }
    }
    Ok(())
}

fn write(graph: &mut Graph, Layer { attention, caches, ranges }: &Layer) -> Result<()> {
    if let Some(rotation) = &ranges.key_rotation {
        key_mixing::insert(graph, *attention, rotation)?;
    }
    let grids = ranges.grids(value_shift::fits(graph.node(*attention)));
    if let Some(shift) = &grids[1].shift {
        value_shift::insert(graph, *attention, shift)?;
    }
    let mut node = graph.node(*attention).clone();
    node.inputs.resize(node.inputs.len().max(CACHE_SCALES[1] + 1), None);
    for ((input, grid), part) in CACHE_SCALES.into_iter().zip(grids).zip(["k", "v"]) {
        // The shape of the cache, with one sequence and one token.
        let scales = Tensor::from_array(grid.scales.insert_axis(Axis(1)).insert_axis(Axis(0)));
        node.inputs[input] = Some(graph.constant(&format!("{}/{part}_scale", node.name), scales));
        node = node.with_attribute(&format!("{part}_quant_type"), Attribute::string("PER_CHANNEL"));
    }
    for cache in caches.iter().flat_map(|&(past, present)| [past, present]) {
        let shape = graph.value(cache).tensor_type().and_then(|declared| declared.shape);
        graph.set_type(cache, Some(TensorType { dtype: DataType::I8, shape }));
    }
    let node = node.with_attribute("kv_cache_bit_width", Attribute::Int(8));
    Ok(graph.replace_node(*attention, node)?)
}
