//! A model's calibration statistics, with the tokens they came from.

mod file;

use std::collections::BTreeMap;

use ortq_graph::{Model, find_sites};

use crate::blocks::{block_ends, cut_blocks};
use crate::channels::ChannelFigures;
use crate::error::{Error, Result};
use crate::hidden::Hidden;
use crate::workspace::Workspace;

/// Per-channel statistics of every activation that a linear layer reads, and the samples behind
/// them. They can be saved, and reused to quantize the same model in several ways.
#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    model_hash: String,
    samples: Vec<Vec<u32>>,
    /// By the name of each site's activation.
    sites: BTreeMap<String, ChannelFigures>,
}

impl Statistics {
    /// Runs the model over the samples, and reduces the activation of every site.
    pub fn collect(model: &Model, samples: Vec<Vec<u32>>, workspace: &Workspace) -> Result<Self> {
        let model_hash = model.content_hash()?;
        let model = &model.normalized()?;
        let graph = &model.graph;
        let blocks = cut_blocks(graph, &block_ends(graph)?)?;
        let all_sites = find_sites(graph);
        let mut hidden = Hidden::start(graph, &samples, workspace)?;
        let mut sites = BTreeMap::new();
        for (index, block) in blocks.iter().enumerate() {
            let own = all_sites
                .iter()
                .filter(|site| site.products.iter().any(|p| block.nodes.contains(&p.node)));
            let activations: Vec<_> = own.map(|site| site.activation).collect();
            let observed = block.run(model, &mut hidden, &activations, workspace)?;
            for (activation, tensors) in activations.into_iter().zip(observed) {
                workspace.runtime.check_cancelled()?;
                // An expert that no token went to.
                if !tensors.is_empty() && tensors.iter().all(|rows| rows.element_count() == 0) {
                    continue;
                }
                let name = graph.value(activation).name();
                sites.insert(name.to_owned(), ChannelFigures::of(name, &tensors)?);
            }
            (workspace.progress)("calibrating", index + 1, blocks.len());
        }
        ortq_runtime::release_freed_memory();
        Ok(Self { model_hash, samples, sites })
    }

    /// Fails unless these figures were collected on exactly this graph and these weights.
    pub fn check_model(&self, model: &Model) -> Result<()> {
        if self.model_hash == model.content_hash()? { Ok(()) } else { Err(Error::OtherModel) }
    }

    /// The token ids of the samples that the model was run on.
    pub fn samples(&self) -> &[Vec<u32>] {
        &self.samples
    }

    /// The figures of each site, by the name of its activation.
    pub fn sites(&self) -> &BTreeMap<String, ChannelFigures> {
        &self.sites
    }
}
