//! The values between two blocks, kept now and then. They are too large to keep after every block,
//! and the blocks since are quick to run again, with nothing to fit.

use std::time::{Duration, Instant};

use ortq_calibrate::{Hidden, Workspace};
use ortq_graph::{Graph, Tensor};

use super::store::Checkpoints;

const INTERVAL: Duration = Duration::from_secs(90);

/// The block that comes next, and each stream's values by name.
type Snapshot = (usize, Vec<Vec<(String, Vec<Tensor>)>>);

pub(crate) struct Snapshots<'a> {
    checkpoints: Checkpoints<'a>,
    name: String,
    due: Instant,
}

impl<'a> Snapshots<'a> {
    pub(crate) fn new(checkpoints: Checkpoints<'a>, stage: &str) -> Self {
        let due = Instant::now() + if cfg!(test) { Duration::ZERO } else { INTERVAL };
        Self { checkpoints, name: format!("{stage}-values"), due }
    }

    /// The streams as they were before some block up to `latest`, with that block.
    pub(crate) fn latest<const N: usize>(
        &self,
        graph: &Graph,
        latest: usize,
        workspace: &Workspace,
    ) -> Option<(usize, [Hidden; N])> {
        let (next, streams): Snapshot = self.checkpoints.load(&self.name)?;
        let restore = |values: Vec<(String, Vec<Tensor>)>| {
            let by_id = values.into_iter().map(|(name, all)| Some((graph.find_value(&name)?, all)));
            Hidden::holding(by_id.collect::<Option<Vec<_>>>()?, workspace).ok()
        };
        let streams = (next <= latest).then_some(streams)?.into_iter().map(restore);
        Some((next, streams.collect::<Option<Vec<_>>>()?.try_into().ok()?))
    }

    /// Keeps the streams as they are before block `next`, if that is due.
    pub(crate) fn offer<const N: usize>(
        &mut self,
        graph: &Graph,
        next: usize,
        streams: [&Hidden; N],
    ) {
        if Instant::now() >= self.due {
            let named = |hidden: &Hidden| {
                hidden
                    .held()
                    .map(|id| (graph.value(id).name().to_owned(), hidden.tensors(id)))
                    .collect()
            };
            let snapshot: Snapshot = (next, streams.map(named).into());
            self.checkpoints.save(&self.name, &snapshot);
            self.due = Instant::now() + INTERVAL;
        }
    }
}
