//! A float16 residual stream, which needs no casts around its norms.

use std::collections::{BTreeSet, HashSet};

use super::float_inputs;
use crate::{DataType, Graph, Result, ValueId, find_norms};

impl Graph {
    /// Makes the norms that add to the residual stream compute in float16, if each of them adds
    /// the result of a float16 node. A stream that float32 nodes write to may be too large for that.
    /// Returns whether the graph changed.
    ///
    /// A sum can still overflow, and then no logit is finite. The result is not for storing, since
    /// older CUDA kernels also sum a norm's squares in float16, and give zeros where those overflow.
    pub fn narrow_residual_stream(&mut self) -> Result<bool> {
        let (mut norms, halves) = (find_norms(self), self.halves()?);
        norms.retain(|norm| norm.inputs.len() > 1);
        let is_widened = |value: &ValueId| self.before_widening(*value, &halves).is_some();
        if norms.is_empty() || !norms.iter().all(|norm| norm.inputs.iter().any(is_widened)) {
            return Ok(false);
        }
        let nodes: BTreeSet<_> = norms.into_iter().flat_map(|norm| norm.nodes).collect();
        self.narrow(&nodes, false)?;
        self.remove_round_trips()?;
        Ok(true)
    }

    fn remove_round_trips(&mut self) -> Result<()> {
        let halves = self.halves()?;
        let casts = self.nodes().filter(|(_, node)| node.cast_type() == Some(DataType::F16));
        let trips = casts.filter_map(|(_, cast)| {
            Some((cast.output(0)?, self.before_widening(cast.input(0)?, &halves)?))
        });
        for (end, start) in trips.collect::<Vec<_>>() {
            self.replace_uses(end, start)?;
        }
        self.prune();
        Ok(())
    }

    fn before_widening(&self, wide: ValueId, halves: &HashSet<ValueId>) -> Option<ValueId> {
        let cast = self.producer(wide).filter(|node| node.cast_type() == Some(DataType::F32))?;
        cast.input(0).filter(|source| halves.contains(source))
    }

    /// The values that are certain to be float16. A file declares no type for most.
    fn halves(&self) -> Result<HashSet<ValueId>> {
        let mut halves = HashSet::new();
        for node in self.topological_order()?.into_iter().map(|id| self.node(id)) {
            let mut operands = float_inputs(node).iter().filter_map(|slot| node.input(*slot));
            if node.cast_type() == Some(DataType::F16)
                || operands.any(|value| halves.contains(&value))
            {
                halves.extend(node.writes());
            }
        }
        Ok(halves)
    }
}
