//! The values that pass between blocks.

use std::collections::BTreeMap;

use ortq_graph::{Dim, Graph, Tensor, TensorType, ValueId};
use ortq_runtime::find_task;

use crate::blocks::Block;
use crate::error::{Error, Result};
use crate::memory::activation_memory;
use crate::stored::{Stored, Writer};
use crate::workspace::Workspace;

/// For each sample, the values that pass between blocks. Cloning shares them.
#[derive(Clone)]
pub struct Hidden {
    pub(crate) samples: usize,
    pub(crate) values: BTreeMap<ValueId, Stored>,
}

impl Hidden {
    /// The graph's inputs for one uncached pass over each sample.
    pub fn start(graph: &Graph, samples: &[Vec<u32>], workspace: &Workspace) -> Result<Self> {
        let task = find_task(graph, workspace.folder)?;
        let samples = samples.iter().filter(|tokens| !tokens.is_empty());
        Self::fed(graph, samples.map(|tokens| task.feeds(tokens)), workspace)
    }

    /// One sample for each set of the graph's inputs, which are given by name.
    pub fn fed(
        graph: &Graph,
        samples: impl Iterator<Item = ortq_runtime::Result<Vec<(String, Tensor)>>>,
        workspace: &Workspace,
    ) -> Result<Self> {
        ortq_runtime::release_freed_memory();
        let budget = activation_memory()?;
        let (mut writers, mut count) = (BTreeMap::<_, Writer>::new(), 0);
        for feeds in samples {
            workspace.runtime.check_cancelled()?;
            for (name, tensor) in feeds? {
                let required =
                    graph.find_value(&name).filter(|id| graph.value(*id).initializer().is_none());
                if let Some(id) = required {
                    writers.entry(id).or_insert_with(|| Writer::within(budget)).push(
                        count,
                        &tensor,
                        workspace.scratch,
                    )?;
                }
            }
            count += 1;
        }
        let values = writers.into_iter().map(|(id, writer)| (id, Stored::from_iter([writer])));
        if count == 0 {
            Err(Error::NoSamples)
        } else {
            Ok(Self { samples: count, values: values.collect() })
        }
    }

    /// Holds each value's tensors, one a sample, as [`Self::tensors`] gave them.
    pub fn holding(values: Vec<(ValueId, Vec<Tensor>)>, workspace: &Workspace) -> Result<Self> {
        let samples =
            values.iter().map(|(_, tensors)| tensors.len()).max().ok_or(Error::NoSamples)?;
        let mut hidden = Self { samples, values: BTreeMap::new() };
        for (id, tensors) in values {
            let mut writer = Writer::within(activation_memory()?);
            for (sample, tensor) in tensors.iter().enumerate() {
                writer.push(sample, tensor, workspace.scratch)?;
            }
            hidden.values.insert(id, Stored::from_iter([writer]));
        }
        Ok(hidden)
    }

    /// The values that are held.
    pub fn held(&self) -> impl Iterator<Item = ValueId> {
        self.values.keys().copied()
    }

    /// One value in each sample; empty if it is not held. A tensor takes memory only while it is read.
    pub fn tensors(&self, value: ValueId) -> Vec<Tensor> {
        (0..self.samples).filter_map(|sample| self.tensor(value, sample)).collect()
    }

    /// Drops the values that are not `is_kept`.
    pub fn retain(&mut self, is_kept: impl Fn(ValueId) -> bool) {
        self.values.retain(|id, _| is_kept(*id));
    }

    /// Drops what no block after this one reads.
    pub fn finish(&mut self, block: &Block) {
        self.retain(|id| block.live.contains(&id));
    }

    pub(crate) fn tensor(&self, value: ValueId, sample: usize) -> Option<Tensor> {
        self.values.get(&value)?.tensor(sample)
    }

    /// The held values with the types they turned out to have.
    pub(crate) fn signature(&self) -> Vec<(ValueId, TensorType)> {
        let typed = |id: &ValueId| {
            let first = self.tensor(*id, 0)?;
            Some((*id, TensorType::new(first.dtype(), first.dims().iter().map(|_| Dim::Unknown))))
        };
        self.values.keys().filter_map(typed).collect()
    }
}
