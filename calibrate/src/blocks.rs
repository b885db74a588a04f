//! Cuts a decoder into blocks that run one after another.
//!
//! A block is whatever is still needed to compute the next cut, so any graph can be cut, and no
//! shapes need inferring. Cutting behind the norms that feed linear layers gives one attention
//! or one MLP a block.

use std::collections::{BTreeSet, HashSet};

use ortq_graph::{Graph, NodeId, ValueId, find_norms, find_sites};
use ortq_runtime::find_task;

use crate::error::{Error, Result};

/// A part of a graph that is loaded and run by itself, such as one attention or one MLP.
#[derive(Clone, Debug)]
pub struct Block {
    /// The nodes that depend on the tokens. Constants are computed again wherever they are read.
    pub nodes: HashSet<NodeId>,
    /// What later blocks read of this one's values.
    pub outputs: Vec<ValueId>,
    /// What later blocks read of all that is known once this one has run.
    pub live: Vec<ValueId>,
}

/// Where to cut. The last end is the output that the model's task compares, such as the logits.
/// Ends stay valid under edits that keep these values.
pub fn block_ends(graph: &Graph) -> Result<Vec<ValueId>> {
    let compared = find_task(graph, None).map_err(|_| Error::NoLogits)?.compared_output();
    let norm_outputs: HashSet<_> = find_norms(graph).iter().map(|norm| norm.output).collect();
    let norm_behind = |mut value: ValueId| {
        while !norm_outputs.contains(&value) {
            value = graph.producer(value).filter(|node| node.keeps_channels(graph))?.input(0)?;
        }
        Some(value)
    };
    let sites = find_sites(graph);
    let mut ends: Vec<_> = sites.iter().filter_map(|site| norm_behind(site.activation)).collect();
    if ends.is_empty() {
        ends = sites.iter().map(|site| site.activation).collect();
    }
    ends.dedup();
    ends.push(compared);
    Ok(ends)
}

/// The graph inputs that must be fed, and all that depends on them.
fn varying_values(graph: &Graph) -> Result<HashSet<ValueId>> {
    let required = graph.inputs().iter().filter(|id| graph.value(**id).initializer().is_none());
    let mut varying: HashSet<_> = required.copied().collect();
    for node in graph.topological_order()?.into_iter().map(|id| graph.node(id)) {
        if node.reads().any(|value| varying.contains(&value)) {
            varying.extend(node.writes());
        }
    }
    Ok(varying)
}

/// One block for each end.
pub fn cut_blocks(graph: &Graph, ends: &[ValueId]) -> Result<Vec<Block>> {
    cut_blocks_observing(graph, &ends.chunks(1).collect::<Vec<_>>())
}

/// One block for each group of values, all of which can be observed as it runs. They may lie on
/// parallel branches, and an earlier block may have computed some.
pub fn cut_blocks_observing(graph: &Graph, groups: &[&[ValueId]]) -> Result<Vec<Block>> {
    let varying = varying_values(graph)?;
    let mut known = HashSet::new();
    let mut blocks = Vec::new();
    for group in groups {
        let nodes = graph.ancestors(group, |id| known.contains(&id) || !varying.contains(&id));
        known.extend(nodes.iter().flat_map(|id| graph.node(*id).writes()));
        blocks.push(Block { nodes, outputs: Vec::new(), live: Vec::new() });
    }

    let mut live: BTreeSet<_> = groups.last().into_iter().copied().flatten().copied().collect();
    for (block, group) in blocks.iter_mut().zip(groups).rev() {
        let is_own =
            |id: &ValueId| graph.value(*id).producer().is_some_and(|p| block.nodes.contains(&p));
        block.live = live.iter().copied().collect();
        block.outputs = live.iter().copied().filter(is_own).collect();
        live.extend(*group);
        live.extend(block.nodes.iter().flat_map(|id| graph.node(*id).reads()));
        live.retain(|id| varying.contains(id) && !is_own(id));
    }
    Ok(blocks)
}
