//! Per-channel statistics, saved for a later job's `stats`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail};
use ortq_calibrate::Statistics;
use serde::Serialize;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::output::WorkFolder;
use crate::pipeline::Located;
use crate::request::Job;

/// A statistics file that was written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Calibrated {
    /// The file.
    #[serde(serialize_with = "crate::files::path_as_text")]
    pub output: PathBuf,
    /// How many activations have statistics in it.
    pub sites: usize,
    /// How many samples they were collected over.
    pub samples: usize,
    /// The tokens in all of those.
    pub tokens: usize,
    /// What was wrong with the data.
    pub warnings: Vec<String>,
}

/// Collects the statistics of the job's model on its calibration data, into the file `output`.
pub fn calibrate(job: &Job, output: impl AsRef<Path>, context: &Context) -> Result<Calibrated> {
    let (job, output) = (job.checked()?, output.as_ref());
    context.perform(|| {
        if output.exists() && Statistics::load(output).is_err() {
            bail!(Error::usage(format!(
                "will not replace {}: it is not a statistics file; choose another name",
                output.display()
            )));
        }
        let work = WorkFolder::beside(output, &context.progress)?;
        let (cache, scratch) = (context.stage_cache()?, work.scratch());
        let inputs = Located::find(&job, &cache, context)?.read(&scratch, context)?;
        let statistics = inputs.with_workspace(job.provider, &scratch, context, |workspace| {
            Ok(Statistics::collect(&inputs.source.load()?, inputs.samples.clone(), workspace)?)
        })?;
        let staged = scratch.join("statistics");
        statistics.save(&staged)?;
        // It holds the samples' token ids. A file system without modes is no reason to stop.
        if job.has_user_text() {
            let _ = crate::files::make_private(&staged);
        }
        fs::rename(staged, work.destination())
            .with_context(|| format!("cannot write {}", output.display()))?;
        Ok(Calibrated {
            output: output.to_owned(),
            sites: statistics.sites().len(),
            samples: statistics.samples().len(),
            tokens: statistics.samples().iter().map(Vec::len).sum(),
            warnings: inputs.warnings,
        })
    })
}
