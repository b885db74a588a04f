//! Work that was stopped goes on from its block, and shared work gives what separate work does.

use std::cell::Cell;
use std::path::Path;

use ortq_calibrate::Workspace;
use ortq_runtime::CancelToken;
use ortq_testing::TinyModel;
use serde_json::json;

use super::bench::{Bench, samples};
use crate::{Calibration, Settings, quantize_each, quantize_resumable};

/// The lookup, two for each layer, and the head.
const BLOCKS: usize = 6;
const FITTING: &str = "calibrating and rounding";
const CORRECTING: &str = "correcting each block's error";

/// The result's hash unless it was cancelled at `stop`, and how many blocks it found fitted.
fn attempt(
    bench: &Bench,
    settings: &Settings,
    folder: &Path,
    stop: Option<(&str, usize)>,
) -> (Option<String>, usize) {
    let (token, resumed) = (CancelToken::new(), Cell::new(0));
    let progress = |stage: &str, done, _| {
        resumed.set(if stage == "resuming" { done } else { resumed.get() });
        if stop == Some((stage, done)) {
            token.cancel();
        }
    };
    let runtime = bench.workspace().runtime.with_cancel(token.clone());
    let workspace = Workspace { runtime: &runtime, progress: &progress, ..bench.workspace() };
    let (model, calibration) = (bench.float.clone(), Calibration::Samples(samples(12, 1)));
    let results = quantize_resumable(model, &calibration, settings, &[], Some(folder), &workspace);
    let result = results.and_then(|mut results| results.next().unwrap());
    (result.ok().map(|one| one.model.content_hash().unwrap()), resumed.get())
}

#[test]
fn a_stopped_run_goes_on_from_its_block_and_gives_the_same_bytes() {
    let bench = Bench::tiny(TinyModel { spikes: true, ..TinyModel::default() });
    for (preset, stop) in [("w8a8", (FITTING, 3)), ("w4", (FITTING, 2)), ("w4", (CORRECTING, 3))] {
        let job = json!({"preset": preset, "weights": {"sequential": stop.0 == CORRECTING}});
        let whole = bench.quantize(job.clone()).model.content_hash().unwrap();
        let settings = serde_json::from_value(job).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (stopped, before) = attempt(&bench, &settings, folder.path(), Some(stop));
        let (resumed, after) = attempt(&bench, &settings, folder.path(), None);
        assert_eq!((stopped, resumed), (None, Some(whole)), "{preset} {stop:?}");
        assert_eq!((before, after), (0, if stop.0 == FITTING { stop.1 } else { BLOCKS }));
    }
}

#[test]
fn a_damaged_checkpoint_is_made_again() {
    let (bench, settings) = (Bench::tiny(TinyModel::default()), Settings::default());
    let folder = tempfile::tempdir().unwrap();
    let (whole, _) = attempt(&bench, &settings, folder.path(), None);
    std::fs::write(folder.path().join("fitted-0-2.onnx"), b"cut short").unwrap();
    assert!(whole.is_some());
    assert_eq!(attempt(&bench, &settings, folder.path(), None), (whole, 2));
}

#[test]
fn jobs_with_other_exclusions_share_a_pass_and_get_their_own_results() {
    let bench = Bench::tiny(TinyModel::default());
    let jobs = [json!({}), json!({"exclude": ["*.0.*o_proj"]})];
    let [first, second]: [Settings; 2] =
        jobs.clone().map(|job| serde_json::from_value(job).unwrap());
    assert!(first.calibrates_like(&second));
    let (calibration, workspace) = (Calibration::Samples(samples(12, 1)), bench.workspace());
    let shared = quantize_each(bench.float.clone(), &calibration, &first, &[&second], &workspace);
    let shared: Vec<_> =
        shared.unwrap().map(|one| one.unwrap().model.content_hash().unwrap()).collect();
    assert_eq!(shared, jobs.map(|job| bench.quantize(job).model.content_hash().unwrap()));
    assert_ne!(shared[0], shared[1]);
}
