//! `ortq schema`: the JSON Schema of job files.

use anyhow::Result;

use crate::Status;
use crate::cli::console;

pub fn run() -> Result<Status> {
    console::print(&format!("{:#}", crate::job_schema()))?;
    Ok(Status::Good)
}
