//! What each stage's result depends on, and its way in and out of the cache.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use ortq_calibrate::Origin;
use ortq_runtime::{EncoderTask, Runtime};
use serde_json::{Value, json};

use crate::cache::{self, StageCache};
use crate::context::Context;
use crate::progress::Progress;
use crate::request::Job;
use crate::source::Source;
use crate::watch::Watch;
use crate::{digest, output};

pub const SAMPLES: &str = "samples";
pub const QUANTIZE: &str = "quantize";
/// Each block's result, while a quantize stage is unfinished.
pub const BLOCKS: &str = "blocks";

pub struct Stages<'a> {
    pub cache: &'a StageCache,
    /// What the model gives, if it is an encoder. Some of a job's defaults follow from it.
    pub task: Option<EncoderTask>,
    /// Whether to leave earlier results unread.
    pub fresh: bool,
    /// Started before the digests were taken.
    pub watch: Watch,
    /// The files of the job's data, statistics and task.
    pub data_files: Vec<PathBuf>,
    progress: &'a Progress,
    /// What ortq was built from, and digests of each kind of file that the job reads.
    tool: Value,
    companions: Value,
    weights: Value,
    data: Value,
    statistics: Value,
    task_rows: Value,
    served: RefCell<Vec<String>>,
}

impl<'a> Stages<'a> {
    /// `job` has its data sets' files filled in.
    pub fn new(
        job: &Job,
        (source, task): (&Source, Option<EncoderTask>),
        runtime: &Runtime,
        cache: &'a StageCache,
        context: &'a Context,
    ) -> Result<Self> {
        let notes = cache.notes();
        let one = |path: &PathBuf| match path.is_file() {
            true => notes.of_file(path).with_context(|| format!("cannot read {}", path.display())),
            // A pipe can be read only once, and is never the same again.
            false => Ok(format!("{} {:?}", std::process::id(), SystemTime::now())),
        };
        let all = |files: Vec<PathBuf>| -> Result<Value> {
            let named = |path: &PathBuf| {
                Ok(json!([path.file_name().map(|name| name.to_string_lossy()), one(path)?]))
            };
            Ok(digest::of_value(&files.iter().map(named).collect::<Result<_>>()?).into())
        };
        let sources = job.calibration.data.iter().chain(&job.gate.data);
        let data = sources.map(|source| source.files()).collect::<Result<Vec<_>, _>>()?;
        let task_files = job
            .gate
            .task
            .iter()
            .map(|file| Origin::Path(file.clone()).files())
            .next()
            .transpose()?
            .unwrap_or_default();
        let companions = ortq_folder::companion_files(&source.folder)?;
        let weights = source.weight_files()?;
        let data_files: Vec<_> =
            data.iter().flatten().chain(&job.stats).chain(&task_files).cloned().collect();
        let watch = Watch::start(companions.iter().chain(&weights).chain(&data_files).cloned());
        Ok(Self {
            cache,
            task,
            watch,
            data_files,
            fresh: context.fresh,
            progress: &context.progress,
            tool: json!([
                cache::VERSION,
                env!("CARGO_PKG_VERSION"),
                env!("ORTQ_SOURCES"),
                runtime.version()
            ]),
            companions: all(companions)?,
            weights: all(weights)?,
            data: data.into_iter().map(all).collect::<Result<_>>()?,
            statistics: job.stats.as_ref().map(one).transpose()?.into(),
            task_rows: all(task_files)?,
            served: RefCell::default(),
        })
    }

    pub fn export_key(&self) -> String {
        digest::of_value(&json!([self.tool, self.companions, self.weights]))
    }

    pub fn samples_key(&self, job: &Job) -> String {
        let Self { tool, companions, data, statistics, .. } = self;
        let gate = json!([job.gate.data, job.gate.tokens, job.gate.long_window]);
        digest::of_value(&json!([
            tool,
            self.task,
            companions,
            data,
            statistics,
            job.calibration,
            gate
        ]))
    }

    /// It depends on the samples themselves, and not on how they were drawn.
    pub fn quantize_key(&self, job: &Job, samples: &[Vec<u32>]) -> String {
        let settings = job.for_task(self.task).quantization.resolved();
        digest::of_value(&json!([
            self.export_key(),
            samples,
            self.statistics,
            settings,
            job.provider
        ]))
    }

    /// Of the float model's attempts.
    pub fn task_key(&self, job: &Job) -> String {
        digest::of_value(&json!([self.export_key(), self.task_rows, job.provider]))
    }

    pub fn output_key(&self, job: &Job) -> String {
        digest::of_value(&json!([
            self.export_key(),
            self.data,
            self.task_rows,
            self.statistics,
            job.for_task(self.task).resolved()
        ]))
    }

    /// The folder where this very job has already left its result, good or bad.
    pub fn current_output(&self, job: &Job, output: &Path) -> Option<PathBuf> {
        let (key, notes) = (self.output_key(job), self.cache.notes());
        let output = output.canonicalize().or_else(|_| std::path::absolute(output)).ok()?;
        let places = [output::failed(&output), output];
        places.into_iter().rfind(|place| !self.fresh && output::is_current(place, &key, &notes))
    }

    /// Copies a cached result into the new folder `destination`, if there is a sound one.
    pub fn fetch(&self, stage: &str, key: &str, destination: &Path) -> bool {
        let found = !self.fresh
            && self.cache.fetch(stage, key, destination).unwrap_or_else(|error| {
                self.progress.warn(&format!("the cached {stage} stage is not used: {error}"));
                false
            });
        if found {
            self.progress.note(&format!("{stage}: taken from the cache"));
            self.served.borrow_mut().push(stage.to_owned());
        }
        found
    }

    /// Whether the cache took it. One that is full or read-only costs time later, and never this result.
    pub fn store(&self, stage: &str, key: &str, label: &str, source: &Path) -> Result<bool> {
        self.watch.check()?;
        if self.fresh {
            self.cache.remove(stage, key);
        }
        let warn = |error| self.progress.warn(&format!("the {stage} stage is not cached: {error}"));
        Ok(self.cache.store(stage, key, label, source).map_err(warn).is_ok())
    }

    /// The folder in which a stopped quantize stage left its blocks, or else a new one. `None` if
    /// the cache takes nothing.
    pub fn checkpoints(&self, key: &str, label: &str) -> Option<PathBuf> {
        if self.fresh {
            self.cache.remove(BLOCKS, key);
        } else if self.cache.holds(BLOCKS, key) {
            self.progress.note("resuming with the blocks that an earlier run finished");
        }
        self.cache.working_folder(BLOCKS, key, label)
    }

    pub fn served(&self) -> Vec<String> {
        self.served.borrow().clone()
    }
}
