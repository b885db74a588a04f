//! `ortq completions`: a shell's completion script.

use anyhow::Result;
use clap_complete::Shell;

use crate::Status;
use crate::cli::console;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args, mut definition: clap::Command) -> Result<Status> {
    // The generator panics on a failed write, so it gets memory and not stdout.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut definition, "ortq", &mut script);
    console::print(&String::from_utf8_lossy(&script))?;
    Ok(Status::Good)
}
