use ortq_runtime::{Generator, Keep, Runtime, SessionOptions};
use ortq_testing::{END_OF_TURN, TinyModel, VOCABULARY};
use serde_json::json;

use super::planted::{Bigrams, nan_for_short_prompts, wrong_when_cached};
use crate::sandbox::Sandbox;

const QUICK: [&str; 4] = ["--windows", "2", "--json", "--no-speed"];

fn compare(sandbox: &Sandbox, args: &[&str]) -> crate::sandbox::Run {
    sandbox.run(&[&["compare"], args, &QUICK].concat())
}

#[test]
fn a_model_against_itself_gives_zero_on_every_pass_and_source() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    sandbox.write("rows.jsonl", "{\"text\": \"a short row\"}\n{\"text\": \"and another\"}");
    let args = ["compare", "float", "float", "--data", "builtin", "--data", "rows.jsonl", "--json"];
    let report = sandbox.run(&args).succeeds().json();
    assert_eq!(report, sandbox.read_json("comparison/report.json"));

    let own = &report["candidates"][0];
    let sources = &own["sources"];
    assert_eq!(
        (&sources[0]["source"], &sources[1]["source"]),
        (&json!("builtin"), &json!("rows.jsonl"))
    );
    for pass in [&own["prompt"], &own["decode"]["cached"], &sources[0], &sources[1]] {
        let figures = json!([pass["kl_max"], pass["same_top"], pass["ppl_ratio"]]);
        assert_eq!(figures, json!([0.0, 1.0, 1.0]), "{pass:#}");
    }
    assert!(own["generations"].as_array().unwrap().iter().all(|one| one["difference"].is_null()));
    let weights = std::fs::metadata(sandbox.path("float/onnx/model.onnx_data")).unwrap().len();
    assert!(own["bytes"].as_u64().unwrap() > weights && own["decode_tokens_per_second"].is_f64());
}

#[test]
fn figures_match_a_closed_form_and_only_second_halves_count() {
    let sandbox = Sandbox::new();
    Bigrams::saying_ok().write(&sandbox, "float");
    Bigrams::saying_ok().with(b'x', b'a', 0.0).with(b'x', b'x', 3.0).write(&sandbox, "other");
    sandbox.write("text.txt", "yyyyxxxx".repeat(2));
    let args = ["float", "other", "--data", "text.txt", "--window-tokens", "8"];
    let pass = compare(&sandbox, &args).succeeds().json()["candidates"][0]["prompt"].clone();

    // After "x", one model has a logit of 2 for "a", and the other 3 for "x". All others are 0.
    let total = |logit: f64| logit.exp() + VOCABULARY as f64 - 1.0;
    let kl = (2f64.exp() * 2.0 - 3.0) / total(2.0) + (total(3.0) / total(2.0)).ln();
    let close =
        |key: &str, expected: f64| (pass[key].as_f64().unwrap() / expected - 1.0).abs() < 1e-4;
    assert!(close("kl", kl) && close("ppl_reference", total(2.0)), "{pass:#}");
    assert!(close("ppl_candidate", total(3.0) / 3f64.exp()), "{pass:#}");
    assert_eq!(json!([pass["positions"], pass["same_top"]]), json!([6, 0.0]));

    let limited = compare(&sandbox, &[&args[..], &["--max-kl", "0.01"]].concat()).exits(3).json();
    assert!(limited["candidates"][0]["failures"][0].as_str().unwrap().contains("over max_kl 0.01"));
}

#[test]
fn several_candidates_tell_a_near_tie_from_damage() {
    let sandbox = Sandbox::new();
    let float = Bigrams::saying_ok().with(b'o', b'h', 8.9).with(b'h', END_OF_TURN as usize, 9.0);
    float.write(&sandbox, "float");
    float.clone().with(b'o', b'h', 9.2).write(&sandbox, "tied");
    float.with(b'k', b'o', 12.0).write(&sandbox, "looping");
    let report = compare(&sandbox, &["float", "tied", "looping", "-p", "Hi"]).succeeds().json();

    let summary = |index: usize| {
        let model = &report["candidates"][index];
        let at = &model["generations"][0]["difference"];
        let margin = |key: &str| format!("{:.2}", at[key].as_f64().unwrap());
        let margins = [margin("reference_margin"), margin("candidate_margin")];
        json!([at["token"], margins, at["near_tie"], model["repetition_rate"], model["stop_rate"]])
    };
    assert_eq!(summary(0), json!([2, ["0.10", "0.20"], true, 0.0, 1.0]));
    assert_eq!(summary(1), json!([3, ["5.00", "3.00"], false, 1.0, 0.0]));

    let text =
        sandbox.run(&["compare", "float", "tied", "looping", "--no-speed"]).succeeds().stdout;
    let header: Vec<_> = text.lines().next().unwrap().split_whitespace().collect();
    assert_eq!(header, ["float", "tied", "looping"]);
    assert!(text.contains("\"h\" leads by 0.20 here, and \"k\" by 0.10 in float: a near-tie"));
}

