//! The verdict that a job stored with its model. The edge build reads it too.

use std::fs;
use std::path::Path;

use serde_json::Value;

pub const REPORT_FILE: &str = "report.json";

/// Why the model in `directory` missed its gate. `None` if it passed, or was never judged.
pub fn read_gate_failures(directory: &Path) -> Option<Vec<String>> {
    let report: Value =
        serde_json::from_slice(&fs::read(directory.join(REPORT_FILE)).ok()?).ok()?;
    let failures = serde_json::from_value(report["gate"]["failures"].clone()).unwrap_or_default();
    (report["passed"] == false).then_some(failures)
}

/// Fails, with the first reason, if the model in `directory` missed its gate.
pub fn check_gate(directory: &Path) -> anyhow::Result<()> {
    let Some(failures) = read_gate_failures(directory) else { return Ok(()) };
    let reason = failures.first().map(|failure| format!(" ({failure})")).unwrap_or_default();
    anyhow::bail!("{} missed its quality gate{reason}", directory.display())
}
