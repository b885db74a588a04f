//! The jobs of a file as one piece of work: which of them to run, where, and what came of each.

mod estimate;
mod ledger;
mod preflight;
mod shard;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use globset::Glob;
use ortq_runtime::Provider;

pub use self::estimate::{DryRun, Estimate, EstimatedJob};
use self::ledger::Ledger;
pub use self::shard::Shard;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::pipeline::{self, Order, Outcome, PlannedJob};
use crate::request::{self, Job, JobFile, ShipLimits};
use crate::status::Status;
use crate::summary::{self, BatchSummary};

/// A job file that has been read and checked, with the part of it that this process is to run.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The one job's folder, or the folder above those of several.
    root: PathBuf,
    jobs: Vec<PlannedJob>,
    selected: Vec<PlannedJob>,
    ship: Option<ShipLimits>,
}

/// What came of running a [`Batch`].
#[derive(Debug)]
#[non_exhaustive]
pub struct BatchOutcome {
    /// The worst of the jobs that this process ran.
    pub status: Status,
    /// Every job of the file, those that other processes ran included. The errors of this process's
    /// jobs are complete here, where `summary.json` omits what may quote a row.
    pub summary: BatchSummary,
    /// Why `summary.json` could not be written. The jobs' own folders are there all the same.
    pub summary_error: Option<Error>,
}

impl Batch {
    /// Checks the whole file, the files that it names, and every folder that it would write.
    /// The output folder is `output`, else the file's own `output`, else `out/FILE_NAME`.
    pub fn read(file: impl AsRef<Path>, output: Option<&Path>) -> Result<Self> {
        let file = file.as_ref();
        let JobFile { output: own_output, jobs, ship } = JobFile::read(file, Job::check_files)?;
        let by_default = || Path::new("out").join(file.file_stem().unwrap_or_default());
        let root = output.map(Path::to_owned).or(own_output).unwrap_or_else(by_default);
        let several = jobs.len() > 1;
        if several {
            ledger::check_folder(&root, jobs.iter().map(|(name, _)| name.as_str()))?;
        }
        let place = |(name, job): (String, Job)| {
            let output = if several { root.join(&name) } else { root.clone() };
            pipeline::check_output(&output)?;
            Ok(PlannedJob { name, output, job })
        };
        let jobs: Vec<_> = jobs.into_iter().map(place).collect::<Result<_>>()?;
        Ok(Self { selected: jobs.clone(), jobs, root, ship })
    }

    /// Every job of the file.
    pub fn jobs(&self) -> &[PlannedJob] {
        &self.jobs
    }

    /// The jobs that [`Batch::run`] will run.
    pub fn selected(&self) -> &[PlannedJob] {
        &self.selected
    }

    /// Keeps to the jobs whose names match one of the globs `only`, if any is given; and of those,
    /// to the shard's.
    pub fn select(self, only: &[String], shard: Option<Shard>) -> Result<Self> {
        let mut patterns = Vec::new();
        for text in only {
            let refuse = |why: String| Error::usage(format!("--only {text}: {why}"));
            let pattern = Glob::new(text).map_err(|error| refuse(error.kind().to_string()))?;
            let pattern = pattern.compile_matcher();
            if !self.jobs.iter().any(|job| pattern.is_match(&job.name)) {
                let names: Vec<_> = self.jobs.iter().map(|job| job.name.as_str()).collect();
                return Err(refuse(format!(
                    "no job has such a name; {}",
                    request::suggest(text, &names)
                )));
            }
            patterns.push(pattern);
        }
        let is_named = |job: &&PlannedJob| {
            only.is_empty() || patterns.iter().any(|one| one.is_match(&job.name))
        };
        let named: Vec<_> = self.jobs.iter().filter(is_named).collect();
        let range = shard.map_or(0..named.len(), |shard| shard.range(named.len()));
        let selected = named[range].iter().copied().cloned().collect();
        Ok(Self { selected, ..self })
    }

    /// Checks the selected jobs, and gives the disk and memory that they need, without fetching weights.
    pub fn dry_run(&self, context: &Context) -> DryRun {
        DryRun::of(&self.selected, context)
    }

    /// Runs the selected jobs in turn, and gives each one's result to `each` as it comes.
    ///
    /// Where the file has several jobs, one that fails does not stop the others. The error of a
    /// file's only job is returned, and so is cancellation.
    pub fn run(
        &self,
        context: &Context,
        mut each: impl FnMut(&PlannedJob, Result<Outcome>),
    ) -> Result<BatchOutcome> {
        let cache = context.stage_cache()?;
        self.load_runtime_for_all(context);
        let (mut ledger, mut records) =
            (Ledger::new(&self.root, &self.jobs, self.ship.as_ref()), Vec::new());
        let (several, mut errors) = (self.jobs.len() > 1, HashMap::new());
        for (index, planned) in self.selected.iter().enumerate() {
            let PlannedJob { name, output, job } = planned;
            if several {
                context.progress.note(&format!(
                    "job {} of {}: {name}",
                    index + 1,
                    self.selected.len()
                ));
            }
            let order = Order { job, output, later: &self.selected[index + 1..], cache: &cache };
            let result = context.perform(|| pipeline::run(&order, context));
            // Not in mid-sweep, when the cache holds the models of the jobs to come.
            if order.later.first().is_none_or(|next| next.job.model != job.model) {
                cache.trim();
            }
            let record = ledger::record(planned, &result);
            if !several {
                let outcome = result?;
                let (status, summary) = (
                    outcome.status(),
                    ledger::publish_alone(record, &outcome.folder, self.ship.as_ref())?,
                );
                each(planned, Ok(outcome));
                return Ok(BatchOutcome { status, summary, summary_error: None });
            }
            if result.is_err() && context.progress.cancel.is_cancelled() {
                // The job stays pending, and the summary tells of those before it.
                let _ = ledger.publish();
                return Err(Error::cancelled());
            }
            if let Err(error) = ledger.save(&record) {
                context.progress.warn(&Error::from(error).to_string());
            }
            errors.extend(
                result.as_ref().err().map(|error| (name, ledger::describe_error(planned, error))),
            );
            each(planned, result);
            records.push(record);
        }
        let summary_error = several.then(|| ledger.publish().err()).flatten().map(Error::from);
        let page = self.root.join(summary::SUMMARY_PAGE);
        if several && ledger.is_page_taken() {
            context
                .progress
                .warn(&format!("{} is left as it is: ortq did not write it", page.display()));
        } else if several && summary_error.is_none() {
            context.progress.note(&format!("{} compares the jobs", page.display()));
        }
        let mut summary = ledger.merge();
        for record in summary.jobs.iter_mut().filter(|record| record.error.is_some()) {
            record.error = errors.remove(&record.name).or(record.error.take());
        }
        Ok(BatchOutcome { status: summary::worst(&records), summary, summary_error })
    }

    /// A process loads one ONNX Runtime, and only the GPU build serves both providers.
    fn load_runtime_for_all(&self, context: &Context) {
        let uses = |provider| self.selected.iter().any(|planned| planned.job.provider == provider);
        if uses(Provider::Cpu)
            && uses(Provider::Cuda)
            && let Err(error) = context.runtime(Provider::Cuda)
        {
            context.progress.warn(&format!("the jobs on CUDA will fail: {error}"));
        }
    }
}
