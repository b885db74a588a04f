//! What a job reads: the model's files, and the tokens to calibrate and to verify on.

use std::fs;
use std::path::Path;

use anyhow::Result;
use ortq_calibrate::{Drawn, Statistics, Workspace};
use ortq_evaluate::VerificationText;
use ortq_evaluate::task::Row;
use ortq_quantize::Calibration;
use ortq_runtime::{CancelToken, EncoderTask, Provider};

use super::drawing::{draw, draw_excluding, verification_text};
use super::stages::{SAMPLES, Stages};
use crate::cache::StageCache;
use crate::context::Context;
use crate::error::Error;
use crate::request::Job;
use crate::source::{self, Source};
use crate::{files, hub};

const DRAWN_FILE: &str = "drawn.json";

/// A job's files, all on this machine.
pub struct Located<'a> {
    pub source: Source,
    pub stages: Stages<'a>,
    /// With its data sets' files filled in.
    job: Job,
    float_bytes: u64,
    statistics: Option<Statistics>,
}

pub struct Inputs<'a> {
    pub source: Source,
    pub stages: Stages<'a>,
    /// The size of the float weights.
    pub float_bytes: u64,
    pub samples: Vec<Vec<u32>>,
    /// Present if the job names a statistics file; `samples` are then the file's.
    pub statistics: Option<Statistics>,
    pub verification: VerificationText,
    /// Empty if the job has no task.
    pub task_rows: Vec<Row>,
    /// The job with its revisions and checksums.
    pub pinned: Job,
    pub warnings: Vec<String>,
    /// With its data sets' files filled in.
    job: Job,
    cancel: CancelToken,
}

impl<'a> Located<'a> {
    /// Opens the model once, so that bad input fails before the slow stages.
    pub fn find(job: &Job, cache: &'a StageCache, context: &'a Context) -> Result<Self> {
        let mut job = job.clone();
        job.sources().try_for_each(|source| hub::fetch_dataset(source, &context.progress))?;
        let source =
            source::resolve(&job.model, job.base.as_deref().or(context.base()), &context.progress)?;
        let runtime = context.runtime(job.provider)?;
        context.progress.stage("reading the model and the data");
        let graph = source.load_for_quantizing()?.graph;
        let (float_bytes, task) =
            (graph.weight_bytes(), EncoderTask::of(&graph, Some(&source.folder))?);
        source.check_head(task, job.as_embedder)?;
        let stages = Stages::new(&job, (&source, task), &runtime, cache, context)?;
        let statistics = job.stats.as_deref().map(Statistics::load).transpose()?;
        Ok(Self { source, stages, job, float_bytes, statistics })
    }

    pub fn read(self, scratch: &Path, context: &Context) -> Result<Inputs<'a>> {
        let longest = ortq_runtime::context_length(&self.source.folder)?.unwrap_or(usize::MAX);
        let read_task = |file| crate::task::read(file, &self.source.folder, self.stages.task);
        let task = self.job.gate.task.as_deref().map(read_task).transpose();
        let (task_rows, of_task) = task.map_err(Error::in_rows)?.unwrap_or_default();
        let drawn = self.stages.watch.vouch(self.cached_draw(scratch, context))?;
        let pinned =
            super::provenance::pinned(&self.job, &self.source, &self.stages.cache.notes())?;
        let changed = self.job.changed_files(&pinned.sha256);
        let verification = verification_text(&drawn, longest, self.job.gate.decode_steps);
        let (
            Self { source, stages, float_bytes, statistics, job },
            Drawn { samples, warnings, .. },
        ) = (self, drawn);
        let warnings = [warnings, of_task, changed].concat();
        warnings.iter().for_each(|warning| context.progress.warn(warning));
        let warnings = [source.warn_of_oddities(&context.progress)?, warnings].concat();
        Ok(Inputs {
            source,
            stages,
            float_bytes,
            samples,
            statistics,
            verification,
            task_rows,
            pinned,
            warnings,
            job,
            cancel: context.progress.cancel.clone(),
        })
    }

    fn cached_draw(&self, scratch: &Path, context: &Context) -> Result<Drawn> {
        let (key, folder) = (self.stages.samples_key(&self.job), scratch.join(SAMPLES));
        let path = folder.join(DRAWN_FILE);
        if self.stages.fetch(SAMPLES, &key, &folder) {
            return Ok(serde_json::from_slice(&fs::read(&path)?)?);
        }
        let drawn = draw(
            (&self.source.folder, self.stages.task),
            &self.job,
            self.statistics.as_ref(),
            &context.progress.cancel,
        )
        .map_err(Error::in_rows)?;
        files::create_folder(&folder)?;
        files::write(&path, &serde_json::to_string(&drawn)?)?;
        let names: Vec<_> = self.job.calibration.data.iter().map(ToString::to_string).collect();
        self.stages.store(SAMPLES, &key, &names.join(", "), &folder)?;
        Ok(drawn)
    }
}

impl Inputs<'_> {
    /// Gives `work` what the libraries need to run the model block by block.
    pub fn with_workspace<T>(
        &self,
        provider: Provider,
        scratch: &Path,
        context: &Context,
        work: impl FnOnce(&Workspace) -> Result<T>,
    ) -> Result<T> {
        self.stages.watch.vouch(work(&Workspace {
            runtime: &context.runtime(provider)?,
            provider,
            threads: Some(context.threads()),
            folder: Some(&self.source.folder),
            scratch,
            progress: &|stage, done, total| context.progress.update(stage, done, total),
        }))
    }

    /// The windows of a gate of `token_count` tokens, none of which calibration has read.
    pub fn draw_gate_windows(&self, token_count: usize) -> Result<Vec<(String, Vec<u32>)>> {
        if !self.job.has_rereadable_data() {
            return Ok(Vec::new());
        }
        let (mut job, directory) = (self.job.clone(), &self.source.folder);
        job.gate.tokens = token_count;
        let drawn = draw_excluding((directory, None), &job, Some(&self.samples), &self.cancel);
        let max_tokens = ortq_runtime::context_length(directory)?.unwrap_or(usize::MAX);
        Ok(verification_text(&drawn.map_err(Error::in_rows)?, max_tokens, 0).windows)
    }

    pub fn calibration(&self) -> Calibration {
        match &self.statistics {
            Some(statistics) => Calibration::Statistics(statistics.clone()),
            None => Calibration::Samples(self.samples.clone()),
        }
    }
}