#[test]
fn a_margin_is_the_lead_that_the_token_had_when_it_was_chosen() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    // In one pass this model is the float one, and so prefers the token that it did not choose.
    wrong_when_cached(&sandbox, "float", "stale");
    let report = compare(&sandbox, &["float", "stale", "-p", "Hi"]).succeeds().json();
    let answer = &report["candidates"][0]["generations"][0];
    let step = answer["difference"]["token"].as_u64().unwrap() as usize - 1;
    let tokens = |answer: &serde_json::Value| {
        serde_json::from_value::<Vec<u32>>(answer["token_ids"].clone()).unwrap()
    };
    let (own, other) = (tokens(answer), tokens(&report["float"]["generations"][0]));

    let (runtime, options) = (Runtime::load().unwrap(), SessionOptions::default());
    let mut generator = Generator::open(&runtime, sandbox.path("stale"), &options).unwrap();
    let prompt = generator.tokenizer().encode_prompt("Hi").unwrap();
    let decoder = generator.decoder_mut();
    let mut cache = decoder.cache(128);
    let mut logits = decoder.feed(&mut cache, &prompt, Keep::Last).unwrap();
    for token in &own[..step] {
        logits = decoder.feed(&mut cache, &[*token], Keep::Last).unwrap();
    }
    let lead = f64::from(logits.last()[own[step] as usize] - logits.last()[other[step] as usize]);
    let margin = answer["difference"]["candidate_margin"].as_f64().unwrap();
    assert!(lead > 1e-3 && (margin - lead).abs() < 1e-4, "{margin} and {lead}");
}

#[test]
fn a_long_window_is_scored_in_chunks_as_it_would_be_in_one_pass() {
    let sandbox = Sandbox::new();
    for (name, seed) in [("float", 0), ("other", 1)] {
        TinyModel { seed, ..TinyModel::default() }.write_onnx(sandbox.path(name));
    }
    let text: String = (0..1500u32).map(|i| char::from(b'a' + (i * i % 251 % 26) as u8)).collect();
    sandbox.write("text.txt", &text);
    let args = ["float", "other", "--data", "text.txt", "--window-tokens", "1500"];
    let pass = compare(&sandbox, &args).succeeds().json()["candidates"][0]["prompt"].clone();

    let (runtime, options) = (Runtime::load().unwrap(), SessionOptions::default());
    let tokens: Vec<_> = text.bytes().map(u32::from).collect();
    let [float, other] = ["float", "other"].map(|name| {
        let mut model = Generator::open(&runtime, sandbox.path(name), &options).unwrap();
        model.decoder_mut().logits(&tokens, Keep::All).unwrap()
    });
    let total = |row: &[f32]| row.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>();
    let kls = float.rows().zip(other.rows()).take(1499).skip(750).map(|(p, q)| {
        let weighted = p.iter().zip(q).map(|(p, q)| f64::from(p.exp() * (p - q)));
        weighted.sum::<f64>() / total(p) + (total(q) / total(p)).ln()
    });
    let expected = kls.sum::<f64>() / 749.0;
    assert_eq!(pass["positions"], 749);
    assert!((pass["kl"].as_f64().unwrap() / expected - 1.0).abs() < 1e-4, "{expected} {pass:#}");
}

#[test]
fn a_window_past_its_limit_is_refused() {
    let sandbox = Sandbox::new();
    TinyModel { context: 1 << 30, ..TinyModel::default() }.write_onnx(sandbox.path("long"));
    compare(&sandbox, &["long", "long", "--window-tokens", "32769"]).fails(2, &["at most 32768"]);

    Bigrams::saying_ok().write(&sandbox, "uncached");
    sandbox.write("text.txt", "x".repeat(5000));
    let args = ["long", "uncached", "--data", "text.txt", "--window-tokens", "4097"];
    compare(&sandbox, &args).fails(1, &["no KV cache", "at most 4096 tokens"]);
}

#[test]
fn nan_fails_the_comparison_and_still_gives_a_report() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    nan_for_short_prompts(&sandbox, "float", "short");
    let report = compare(&sandbox, &["float", "short", "--window-tokens", "64"]).exits(3).json();
    assert!(report["candidates"][0]["kl"].is_null());
    assert!(sandbox.read("comparison/report.html").contains("has a severe loss (KL not finite)"));
}

#[test]
fn another_tokenizer_is_refused_and_nothing_is_written() {
    let sandbox = Sandbox::new();
    for name in ["float", "swapped"] {
        Bigrams::saying_ok().write(&sandbox, name);
    }
    let mut tokenizer = sandbox.read_json("swapped/tokenizer.json");
    tokenizer["model"]["vocab"]["Q"] = json!(b'Z');
    tokenizer["model"]["vocab"]["Z"] = json!(b'Q');
    sandbox.write("swapped/tokenizer.json", tokenizer.to_string());
    compare(&sandbox, &["float", "swapped"]).fails(1, &["do not share a tokenizer", "token 81"]);
    sandbox.run(&["doctor", "swapped", "--reference", "float"]).fails(1, &["share a tokenizer"]);

    super::planted::write(&sandbox, "wider", |graph, ids| {
        let zeros =
            ortq_graph::Tensor::from_values([VOCABULARY, 300], vec![0f32; VOCABULARY * 300]);
        let table = graph.constant("table", zeros.unwrap());
        graph.op("Gather", "lookup", [table, ids], [])
    });
    compare(&sandbox, &["float", "wider"]).fails(1, &["259 and 300 tokens"]);
    assert_eq!(sandbox.list("."), ["float", "swapped", "wider"]);
}

#[test]
fn the_report_never_replaces_a_model() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("float"));
    sandbox.run(&["export", "float", "-o", "exported"]).succeeds();
    compare(&sandbox, &["float", "float", "-o", "exported"]).fails(2, &["holds a model"]);
}
