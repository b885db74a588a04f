//! The gate's limits on one source and on one token, with a model that quantizing breaks on one byte.

use ortq_graph::Tensor;
use ortq_testing::VOCABULARY;
use serde_json::{Value, json};

use super::planted;
use crate::sandbox::Sandbox;

/// One that the gate's seeded random tokens do not hold.
const RARE_BYTE: u8 = b'^';

/// The input of its MatMul is one-hot, with a value of 1 or, for the rare byte, `magnitude`.
/// Calibration never sees that byte, so the quantized model clips it to 1.
fn create_sandbox(magnitude: f32, weight: f32) -> Sandbox {
    let sandbox = Sandbox::new();
    planted::write(&sandbox, "float", |graph, ids| {
        let mut add_diagonal = |name, rare_value| {
            let mut cells = vec![0f32; VOCABULARY * VOCABULARY];
            cells.iter_mut().step_by(VOCABULARY + 1).for_each(|cell| *cell = 1.0);
            cells[usize::from(RARE_BYTE) * (VOCABULARY + 1)] = rare_value;
            graph.constant(name, Tensor::from_values([VOCABULARY; 2], cells).unwrap())
        };
        let (embedding, head) =
            (add_diagonal("embedding", magnitude), add_diagonal("head", weight));
        let hidden = graph.op("Gather", "lookup", [embedding, ids], []);
        graph.op("MatMul", "projection", [hidden, head], [])
    });
    write_rows(&sandbox, "calibration.json", 1000..1016, |_| false);
    sandbox
}

/// Rows of 32 bytes, of which those that `has_rare_byte` selects hold that byte once.
fn write_rows(
    sandbox: &Sandbox,
    name: &str,
    indices: std::ops::Range<usize>,
    has_rare_byte: impl Fn(usize) -> bool,
) {
    let row = |index| {
        let byte = if has_rare_byte(index) { char::from(RARE_BYTE) } else { '.' };
        json!({"text": format!("{index:05} parcels left the docks t{byte}o")})
    };
    sandbox.write(name, json!(indices.map(row).collect::<Vec<_>>()).to_string());
}

/// The exit code and the report of a job with these gate keys.
fn run_gate(sandbox: &Sandbox, mut gate: Value) -> (Option<i32>, Value) {
    gate["long_window"] = gate["long_window"].as_u64().unwrap_or(0).into();
    let job = json!({
        "model": "float", "preset": "minmax", "gate": gate,
        "calibration": {"data": "calibration.json", "samples": 16, "top_up": false},
        "compare": {"speed": false, "max_new_tokens": 0},
    });
    sandbox.write("job.yaml", job.to_string());
    let run = sandbox.run(&["run", "job.yaml", "-o", "out", "--json"]);
    (run.code, run.json()["jobs"][0]["report"].take())
}

#[test]
fn a_source_over_the_limit_fails_though_the_mean_is_within_it() {
    // The float logit is 6 and the quantized one 3: a KL of 0.97 at one token in 32, or 0.03.
    let sandbox = create_sandbox(2.0, 3.0);
    write_rows(&sandbox, "common.json", 0..64, |_| false);
    write_rows(&sandbox, "mine.json", 100..108, |_| true);
    let gate = json!({"data": ["common.json", "mine.json"], "max_kl": 0.02});
    let (exit_code, report) = run_gate(&sandbox, gate);
    assert!(report["kl"].as_f64() < Some(0.02), "{}", report["kl"]);
    assert_eq!(exit_code, Some(3));
    let failure = report["gate"]["failures"][0].as_str().unwrap();
    assert!(failure.starts_with("source mine.json: KL 0.03"), "{failure}");

    let compare = "compare float out.failed --no-speed --max-new-tokens 0 --data common.json --data mine.json --max-kl 0.05";
    let stdout = sandbox.run(&compare.split(' ').collect::<Vec<_>>()).exits(3).stdout;
    assert!(stdout.contains("source mine.json: KL"), "{stdout}");
}

#[test]
fn one_token_over_the_limit_is_decided_by_more_text_of_its_source() {
    // The rare byte has a KL of 4.6, where `max_kl` 0.01 allows one token 3.
    let sandbox = create_sandbox(20.0, 1.0);
    // The gate picks rows by their hash and copies pieces into its rare inputs, so some files are tried until it
    // first reads the byte exactly once.
    let run_until_follow_up = |row_count: usize, rare_row_count: usize| {
        let mut results = (0..60).map(|attempt| {
            let first = 2000 + attempt * row_count;
            write_rows(&sandbox, "gate.json", first..first + row_count, |index| {
                index < first + rare_row_count
            });
            run_gate(
                &sandbox,
                json!({"data": ["gate.json"], "tokens": 640 + 32 * (attempt % 8), "max_kl": 0.01}),
            )
        });
        results.find(|(_, report)| report["gate"]["follow_up"]["source"] == "gate.json").unwrap()
    };
    let (exit_code, report) = run_until_follow_up(48, 1);
    assert_eq!(exit_code, Some(0));
    assert!(report["gate"]["follow_up"]["tokens"].as_u64() >= Some(512));
    assert!(report["warnings"].to_string().contains("no other is"), "{}", report["warnings"]);

    for (row_count, rare_row_count, reason) in
        [(64, 3, "it recurred"), (30, 1, "takes 512 more tokens")]
    {
        let (exit_code, report) = run_until_follow_up(row_count, rare_row_count);
        let failures = report["gate"]["failures"].to_string();
        assert!(exit_code == Some(3) && failures.contains(reason), "{failures}");
    }
}

#[test]
fn a_token_in_the_long_window_is_followed_up_with_another_long_window() {
    let sandbox = create_sandbox(20.0, 1.0);
    // Byte 1140 is in the long window. Byte 1740 is in the one that follows it.
    for (rare_indices, expected_code) in [(&[1140][..], 0), (&[1140, 1740], 3)] {
        let mut text: String =
            (0..200).map(|index| format!("{index:05} parcels left the docks. ")).collect();
        rare_indices.iter().for_each(|&index| {
            text.replace_range(index..=index, &char::from(RARE_BYTE).to_string())
        });
        sandbox.write("gate.json", json!([{"text": text}]).to_string());
        let gate =
            json!({"data": ["gate.json"], "tokens": 32, "long_window": 1200, "max_kl": 0.01});
        let (exit_code, report) = run_gate(&sandbox, gate);
        let follow_up = &report["gate"]["follow_up"];
        assert_eq!(json!([follow_up["source"], follow_up["tokens"]]), json!(["long window", 1200]));
        assert_eq!(exit_code, Some(expected_code));
    }
}
