//! The doctor's verdict is the gate's, and its remedies run.

use ortq_testing::{TinyModel, VOCABULARY};
use serde_json::json;

use super::planted::{Bigrams, wrong_when_cached};
use super::{doctor, finding, quantize};
use crate::sandbox::{Run, Sandbox};

/// KL between two rows of logits that are all 0 but for one.
fn kl_of_rows(reference: f64, candidate: f64) -> f64 {
    let total = |logit: f64| logit.exp() + VOCABULARY as f64 - 1.0;
    reference.exp() / total(reference) * (reference - candidate)
        + (total(candidate) / total(reference)).ln()
}

#[test]
fn four_bit_weights_are_held_to_the_gates_limit_in_words_that_match_the_loss() {
    let sandbox = Sandbox::new();
    Bigrams::saying_ok().write_in_four_bits(&sandbox, "model");
    for (logit, code, verdict, words) in [
        (3.5, 0, "healthy", ["a noticeable loss", "model: no fault found."]),
        (4.5, 3, "degraded", ["A heavy loss", "model: DEGRADED"]),
        (7.0, 3, "broken", ["A severe loss", "model: BROKEN"]),
    ] {
        Bigrams::saying_ok().favouring_a(logit).write(&sandbox, "float");
        let diagnosis = doctor(&sandbox, &["model", "--reference", "float"], code);
        let found = json!([diagnosis["verdict"], diagnosis["healthy"], diagnosis["max_kl"]]);
        assert_eq!(found, json!([verdict, code == 0, 0.2]));
        // After the three tokens of "ok", the two models differ less.
        let share = diagnosis["kl"].as_f64().unwrap() / kl_of_rows(logit.into(), 2.0);
        assert!((0.85..1.01).contains(&share), "{share}");
        let text = sandbox.run(&["doctor", "model", "--reference", "float"]).stdout;
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }

    let alone = doctor(&sandbox, &["model"], 0);
    assert_eq!(json!([alone["verdict"], alone["kl"]]), json!(["unmeasured", null]));
    finding(&alone, "unmeasured", "note", &["not measured", "--reference"]);
    let text = sandbox.run(&["doctor", "model"]).succeeds().stdout;
    assert!(text.lines().last().unwrap().contains("NOT MEASURED"), "{text}");
}

#[test]
fn the_doctor_finds_the_figure_and_the_limit_of_each_presets_gate() {
    let sandbox = Sandbox::new();
    TinyModel { context: 128, ..TinyModel::default() }.write_onnx(sandbox.path("float"));
    for preset in ["w8a8", "w8", "w4"] {
        quantize(&sandbox, &["--preset", preset, "--set", "gate.tokens=2048", "-o", preset])
            .succeeds();
        let gate = sandbox.read_json(&format!("{preset}/report.json"))["gate"].clone();
        let passes = [&gate["prompt"], &gate["decode"]["cached"], &gate["long"]];
        let worst = passes.map(|pass| pass["kl"].as_f64().unwrap()).into_iter().fold(0.0, f64::max);
        let diagnosis = sandbox.run(&["doctor", preset, "--reference", "float", "--json"]).json();
        // Random weights loop on most prompts, so rounding may tip one more into a loop.
        let findings = diagnosis["findings"].as_array().unwrap();
        let is_harmless =
            |one: &serde_json::Value| one["severity"] != "fault" || one["kind"] == "loop";
        assert!(findings.iter().all(is_harmless), "{diagnosis}");
        // The reference's weights do not fit a transformed graph, so only activations are ranked.
        let sites = diagnosis["ranking"]["sites"].as_array().cloned().unwrap_or_default();
        assert!(preset != "w8a8" || !sites.is_empty(), "{diagnosis}");
        assert!(sites.iter().all(|site| site["kl"].as_f64() < Some(5.0 * worst)), "{diagnosis}");
        assert_eq!(diagnosis["max_kl"], gate["max_kl"], "{preset}");
        let kl = diagnosis["kl"].as_f64().unwrap();
        assert!((kl / worst - 1.0).abs() < 0.01, "{preset}: {kl} and {worst}");
    }

    // With no reference, what the gate measured stands, but only for the weights that it measured.
    assert_eq!(doctor(&sandbox, &["w4"], 0)["verdict"], "healthy");
    let strict = doctor(&sandbox, &["w4", "--max-kl", "1e-6"], 3);
    finding(&strict, "damage", "fault", &["its job's"]);
    for file in ["onnx/model.onnx", "onnx/model.onnx_data"] {
        std::fs::copy(sandbox.path("w4").join(file), sandbox.path("w8").join(file)).unwrap();
    }
    let swapped = sandbox.run(&["doctor", "w8", "--json"]).json();
    finding(&swapped, "unmeasured", "note", &[]);
}

