//! `ortq export`: a model as a float ONNX folder.

use std::path::PathBuf;

use anyhow::Result;

use crate::Status;
use crate::cli::terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    /// A Hub id (with an optional @revision), a checkpoint or ONNX folder, or an .onnx file
    model: String,
    /// The folder to write
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    terminal.show(&crate::export(&args.model, args.output, &terminal.context)?)?;
    Ok(Status::Good)
}
