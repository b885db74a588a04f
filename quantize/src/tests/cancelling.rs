//! Cancelled work stops, whether or not the step in hand runs a session.

use std::cell::Cell;

use ortq_calibrate::{Statistics, Workspace};
use ortq_runtime::CancelToken;
use ortq_runtime::Error::Cancelled;
use ortq_testing::TinyModel;
use serde_json::{Value, json};

use super::bench::{Bench, samples};
use crate::{Calibration, Error, quantize};

/// Cancels at each report of progress in turn, and asserts that no further one is made.
fn assert_stops_at_every_step(bench: &Bench, calibration: impl Fn() -> Calibration, job: Value) {
    let settings = serde_json::from_value(job).unwrap();
    let cancelled_at = |last: usize| {
        let (token, reports) = (CancelToken::new(), Cell::new(0));
        let progress = |_: &str, _, _| {
            reports.set(reports.get() + 1);
            if reports.get() == last {
                token.cancel();
            }
        };
        let runtime = bench.workspace().runtime.with_cancel(token.clone());
        let workspace = Workspace { runtime: &runtime, progress: &progress, ..bench.workspace() };
        (quantize(bench.float.clone(), calibration(), &settings, &workspace).err(), reports.get())
    };

    let (error, steps) = cancelled_at(usize::MAX);
    assert!(error.is_none() && steps > 1, "{error:?} after {steps} steps");
    for step in 1..=steps {
        let (error, reports) = cancelled_at(step);
        let is_cancelled = matches!(
            error,
            Some(
                Error::Runtime(Cancelled)
                    | Error::Calibrate(ortq_calibrate::Error::Runtime(Cancelled))
            )
        );
        assert!(is_cancelled, "step {step} of {steps}: {error:?}");
        assert_eq!(reports, step);
    }
}

#[test]
fn the_whole_recipe_stops_within_a_step() {
    let bench = Bench::tiny(TinyModel { layers: 1, ..TinyModel::default() });
    assert_stops_at_every_step(&bench, || Calibration::Samples(samples(2, 1)), json!({}));
}

#[test]
fn work_that_opens_no_session_stops_within_a_step() {
    let bench = Bench::tiny(TinyModel::default());
    let path = bench.workspace().scratch.join("statistics");
    let statistics = Statistics::collect(&bench.float, samples(2, 1), &bench.workspace());
    statistics.unwrap().save(&path).unwrap();
    assert_stops_at_every_step(
        &bench,
        || Calibration::Statistics(Statistics::load(&path).unwrap()),
        json!({"preset": "minmax", "sensitivity_samples": 0}),
    );
}
