//! What version 1 of each stored format holds still opens. `tests/fixtures/released` was written by
//! the release b12dac6, from the model below, with
//! `ortq run batch.yaml -o batch --only good --only bad --only wrong` and
//! `ortq calibrate owner/tiny --samples 4 --max-tokens 64 -o tiny.stats`.

use std::fs;
use std::path::Path;

use ortq::{Batch, BatchSummary, JobState, Report};
use ortq_testing::TinyModel;
use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::sandbox::{Run, Sandbox};

/// A copy of the stored files, with their model in a Hub cache as `owner/tiny`.
fn stored() -> Sandbox {
    let (sandbox, commit) = (Sandbox::new(), "0".repeat(40));
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/released");
    for file in WalkDir::new(&fixtures).into_iter().map(|entry| entry.unwrap().into_path()) {
        if file.is_file() {
            sandbox.write(
                file.strip_prefix(&fixtures).unwrap().to_str().unwrap(),
                fs::read(&file).unwrap(),
            );
        }
    }
    let model = TinyModel { layers: 1, hidden: 32, ..TinyModel::default() };
    model.write(sandbox.path(format!("hub/models--owner--tiny/snapshots/{commit}")));
    sandbox.write("hub/models--owner--tiny/refs/main", commit);
    sandbox
}

fn run(sandbox: &Sandbox, arguments: &str) -> Run {
    let arguments: Vec<_> = arguments.split(' ').collect();
    Run::of(sandbox.command(&arguments).env("HF_HUB_CACHE", sandbox.path("hub")))
}

/// By way of text, in which a 32-bit float has only the digits that it needs.
fn as_json(value: &impl serde::Serialize) -> Value {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

/// What `read` has under the keys of `stored`. Later versions may add others.
fn under_keys_of(read: &Value, stored: &Value) -> Value {
    match (read, stored) {
        (Value::Object(read), Value::Object(stored)) => {
            let kept = |(key, value): (&String, _)| {
                Some((key.clone(), under_keys_of(read.get(key)?, value)))
            };
            Value::Object(stored.iter().filter_map(kept).collect())
        }
        _ => read.clone(),
    }
}

#[test]
fn reports_and_summaries_are_read_with_nothing_lost() {
    let sandbox = stored();
    for (folder, passed) in [("batch/good", true), ("batch/bad.failed", false)] {
        let report = Report::open(sandbox.path(folder)).unwrap();
        assert_eq!(report.passed, passed);
        let stored = sandbox.read_json(&format!("{folder}/report.json"));
        assert_eq!(under_keys_of(&as_json(&report), &stored), stored);
    }
    let summary = BatchSummary::open(sandbox.path("batch")).unwrap();
    assert_eq!(as_json(&summary), sandbox.read_json("batch/summary.json"));
}

#[test]
fn a_report_of_a_later_version_is_refused_by_its_number() {
    let sandbox = Sandbox::new();
    sandbox.write("out/report.json", r#"{"version": 2}"#);
    let error = Report::open(sandbox.path("out")).unwrap_err().to_string();
    assert!(error.contains("version 1, not 2"), "{error}");
}

#[test]
fn a_stored_job_file_gives_the_job_that_its_report_records() {
    let sandbox = stored();
    let batch =
        Batch::read(sandbox.path("batch/good/job.yaml"), Some(&sandbox.path("again"))).unwrap();
    let stored = &sandbox.read_json("batch/good/report.json")["job"];
    assert_eq!(&under_keys_of(&json!(batch.jobs()[0].job), stored), stored);
}

#[test]
fn a_stored_batch_goes_on_with_its_records_and_replaces_its_own_folders() {
    let sandbox = stored();
    run(&sandbox, "run batch.yaml -o batch --only later-* --only good").succeeds();
    let summary = BatchSummary::open(sandbox.path("batch")).unwrap();
    let states: Vec<_> = summary.jobs.iter().map(|job| job.status).collect();
    use JobState::{Failed, MissedGate, Passed};
    assert_eq!(states, [Passed, MissedGate, Failed, Passed, Passed]);
}

#[test]
fn a_stored_model_generates_what_it_did_and_matches_its_fingerprint() {
    let sandbox = stored();
    let reply = run(&sandbox, "generate batch/good -p no --greedy --max-new-tokens 4 --json")
        .succeeds()
        .json();
    let report = sandbox.read_json("batch/good/report.json");
    assert_eq!(reply["token_ids"], report["quantized"]["sample"]["cached"]["token_ids"]);

    let diagnosis = run(&sandbox, "doctor batch/good --json").json();
    assert!(diagnosis["checked"].to_string().contains("fingerprint"), "{diagnosis:#}");
    let findings = diagnosis["findings"].as_array().unwrap();
    let drifted = |finding: &Value| finding["kind"] == "drift" && finding["severity"] == "fault";
    assert!(!findings.iter().any(drifted), "{diagnosis:#}");
    run(&sandbox, "bundle batch/bad.failed -o device").fails(1, &["missed its quality gate"]);
}

#[test]
fn stored_statistics_quantize_their_model() {
    let sandbox = stored();
    let arguments = "quantize owner/tiny --stats tiny.stats --preset minmax -o out --json --set gate.tokens=64 --set gate.long_window=0";
    let report = run(&sandbox, arguments).succeeds().json();
    assert_eq!(report["calibration"], json!({"samples": 4, "tokens": 256}));
}
