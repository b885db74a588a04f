//! `ortq calibrate`: per-channel statistics, saved for `ortq quantize --stats`.

use std::path::PathBuf;

use anyhow::Result;

use super::flags::DataFlags;
use crate::Status;
use crate::cli::terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The statistics file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    flags: DataFlags,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    terminal.show(&crate::calibrate(&args.flags.job()?, args.output, &terminal.context)?)?;
    Ok(Status::Good)
}
