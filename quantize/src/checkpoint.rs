//! What a run keeps after each block, so that one that was killed resumes there.

mod record;
mod snapshots;
mod store;

pub(crate) use snapshots::Snapshots;
pub(crate) use store::Checkpoints;
