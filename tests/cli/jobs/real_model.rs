//! The one job on real weights. It fetches SmolLM2-135M-Instruct (270 MB) on its first run.

use serde_json::Value;

use crate::sandbox::{Run, Sandbox};

const JOB: &str = "model: HuggingFaceTB/SmolLM2-135M-Instruct
calibration: {samples: 32, max_tokens: 256}
sensitivity_samples: 4
gate: {tokens: 1024, decode_steps: 32, long_window: 512}
compare: {prompt: What is the capital of France?, max_new_tokens: 10}";

/// Less its one worst token, which varies by processor far more than the rest together.
fn trimmed_kl(pass: &Value) -> f64 {
    let [mean, worst, count] = ["kl", "kl_max", "positions"].map(|key| pass[key].as_f64().unwrap());
    (mean * count - worst) / (count - 1.0)
}

#[test]
fn smollm2_comes_out_small_faithful_and_on_integer_kernels() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", JOB);
    let mut command = sandbox.command(&["run", "job.yaml", "--threads", "2", "--json"]);
    match std::env::var_os("HF_HUB_OFFLINE") {
        Some(chosen) => command.env("HF_HUB_OFFLINE", chosen),
        None => command.env_remove("HF_HUB_OFFLINE"),
    };
    let result = Run::of(&mut command).succeeds().json();

    let report = &result["jobs"][0]["report"];
    let number = |pointer| report.pointer(pointer).and_then(Value::as_f64).unwrap();
    let gate = &report["gate"];
    // Each is about a third above what the recipe gives with this little text.
    for (pass, limit) in
        [(&gate["prompt"], 0.0044), (&gate["decode"]["cached"], 0.004), (&gate["long"], 0.006)]
    {
        assert!(trimmed_kl(pass) <= limit, "{pass}");
    }
    assert!(number("/static_share") >= 0.75);
    assert!(number("/bytes") <= 150e6 && number("/float/bytes") > 500e6);
    assert!(number("/kernels/integer") > 0.0);
    assert_eq!(number("/kernels/integer"), number("/kernels/static_written"));
    let float = &report["float"]["sample"];
    assert_eq!(float["cached"]["token_ids"], float["uncached"]["token_ids"]);
    for mode in ["cached", "uncached"] {
        let text = report["quantized"]["sample"][mode]["text"].as_str().unwrap();
        assert!(text.contains("Paris"), "{mode}: {text}");
    }
}
