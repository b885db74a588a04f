//! A job keeps a checkpoint's head, unless it asks for an embedder.

use anyhow::{Result, bail};
use ortq_runtime::EncoderTask;

use super::Source;
use crate::error::Error;

impl Source {
    /// Fails if the export, whose task is `task`, is an embedder that the job did not ask for, or
    /// is not the embedder that `as_embedder` asks for.
    pub fn check_head(&self, task: Option<EncoderTask>, as_embedder: bool) -> Result<()> {
        if as_embedder && task != Some(EncoderTask::Embedding) {
            let noun = task.map_or("a text generator", EncoderTask::noun);
            bail!(Error::usage(format!(
                "`as_embedder` is set, but the model is {noun}, whose head is always kept"
            )));
        }
        if as_embedder || self.onnx.is_some() || task.is_none() {
            return Ok(());
        }
        let modules = ortq_export::find_dropped_head(&self.folder)?;
        if !modules.is_empty() {
            bail!(
                "the checkpoint has a head that cannot be kept (tensors under {modules:?}); set the \
                 job key `as_embedder` to true to quantize it without that head, as an embedder"
            );
        }
        Ok(())
    }
}
