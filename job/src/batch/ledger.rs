//! Keeping `summary.json` true while several processes run a file's jobs.
//!
//! Each job leaves a record of its own, and the summary is always merged from all of them. So
//! shards and `--only` runs add up with no lock, which a shared folder may not have.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::error::Error;
use crate::pipeline::{Outcome, PlannedJob};
use crate::redaction::redact_error;
use crate::request::ShipLimits;
use crate::summary::{
    BatchSummary, ComparisonKey, JobRecord, JobState, Recommendation, SUMMARY_FILE, SUMMARY_PAGE,
};
use crate::{digest, files, html};

const RECORDS: &str = ".ortq-results";

fn without_folders(mut text: String, PlannedJob { job, output, .. }: &PlannedJob) -> String {
    job.local_folders(&std::path::absolute(output).unwrap_or_default()).cut_from(&mut text);
    text
}

fn pending(planned @ PlannedJob { name, job, .. }: &PlannedJob) -> JobRecord {
    JobRecord {
        name: name.clone(),
        model: without_folders(job.model.clone(), planned),
        preset: job.quantization.preset.to_string(),
        target: job.quantization.target.to_string(),
        job_sha256: digest::of_value(&job.as_written.as_str().into()),
        ..JobRecord::default()
    }
}

/// The whole message, where a record has the redacted one.
pub fn describe_error(planned: &PlannedJob, error: &Error) -> String {
    without_folders(error.to_string(), planned)
}

fn get_comparison_key(planned @ PlannedJob { job, .. }: &PlannedJob) -> ComparisonKey {
    let identity = match (&job.gate.task, &job.base) {
        (Some(task_file), _) => task_file.to_string_lossy().into_owned(),
        (None, Some(base)) => format!("{} on {base}", job.model),
        (None, None) => job.model.clone(),
    };
    ComparisonKey { label: without_folders(identity.clone(), planned), identity }
}

pub fn record(planned: &PlannedJob, result: &Result<Outcome, Error>) -> JobRecord {
    let (report, status) = match result {
        Ok(outcome) => (&outcome.report, outcome.status()),
        Err(error) => {
            let (exit_code, error) =
                (Some(error.status() as u8), Some(without_folders(redact_error(error), planned)));
            return JobRecord { status: JobState::Failed, exit_code, error, ..pending(planned) };
        }
    };
    let finite = |figure: f64| figure.is_finite().then_some(figure);
    JobRecord {
        status: if report.passed { JobState::Passed } else { JobState::MissedGate },
        exit_code: Some(status as u8),
        folder: Some(format!("{}{}", planned.name, if report.passed { "" } else { ".failed" })),
        kl: finite(report.kl),
        same_top: finite(report.same_top),
        ppl_ratio: report.ppl_ratio.and_then(finite),
        static_share: finite(report.static_share),
        bytes: Some(report.bytes),
        seconds: Some(report.seconds.total),
        measure: report.gate.encoder.as_ref().map(|score| score.measure.clone()),
        agreement_measure: report
            .gate
            .encoder
            .as_ref()
            .map(|score| score.agreement_measure.clone()),
        decode_tokens_per_second: report
            .quantized
            .speed
            .and_then(|own| finite(own.decode_tokens_per_second)),
        texts_per_second: report
            .quantized
            .encoder_speed
            .and_then(|own| finite(own.texts_per_second)),
        task_score: report.gate.task.as_ref().map(|score| score.quantized),
        float_task_score: report.gate.task.as_ref().map(|score| score.float),
        ..pending(planned)
    }
}

/// The records of a file's jobs, in the folder above theirs.
pub struct Ledger<'a> {
    root: &'a Path,
    jobs: &'a [PlannedJob],
    ship: Option<&'a ShipLimits>,
    /// This process's own records that could not be written.
    unsaved: Vec<JobRecord>,
}

