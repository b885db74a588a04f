//! The `ortq` crate as an application uses it.

use std::sync::{Arc, Mutex};

use ortq::{
    Batch, BatchSummary, Bench, CancelToken, Context, ErrorKind, Event, Job, JobState, Report,
    StageCache,
};
use ortq_testing::TinyModel;
use serde_json::json;

use crate::jobs::{BRIEF, quantize_args, weights, with_model};
use crate::sandbox::Sandbox;

fn brief_job(sandbox: &Sandbox) -> Job {
    Job::from_keys(&json!({"model": sandbox.path("tiny")}), &BRIEF.map(String::from)).unwrap()
}

fn context(sandbox: &Sandbox) -> Context {
    Context::new().with_threads(1).with_stage_cache(StageCache::new(sandbox.stage_cache(), 1 << 30))
}

/// A context that records the names of stages, and is cancelled when it hears of `last`.
fn watching(sandbox: &Sandbox, last: &str) -> (Context, Arc<Mutex<Vec<String>>>) {
    let (token, stages, last) =
        (CancelToken::new(), Arc::<Mutex<Vec<String>>>::default(), last.to_owned());
    let heard = stages.clone();
    let context = context(sandbox).with_cancel(token.clone()).with_observer(move |event| {
        let (Event::Progress { stage, .. } | Event::Note(stage)) = event else { return };
        let mut heard = heard.lock().unwrap();
        if !heard.iter().any(|earlier| earlier == stage) {
            heard.push(stage.to_owned());
        }
        if stage == last {
            token.cancel();
        }
    });
    (context, stages)
}

#[test]
fn a_job_gives_a_typed_outcome_and_shares_its_cache_with_another_program() {
    let sandbox = with_model(TinyModel::default());
    let job = brief_job(&sandbox);
    let outcome = ortq::quantize(&job, sandbox.path("ours"), &context(&sandbox)).unwrap();
    assert!(outcome.passed() && !outcome.up_to_date);
    assert_eq!(json!(outcome.report.kl), sandbox.read_json("ours/report.json")["kl"]);
    assert_eq!(Report::open(&outcome.folder).unwrap().kl, outcome.report.kl);
    assert!(outcome.to_string().contains("Passed the quality gate"));
    let again = ortq::quantize(&job, sandbox.path("ours"), &context(&sandbox)).unwrap();
    assert!(again.up_to_date && again.report.kl == outcome.report.kl);

    let report = sandbox.run(&quantize_args(&["tiny", "-o", "theirs", "--json"])).succeeds().json();
    assert_eq!(report["cached_stages"], json!(["samples", "quantize"]));
    assert!(weights(&sandbox, "ours") == weights(&sandbox, "theirs"));
}

#[test]
fn a_job_that_is_cancelled_at_any_stage_stops_there_and_leaves_nothing() {
    let sandbox = with_model(TinyModel { layers: 1, hidden: 32, ..TinyModel::default() });
    let mut job = brief_job(&sandbox);
    (job.calibration.samples, job.gate.tokens, job.gate.long_window) = (2, 32, 0);
    let (context, all) = watching(&sandbox, "");
    ortq::quantize(&job, sandbox.path("whole"), &context).unwrap();
    let all = all.lock().unwrap().clone();
    let all: Vec<_> = all.into_iter().filter(|stage| !stage.contains("ONNX Runtime")).collect();
    assert!(all.len() >= 8, "{all:?}");

    for (index, stage) in all.iter().enumerate() {
        let (context, heard) = watching(&sandbox, stage);
        let error =
            ortq::quantize(&job, sandbox.path("out"), &context.with_fresh(true)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{stage}: {error}");
        // The next stage may be announced before it first looks at the token.
        assert!(heard.lock().unwrap().len() <= index + 2, "{stage}: {heard:?}");
        assert_eq!(sandbox.list(""), ["tiny", "whole"], "{stage}");
    }
}

#[test]
fn a_cancelled_batch_keeps_its_finished_jobs_and_leaves_the_rest_pending() {
    let sandbox = with_model(TinyModel::default());
    let mut keys = json!(brief_job(&sandbox));
    (keys["name"], keys["preset"]) = (json!("job"), json!(["minmax", "w8"]));
    sandbox.write("jobs.yaml", keys.to_string());
    let batch = Batch::read(sandbox.path("jobs.yaml"), Some(&sandbox.path("out"))).unwrap();
    let (context, _) = watching(&sandbox, "job 2 of 2: job-w8");
    let mut finished = Vec::new();
    let error = batch
        .run(&context, |job, result| finished.push((job.name.clone(), result.is_ok())))
        .unwrap_err();
    assert_eq!((error.kind(), finished), (ErrorKind::Cancelled, vec![("job-minmax".into(), true)]));
    let states =
        BatchSummary::open(sandbox.path("out")).unwrap().jobs.into_iter().map(|job| job.status);
    assert_eq!(states.collect::<Vec<_>>(), [JobState::Passed, JobState::Pending]);
}

#[test]
fn a_wrong_setting_and_a_missing_model_are_told_apart() {
    let sandbox = with_model(TinyModel::default());
    let failure =
        |job: &Job| ortq::quantize(job, sandbox.path("out"), &context(&sandbox)).unwrap_err();
    let mut job = brief_job(&sandbox);
    job.calibration.samples = 0;
    assert_eq!(failure(&job).kind(), ErrorKind::Usage);
    assert_eq!(failure(&job).to_string(), "calibration.samples: must be at least 1");
    assert_eq!(
        failure(&Job::new(sandbox.path("none").to_str().unwrap())).kind(),
        ErrorKind::Failed
    );
}

#[test]
fn a_benchmark_never_starts_the_program_that_it_runs_in() {
    let sandbox = with_model(TinyModel::default());
    let mut bench = Bench::new(sandbox.path("tiny").to_str());
    (bench.rounds, bench.workload.prompt_tokens, bench.workload.new_tokens) = (1, 4, 2);
    let timed = &bench.run(&context(&sandbox)).unwrap().models[0];
    assert!(timed.decode_tokens_per_second.is_some() && timed.peak_memory_bytes.is_none());
    let with_program = context(&sandbox).with_timing_program(env!("CARGO_BIN_EXE_ortq"));
    assert_eq!(bench.run(&with_program).unwrap().models[0].peak_memory_bytes.is_some(), cfg!(unix));
}

#[test]
fn reading_data_stops_when_it_is_cancelled() {
    let sandbox = with_model(TinyModel::default());
    let (tokenizer, token) =
        (ortq::Tokenizer::open(sandbox.path("tiny")).unwrap(), CancelToken::new());
    token.cancel();
    for name in ["rows.jsonl", "prose.txt"] {
        sandbox.write(
            name,
            if name.ends_with("txt") { "Some prose." } else { r#"{"text": "A row."}"# },
        );
        let settings = ortq::CalibrationSettings {
            data: vec![ortq::Source::path(sandbox.path(name))],
            ..Default::default()
        };
        let gate = ortq_calibrate::GateText { data: &[], tokens: 16, long_window: 0 };
        let error =
            ortq_calibrate::draw_until(&settings, gate, &tokenizer, None, &token).unwrap_err();
        assert!(error.to_string().contains("cancelled"), "{error}");
    }
}
