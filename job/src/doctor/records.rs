//! Checks a model against what its job recorded: the files' checksums and the gate's verdict.

use std::path::Path;

use ortq_evaluate::{Diagnosis, Finding, Kind, Verdict};

use crate::gate_record::read_gate_failures;
use crate::manifest::{MANIFEST_FILE, find_mismatched_files};

pub fn verify_checksums(directory: &Path, diagnosis: &mut Diagnosis, verdict: &mut Verdict) {
    let Some(mismatched) = find_mismatched_files(directory) else { return };
    diagnosis.checked.push(format!("the checksums in {MANIFEST_FILE}"));
    if !mismatched.is_empty() {
        let summary =
            format!("{} does not match its checksum in {MANIFEST_FILE}.", mismatched.join(", "));
        let finding = Finding::fault(Kind::ChecksumMismatch, summary)
            .cause("It was changed, damaged or removed after ortq wrote it.")
            .remedy("Restore it from a good copy, or run the job again.");
        diagnosis.findings.insert(0, finding);
        *verdict = Verdict::Broken;
    }
}

/// The job's gate reads the user's data and task, which the doctor's checks do not.
pub fn check_recorded_gate(directory: &Path, diagnosis: &mut Diagnosis, verdict: &mut Verdict) {
    if let Some(failures) = read_gate_failures(directory).filter(|_| diagnosis.is_healthy()) {
        let finding = Finding::fault(Kind::MissedGate, "The model missed its job's quality gate.")
            .cause(format!("Its report records: {}.", failures.join("; ")))
            .remedy("Run the job with more precision or more rows; report.html has the details.");
        diagnosis.findings.insert(0, finding);
        *verdict = Verdict::Degraded;
    }
}