impl<'a> Ledger<'a> {
    pub fn new(root: &'a Path, jobs: &'a [PlannedJob], ship: Option<&'a ShipLimits>) -> Self {
        Self { root, jobs, ship, unsaved: Vec::new() }
    }

    pub fn save(&mut self, record: &JobRecord) -> Result<()> {
        let saved = self.write(&self.record_path(&record.name), record);
        saved.inspect_err(|_| self.unsaved.push(record.clone()))
    }

    pub fn merge(&self) -> BatchSummary {
        let record = |planned: &PlannedJob| {
            let own = self.unsaved.iter().find(|record| record.name == planned.name);
            own.cloned().unwrap_or_else(|| self.load(planned))
        };
        let records: Vec<_> = self.jobs.iter().map(record).collect();
        let keys: Vec<_> = self.jobs.iter().map(get_comparison_key).collect();
        let ship = self.ship.map(|limits| Recommendation::of(&records, &keys, limits));
        BatchSummary::of(records, ship)
    }

    /// Writes the merged summary until it still holds afterwards: whichever process writes last has
    /// then seen every record.
    pub fn publish(&self) -> Result<()> {
        let mut summary = self.merge();
        loop {
            self.write(&self.root.join(SUMMARY_FILE), &summary)?;
            self.write_page(&summary)?;
            if std::mem::replace(&mut summary, self.merge()) == summary {
                return Ok(());
            }
        }
    }

    /// Whether someone else's file has the page's name. It is left as it is.
    pub fn is_page_taken(&self) -> bool {
        let path = self.root.join(SUMMARY_PAGE);
        path.exists() && !fs::read_to_string(path).is_ok_and(|page| html::is_own_page(&page))
    }

    fn write_page(&self, summary: &BatchSummary) -> Result<()> {
        if self.is_page_taken() {
            return Ok(());
        }
        let path = self.root.join(SUMMARY_PAGE);
        files::write_whole(&path, &html::batch(summary)?, &self.root.join(RECORDS))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn load(&self, planned: &PlannedJob) -> JobRecord {
        let (pending, bytes) = (pending(planned), fs::read(self.record_path(&planned.name)));
        let saved = bytes.ok().and_then(|bytes| serde_json::from_slice::<JobRecord>(&bytes).ok());
        saved.filter(|saved| saved.job_sha256 == pending.job_sha256).unwrap_or(pending)
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.root.join(RECORDS).join(format!("{name}.json"))
    }

    fn write(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        files::create_folder(&self.root.join(RECORDS))?;
        write(path, value, &self.root.join(RECORDS))
    }
}

/// The summary of a file's only job goes into that job's own folder.
pub fn publish_alone(
    record: JobRecord,
    folder: &Path,
    ship: Option<&ShipLimits>,
) -> Result<BatchSummary> {
    let records = vec![JobRecord { folder: Some(".".into()), ..record }];
    let ship = ship.map(|limits| Recommendation::of(&records, &[ComparisonKey::default()], limits));
    let summary = BatchSummary::of(records, ship);
    if BatchSummary::open(folder).ok().as_ref() != Some(&summary) {
        write(&folder.join(SUMMARY_FILE), &summary, folder.parent().unwrap_or(folder))?;
    }
    Ok(summary)
}

/// Refuses a folder whose `summary.json` is someone else's, and a job that would take that name.
pub fn check_folder<'a>(root: &Path, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
    let path = root.join(SUMMARY_FILE);
    if path.exists() && BatchSummary::open(root).is_err() {
        bail!(Error::usage(format!(
            "will not replace {}: ortq did not write it; move it, or choose another folder",
            path.display()
        )));
    }
    if names.any(|name| name.eq_ignore_ascii_case(SUMMARY_FILE)) {
        bail!(Error::usage(format!("a job cannot be named {SUMMARY_FILE}")));
    }
    Ok(())
}

fn write(path: &Path, value: &impl Serialize, staging: &Path) -> Result<()> {
    files::write_whole(path, &files::json_text(value)?, staging)
        .with_context(|| format!("cannot write {}", path.display()))
}
