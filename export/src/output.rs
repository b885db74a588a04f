//! The folder that an exported or quantized model is saved as.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_folder::{CacheLayout, Config, GraphLayout};
use ortq_graph::{Dim, Graph, Model, Signature, ValueId, names};

use crate::error::{Error, Result};
use crate::source::Source;

/// Where the graph lies in an output folder.
pub const GRAPH_FILE: &str = "onnx/model.onnx";

/// Saves `model` under `destination` with the companion files of `source`, and returns its path.
pub fn write_folder(source: &Path, model: &Model, destination: &Path) -> Result<PathBuf> {
    let path = destination.join(GRAPH_FILE);
    let graphs = path.parent().unwrap_or(destination);
    fs::create_dir_all(graphs).map_err(Error::writing(graphs))?;
    write_companions(source, model, destination)?;
    model.save(&path)?;
    Ok(path)
}

/// Writes the config, tokenizer, template and generation files of `source` into `destination`,
/// for `model` saved there as [`GRAPH_FILE`].
pub fn write_companions(source: &Path, model: &Model, destination: &Path) -> Result<()> {
    let graph = &model.graph;
    let mut layout = GraphLayout::default();
    layout.file = GRAPH_FILE.to_owned();
    if let Some(logits) = graph.find_value(names::LOGITS) {
        layout.vocabulary = size(graph, logits, 2);
        layout.cache = cache_layout(graph, &Config::read(source)?);
    }
    ortq_folder::write_companions(source, &layout, destination)?;
    // The source of another tool's graph does not open as a checkpoint.
    if Source::open(source).is_ok_and(|checkpoint| checkpoint.overrides_tie) {
        Config::untie(destination)?;
    }
    Ok(())
}

fn cache_layout(graph: &Graph, config: &Config) -> Option<CacheLayout> {
    let keys = |layer: usize| graph.find_value(&names::past(layer, "key"));
    let first_keys = keys(0)?;
    // genai is told of one shape, and of no state but keys and values.
    let shape = |value| [1, 3].map(|axis| size(graph, value, axis));
    let layers = (0..).map_while(keys).count();
    let states = Signature::of(graph).states;
    if states.len() != 2 * layers
        || states.iter().any(|state| shape(state.past.value) != shape(first_keys))
    {
        return None;
    }
    let is_fused = |&node| graph.node(node).is_grouped_attention();
    let mut cache = CacheLayout::default();
    cache.layers = layers;
    cache.heads = size(graph, first_keys, 1)?;
    cache.head_size = size(graph, first_keys, 3)?;
    cache.in_place = graph.value(first_keys).consumers().iter().all(is_fused);
    cache.rotary_switch = config.rotary_switch();
    Some(cache)
}

fn size(graph: &Graph, value: ValueId, axis: usize) -> Option<usize> {
    graph.value(value).tensor_type()?.shape?.get(axis).and_then(Dim::fixed)
}
