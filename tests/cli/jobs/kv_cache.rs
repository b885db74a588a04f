//! The job key `kv_cache`.

use ortq_testing::TinyModel;
use serde_json::Value;

use super::{quantize, with_model};

#[test]
fn an_int8_cache_is_gated_and_serves_chunks_batches_and_beams() {
    let sandbox = with_model(TinyModel::default());
    let job = ["tiny", "--set", "kv_cache=int8", "-o", "out", "--json"];
    let report = quantize(&sandbox, &job).succeeds().json();
    assert!(report["quantization"]["transforms"].as_array().unwrap().contains(&"kv_cache".into()));
    assert!(report["gate"]["long"]["kl"].as_f64().unwrap() > 0.0);
    sandbox.run(&["doctor", "out"]).succeeds();

    let replies = |flags: &[&str]| -> Value {
        let prompts = ["-p", "Hi", "-p", "A longer question?", "--presence-penalty", "99"];
        let command = ["generate", "out", "--max-new-tokens", "6", "--ignore-eos", "--json"];
        sandbox.run(&[&command[..], &prompts, flags].concat()).succeeds().json()
    };
    assert_eq!(replies(&["--prefill-chunk-size", "5"]), replies(&["--no-cache"]));
    assert_eq!(replies(&["--beams", "3"]), replies(&["--beams", "3", "--no-cache"]));
}

#[test]
fn an_int8_cache_is_refused_for_cuda() {
    let sandbox = with_model(TinyModel::default());
    for flag in ["--target", "--provider"] {
        let job = ["tiny", "--set", "kv_cache=int8", flag, "cuda", "-o", "out"];
        quantize(&sandbox, &job).fails(2, &["kv_cache", "cuda"]);
    }
}
