use std::fs;
use std::path::Path;

use ortq_evaluate::{Diagnosis, Error, Examination, Fingerprint, Kind, diagnose};
use ortq_runtime::{CancelToken, Runtime, SessionOptions};
use ortq_testing::TinyModel;

/// Written by `ortq quantize` 0.1.0, for the default [`TinyModel`].
const RELEASED_FINGERPRINT: &str = include_str!("../fixtures/0.1.0/fingerprint.json");

fn examine(
    runtime: &Runtime,
    model: &Path,
    progress: &dyn Fn(&str, usize, usize),
) -> Result<Diagnosis, Error> {
    diagnose(&Examination {
        runtime,
        options: &SessionOptions { threads: Some(1), ..SessionOptions::default() },
        model,
        reference: None,
        text: &[5, 6, 7, 8],
        prompts: &[],
        raw: false,
        max_kl: None,
        scratch: model,
        progress,
    })
}

#[test]
fn a_released_fingerprint_opens_whole() {
    let fingerprint: Fingerprint = serde_json::from_str(RELEASED_FINGERPRINT).unwrap();
    let folder = tempfile::tempdir().unwrap();
    fingerprint.save(folder.path()).unwrap();
    let saved = fs::read_to_string(folder.path().join("fingerprint.json")).unwrap();
    assert_eq!(saved, RELEASED_FINGERPRINT);
}

#[test]
fn a_released_fingerprint_is_replayed_and_its_digests_still_match() {
    let folder = tempfile::tempdir().unwrap();
    TinyModel::default().write_onnx(&folder);
    fs::write(folder.path().join("fingerprint.json"), RELEASED_FINGERPRINT).unwrap();
    let diagnosis = examine(&Runtime::load().unwrap(), folder.path(), &|_, _, _| {}).unwrap();

    // This is the float model, so the graph differs from the record and its companions do not.
    assert!(diagnosis.is_healthy(), "{:?}", diagnosis.findings);
    let drift = diagnosis.findings.iter().find(|finding| finding.kind == Kind::Drift).unwrap();
    assert!(drift.cause.contains("the graph or its weights changed"), "{drift:?}");
    assert!(!drift.cause.contains(".json changed"), "{drift:?}");
}

#[test]
fn a_cancelled_examination_is_not_blamed_on_the_model() {
    let (folder, token) = (tempfile::tempdir().unwrap(), CancelToken::default());
    TinyModel::default().write_onnx(&folder);
    let runtime = Runtime::load().unwrap().with_cancel(token.clone());
    let cancel_in_sweep = |stage: &str, _, _| {
        if stage.starts_with("sweeping") {
            token.cancel();
        }
    };
    let result = examine(&runtime, folder.path(), &cancel_in_sweep);
    assert!(matches!(result, Err(Error::Runtime(ortq_runtime::Error::Cancelled))), "{result:?}");
}
