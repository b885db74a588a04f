//! `ortq quantize`: one job, from flags.

use std::path::PathBuf;

use anyhow::Result;

use super::flags::JobFlags;
use crate::Status;
use crate::cli::terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The output folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    flags: JobFlags,
    /// Redo every stage, whatever is cached or already written
    #[arg(long)]
    fresh: bool,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let context = terminal.context.clone().with_fresh(args.fresh);
    let outcome = crate::quantize(&args.flags.job()?, args.output, &context)?;
    terminal.print(&outcome.report, &outcome)?;
    Ok(outcome.status())
}
