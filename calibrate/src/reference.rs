//! The float model's logits, computed without ever loading it whole.

use std::sync::{Mutex, PoisonError};

use ndarray::Array2;
use ortq_graph::{Model, ValueId};
use ortq_runtime::Session;

use crate::blocks::{Block, block_ends, cut_blocks};
use crate::error::{Error, Result};
use crate::hidden::Hidden;
use crate::idle::in_idle_time;
use crate::replay::BlockRunner;
use crate::workspace::Workspace;

/// Logits for some windows of tokens. They are far larger than what the model's last block reads,
/// so that is what is kept, and the block runs when a window is asked for.
pub struct ReferenceLogits {
    hidden: Hidden,
    logits: ValueId,
    /// `None` if `hidden` has the logits themselves.
    head: Option<Head>,
}

struct Head {
    session: Mutex<Session>,
    inputs: Vec<(ValueId, String)>,
}

impl ReferenceLogits {
    /// One row for each token of the window.
    pub fn window(&self, index: usize) -> Result<Array2<f32>> {
        let missing = || Error::NotComputed(format!("window {index}"));
        let held = |id: ValueId| self.hidden.tensor(id, index).ok_or_else(missing);
        let Some(Head { session, inputs }) = &self.head else {
            return Ok(held(self.logits)?.to_matrix()?);
        };
        let feeds = inputs.iter().map(|(id, name)| Ok((name.clone(), held(*id)?)));
        let feeds = feeds.collect::<Result<Vec<_>>>()?;
        let mut outputs = session.lock().unwrap_or_else(PoisonError::into_inner).run(&feeds)?;
        Ok(outputs.pop().ok_or_else(missing)?.1.to_matrix()?)
    }
}

/// Runs each window, none of which may be empty, in one uncached pass.
pub fn reference_logits(
    model: &Model,
    windows: &[Vec<u32>],
    workspace: &Workspace,
) -> Result<ReferenceLogits> {
    ReferencePass::start(model, windows, workspace)?.finish(workspace)
}

/// [`reference_logits`] in steps, so that other work can go on meanwhile.
pub struct ReferencePass {
    model: Model,
    /// All blocks but the last, of which the first `done` have run.
    body: Vec<Block>,
    done: usize,
    hidden: Hidden,
    logits: ValueId,
}

impl ReferencePass {
    /// Runs nothing yet. No window may be empty.
    pub fn start(model: &Model, windows: &[Vec<u32>], workspace: &Workspace) -> Result<Self> {
        if windows.iter().any(Vec::is_empty) {
            return Err(Error::NoSamples);
        }
        let model = model.normalized()?;
        let ends = block_ends(&model.graph)?;
        let mut body = cut_blocks(&model.graph, &ends)?;
        let (_, &logits) = body.pop().zip(ends.last()).ok_or(Error::NoLogits)?;
        let hidden = Hidden::start(&model.graph, windows, workspace)?;
        Ok(Self { model, body, done: 0, hidden, logits })
    }

    /// Does `work`, and meanwhile runs blocks on one more thread, in the time that `work` leaves idle.
    /// A block that fails is left for [`Self::finish`] to tell of.
    pub fn advance_beside<T>(&mut self, workspace: &Workspace, work: impl FnOnce() -> T) -> T {
        let quiet = workspace.quiet();
        in_idle_time(work, || {
            self.step(&Workspace { threads: Some(1), ..quiet() }).unwrap_or(false)
        })
    }

    /// Runs the blocks that are left.
    pub fn finish(mut self, workspace: &Workspace) -> Result<ReferenceLogits> {
        for index in self.done..self.body.len() {
            (workspace.progress)("running the float model", index, self.body.len() + 1);
            self.step(workspace)?;
        }
        let Self { model, hidden, logits, .. } = self;
        // Opened for one sample, it gets every thread.
        let one = Hidden { samples: 1, ..hidden.clone() };
        let head = BlockRunner::open(&model, &one, &[logits], workspace)?.into_session();
        ortq_runtime::release_freed_memory();
        let head = head.map(|(session, inputs)| Head { session: Mutex::new(session), inputs });
        Ok(ReferenceLogits { hidden, logits, head })
    }

    /// Whether there was a block to run.
    fn step(&mut self, workspace: &Workspace) -> Result<bool> {
        let Some(block) = self.body.get(self.done) else { return Ok(false) };
        block.run(&self.model, &mut self.hidden, &[], workspace)?;
        self.done += 1;
        Ok(true)
    }
}
