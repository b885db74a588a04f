//! A batch as tables: what it will need, and what came of it.

use std::fmt::{self, Display, Formatter};

use super::table;
use crate::batch::{DryRun, EstimatedJob};
use crate::summary::{BatchSummary, JobRecord};
use crate::units::{kl, one_line, percent, size};

impl Display for DryRun {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let row = |EstimatedJob { planned, estimate, .. }: &EstimatedJob| {
            let sizes = estimate
                .map(|one| [one.output_bytes, one.scratch_bytes, one.memory_bytes].map(size));
            let sizes = sizes.unwrap_or_else(|| ["?"; 3].map(String::from));
            [
                [
                    planned.name.clone(),
                    planned.job.model.clone(),
                    planned.output.display().to_string(),
                ],
                sizes,
            ]
            .concat()
        };
        let header = ["job", "model", "output", "size", "scratch", "memory"];
        out.write_str(&table::render(&header, self.jobs.iter().map(row)))?;
        let known = || self.jobs.iter().filter_map(|job| job.estimate);
        let (Some(scratch), Some(memory)) =
            (known().map(|one| one.scratch_bytes).max(), known().map(|one| one.memory_bytes).max())
        else {
            return Ok(());
        };
        let outputs = known().fold(0u64, |sum, one| sum.saturating_add(one.output_bytes));
        write!(
            out,
            "\nAbout {} of output and as much again in the stage cache, {} of scratch files a job, and {} of memory.\nJobs that calibrate together each hold their scratch files at once. Downloads are not counted.",
            size(outputs),
            size(scratch),
            size(memory)
        )
    }
}

impl Display for BatchSummary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let metrics = self.metric_names();
        let row = |job: &JobRecord| {
            let cause = job.error.as_ref().map(|error| format!(": {error}"));
            let result = job.status.in_words().to_owned() + &cause.unwrap_or_default();
            let errors = metrics.iter().map(|&metric| {
                let has_metric = job.bytes.is_some() && job.metric_name() == metric;
                has_metric.then(|| kl(job.kl.unwrap_or(f64::NAN)))
            });
            let figures = [job.bytes.map(size)]
                .into_iter()
                .chain(errors)
                .chain([job.static_share.map(percent)]);
            let figures = figures.map(|figure| figure.unwrap_or("-".into()));
            [job.name.clone()].into_iter().chain(figures).chain([result]).collect()
        };
        let header = [&["job", "size"][..], &metrics, &["static", "result"]].concat();
        out.write_str(&table::render(&header, self.jobs.iter().map(row)))?;
        let Some(ship) = &self.ship else { return Ok(()) };
        let describe = |job: &Option<String>, reason| match job {
            Some(name) => format!("Ship {name}. {reason}"),
            None => String::clone(reason),
        };
        writeln!(out, "\n{}", describe(&ship.job, &ship.reason))?;
        ship.groups.iter().try_for_each(|choice| {
            writeln!(
                out,
                "  {}: {}",
                one_line(&choice.group),
                describe(&choice.job, &choice.reason)
            )
        })
    }
}
