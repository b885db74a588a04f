//! `ortq run`: every stage, for every job in a file.

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use crate::cli::terminal::Terminal;
use crate::{Batch, Error, Outcome, PlannedJob, Recommendation, Report, Shard, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The job file
    #[arg(value_name = "JOB.yaml")]
    file: PathBuf,
    /// The output folder; several jobs each get one below it [default: the file's `output`, else out/JOB]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Check the file, its models and its data, and list its jobs with the disk and memory that they need
    #[arg(long)]
    dry_run: bool,
    /// Run only the jobs whose names match. Repeatable
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Run the I-th of N parts [default: from a Slurm array or a Kubernetes Indexed Job]
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Redo every stage, whatever is cached or already written
    #[arg(long)]
    fresh: bool,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let batch = Batch::read(&args.file, args.output.as_deref())?;
    let shard = args.shard.map_or_else(Shard::from_environment, |shard| Ok(Some(shard)))?;
    let batch = batch.select(&args.only, shard)?;
    if let Some(shard) = shard {
        let (selected, all) = (batch.selected().len(), batch.jobs().len());
        terminal.progress.note(&format!("shard {shard}: {selected} of {all} jobs"));
        if selected == 0 {
            let origin = if args.shard.is_some() { "--shard" } else { "the scheduler's array" };
            terminal.progress.warn(&format!(
                "nothing to do here: {origin} has more shards than there are jobs, and the others run them; `--shard 0/1` runs the whole file in this process"
            ));
        }
    }
    let context = terminal.context.clone().with_fresh(args.fresh);
    if args.dry_run {
        let dry_run = batch.dry_run(&context);
        terminal.show(&dry_run)?;
        for job in &dry_run.jobs {
            if let Some(error) = &job.error {
                terminal.progress.note(&format!("error: {}: {error}", job.planned.name));
            }
        }
        return Ok(dry_run.status());
    }

    let mut printed = Printed { jobs: Vec::new(), ship: None };
    let ran = batch.run(&context, |planned, result| {
        terminal.progress.finish();
        if terminal.json {
            printed.jobs.push(PrintedJob::new(planned, &result));
        }
        match result {
            Err(error) => terminal.progress.note(&format!("error: {}: {error}", planned.name)),
            Ok(_) if terminal.json => {}
            // A log that cannot be written is no reason to stop the jobs after this one.
            Ok(outcome) => terminal
                .print(&(), outcome)
                .unwrap_or_else(|error| terminal.progress.warn(&format!("{error:#}"))),
        }
    })?;
    printed.ship = ran.summary.ship.clone();
    if terminal.json || batch.jobs().len() > 1 || printed.ship.is_some() {
        terminal.print(&printed, format_args!("\n{}", ran.summary))?;
    }
    ran.summary_error.map_or(Ok(ran.status), |error| Err(error.into()))
}

/// What `--json` prints.
#[derive(Serialize)]
struct Printed {
    jobs: Vec<PrintedJob>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ship: Option<Recommendation>,
}

#[derive(Serialize)]
struct PrintedJob {
    name: String,
    exit_code: u8,
    error: Option<String>,
    output: Option<String>,
    up_to_date: bool,
    report: Option<Report>,
}

impl PrintedJob {
    fn new(planned: &PlannedJob, result: &Result<Outcome, Error>) -> Self {
        let outcome = result.as_ref().ok();
        Self {
            name: planned.name.clone(),
            exit_code: result.as_ref().map_or_else(Error::status, Outcome::status) as u8,
            error: result.as_ref().err().map(Error::to_string),
            output: outcome.map(|outcome| outcome.folder.display().to_string()),
            up_to_date: outcome.is_some_and(|outcome| outcome.up_to_date),
            report: outcome.map(|outcome| outcome.report.clone()),
        }
    }
}