#[test]
fn a_fault_that_only_the_gates_long_window_shows_is_found() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    super::planted::multiply_a_layer(&sandbox, ("float", "late"), |graph, lengths| {
        let limit = graph.constant("limit", ortq_graph::Tensor::scalar(600f32));
        super::planted::unless_less(graph, limit, lengths.all_tokens, -3.0)
    });
    let diagnosis = doctor(&sandbox, &["late", "--reference", "float"], 3);
    finding(&diagnosis, "damage", "fault", &["long window", "prompt pass is within"]);
}

/// Gives a shell the one command in the doctor's text, with this binary as `ortq`.
#[cfg(unix)]
fn run_the_remedy(sandbox: &Sandbox, doctors_args: &[&str]) -> Run {
    let text = sandbox.run(doctors_args).exits(3).stdout;
    let commands: Vec<_> = text.split('`').filter(|part| part.starts_with("ortq ")).collect();
    assert_eq!(commands.len(), 1, "{text}");
    let ortq = sandbox.command(&[]);
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", commands[0]]).current_dir(sandbox.path("."));
    shell.envs(ortq.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Run::of(shell.env("PATH", std::path::Path::new(ortq.get_program()).parent().unwrap()))
}

#[cfg(unix)]
#[test]
fn the_remedy_for_damage_runs_as_printed_and_replaces_nothing() {
    let (sandbox, float) = (Sandbox::new(), "-it's a \"float\" $HOME; model");
    Bigrams::saying_ok().write_in_four_bits(&sandbox, "model");
    Bigrams::saying_ok().favouring_a(4.5).write(&sandbox, float);
    sandbox.write("requantized/notes.txt", "mine");
    let reference = format!("--reference={float}");
    run_the_remedy(&sandbox, &["doctor", "model", &reference]).succeeds();
    assert_eq!(sandbox.read_json("requantized-2/report.json")["preset"], "w4");
    assert_eq!(doctor(&sandbox, &["requantized-2", &reference], 0)["verdict"], "healthy");
    assert_eq!(sandbox.list("requantized"), ["notes.txt"]);
}

#[cfg(unix)]
#[test]
fn the_remedy_for_a_wrong_cache_runs_as_printed() {
    let (sandbox, prompt) = (Sandbox::new(), "What's \"2 * 3\"?");
    TinyModel::default().write_onnx(sandbox.path("float"));
    wrong_when_cached(&sandbox, "float", "Ann's model");
    let run = run_the_remedy(&sandbox, &["doctor", "Ann's model", "-p", prompt]).succeeds();
    assert_eq!(run.stdout, sandbox.run(&["generate", "float", "-p", prompt]).succeeds().stdout);
}

/// ortq's own kernels cannot be set up under this variable, so a run that succeeds did without them.
#[cfg(target_arch = "x86_64")]
#[test]
fn another_tools_file_is_judged_on_stock_kernels() {
    let sandbox = Sandbox::new();
    Bigrams::saying_ok().write_in_four_bits(&sandbox, "model");
    let run = |args: &[&str]| Run::of(sandbox.command(args).env("ORTQ_KERNEL", "absent"));
    run(&["generate", "model", "-p", "Hi"]).fails(1, &["ORTQ_KERNEL"]);
    run(&["doctor", "model"]).succeeds();
}
