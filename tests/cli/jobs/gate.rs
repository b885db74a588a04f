use std::process::Stdio;

use ortq_testing::TinyModel;

use super::{prose, quantize, quantize_args, weights, with_model};

#[test]
fn a_planted_spike_fails_minmax_by_name_and_leaves_the_good_model_alone() {
    let sandbox = with_model(TinyModel { spikes: true, layers: 3, ..TinyModel::default() });
    quantize(&sandbox, &["tiny", "-o", "out"]).succeeds();
    let good = weights(&sandbox, "out");

    let run = quantize(&sandbox, &["tiny", "--preset", "minmax", "-o", "out"]).exits(3);
    let worst = run.stdout.lines().skip_while(|line| !line.starts_with("Worst nodes")).nth(1);
    assert!(
        worst.is_some_and(|line| line.contains("layers.2") && line.contains("down_proj")),
        "{}",
        run.stdout
    );
    assert!(
        run.stdout.contains("is over max_kl 0.03") && run.stdout.contains("out.failed"),
        "{}",
        run.stdout
    );

    assert_eq!(sandbox.list(""), ["out", "out.failed", "tiny"]);
    assert!(weights(&sandbox, "out") == good);
    assert_eq!(sandbox.read_json("out.failed/report.json")["passed"], false);
}

#[test]
fn the_gate_judges_and_steers_nothing() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("judge.txt", prose(100));
    quantize(&sandbox, &["tiny", "-o", "lenient"]).succeeds();
    let strict =
        ["tiny", "--max-kl", "1e-9", "--set", "gate.data=judge.txt", "-o", "strict", "--json"];
    let report = quantize(&sandbox, &strict).exits(3).json();
    assert_eq!(report["gate"]["sources"][0]["source"], "judge.txt");
    assert_eq!(report["gate"]["failures"].as_array().unwrap().len(), 3);
    assert!(weights(&sandbox, "lenient") == weights(&sandbox, "strict.failed"));
}

#[test]
fn closed_pipes_do_not_hide_a_missed_gate() {
    let sandbox = with_model(TinyModel::default());
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let mut command = sandbox.command(&quantize_args(&["tiny", "--max-kl", "1e-9", "-o", "out"]));
    assert_eq!(command.stdout(closed()).stderr(closed()).status().unwrap().code(), Some(3));
    assert_eq!(sandbox.list(""), ["out.failed", "tiny"]);
}

#[test]
fn one_bad_token_misses_the_gate_and_one_near_the_limit_is_a_warning() {
    let sandbox = with_model(TinyModel::default());
    let with_limit = |limit: f64| {
        let key = format!("gate.max_token_kl={limit}");
        quantize(&sandbox, &["tiny", "-o", "out", "--set", &key, "--set", "compare.speed=false"])
    };
    let run = quantize(&sandbox, &["tiny", "-o", "out"]).succeeds();
    assert!(run.stdout.contains("max_kl 0.03 and max_token_kl 5.2"), "{}", run.stdout);
    assert!(!run.stdout.contains("worst token:"), "{}", run.stdout);
    let gate = &sandbox.read_json("out/report.json")["gate"];
    let worst = gate["worst_tokens"][0]["kl"].as_f64().unwrap();
    for pass in ["/prompt", "/decode/cached", "/long", "/own_kernels/0/own", "/own_kernels/1/own"] {
        assert!(gate.pointer(pass).unwrap()["kl_max"].as_f64().unwrap() <= worst, "{pass}");
    }

    let near = with_limit(1.5 * worst).succeeds();
    assert!(near.stdout.contains("Warning: worst token: KL"), "{}", near.stdout);
    let over = with_limit(0.9 * worst).exits(3);
    assert!(over.stdout.contains("is over max_token_kl"), "{}", over.stdout);
    with_limit(0.0).fails(2, &["gate.max_token_kl", "above 0"]);
}

#[test]
fn the_worst_token_is_shown_in_its_text_with_the_site_that_clipped() {
    let sandbox = with_model(TinyModel::default());
    let text = "<b>Zq</b> & ".repeat(30);
    sandbox.write("judge.txt", &text);
    // Ranges that keep nine tenths of the values clip at every token.
    let keys = ["activations.range=percentile", "activations.percentile=90", "gate.data=judge.txt"];
    let mut args = vec!["tiny", "--preset", "minmax", "--max-kl", "1e-6", "-o", "out"];
    args.extend(keys.into_iter().flat_map(|key| ["--set", key]));
    let run = quantize(&sandbox, &args).exits(3);
    assert!(run.stdout.contains(" clipped at position"), "{}", run.stdout);

    let report = super::privacy::read_excerpts(&run);
    let tokens = report["gate"]["worst_tokens"].as_array().unwrap();
    assert_eq!(tokens.len(), 5);
    for token in tokens {
        assert!(token["clipped"]["times_range"].as_f64().unwrap() > 1.0, "{token}");
        assert!(token["clipped"]["position"].as_u64() <= token["position"].as_u64());
        let [context, own] = ["context", "token"].map(|key| token[key].as_str().unwrap());
        assert_eq!(context.is_empty(), token["position"] == 0, "{token}");
        assert!(token["source"] != "judge.txt" || text.contains(&[context, own].concat()));
    }
    let page = std::fs::read_to_string(sandbox.path("out.failed/report.html")).unwrap();
    assert!(page.contains("times its range at position") && !page.contains("<b>Z"));
}

#[test]
fn rare_inputs_are_scored_apart_and_hold_no_token_that_the_model_lacks() {
    let sandbox = with_model(TinyModel::default());
    let mut config = sandbox.read_json("tiny/tokenizer_config.json");
    config["extra_special_tokens"] = ["<image>"].into();
    sandbox.write("tiny/tokenizer_config.json", config.to_string());
    let gate =
        quantize(&sandbox, &["tiny", "-o", "out", "--json"]).succeeds().json()["gate"].take();
    let kinds = gate["rare_inputs"].as_array().unwrap();
    for name in ["packed documents", "special tokens", "repetition", "white space"] {
        let kind = kinds.iter().find(|kind| kind["source"] == name).unwrap();
        assert!(kind["kl_max"].as_f64() <= gate["worst_tokens"][0]["kl"].as_f64(), "{name}");
        assert!(kind["kl"].as_f64() > Some(0.0), "{name}");
    }
    assert_eq!(gate["prompt"]["positions"], 256);
}
