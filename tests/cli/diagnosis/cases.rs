//! The ways in which quantized models have failed their users, each planted and then diagnosed.

use ortq_evaluate::Fingerprint;
use ortq_runtime::{Generator, Provider, Runtime, SessionOptions};
use ortq_testing::{END_OF_TURN, Family, TinyModel};
use serde_json::json;

use super::planted::{
    Bigrams, TURNS, multiply_a_layer, nan_for_short_prompts, unless_less, wrong_when_cached,
};
use super::{alarms, doctor, finding, quantize};
use crate::sandbox::Sandbox;

const END: usize = END_OF_TURN as usize;

#[test]
fn healthy_float_and_w8a8_models_raise_no_alarm() {
    for family in [Family::Llama, Family::Gemma, Family::Gpt2] {
        let sandbox = Sandbox::new();
        let chat_template = family != Family::Gpt2;
        TinyModel { family, chat_template, spikes: true, ..TinyModel::default() }
            .write_onnx(sandbox.path("float"));
        quantize(&sandbox, &["-o", "w8a8"]).succeeds();
        for args in [&["float"][..], &["w8a8"], &["w8a8", "--reference", "float"]] {
            let diagnosis = doctor(&sandbox, args, 0);
            assert_eq!(alarms(&diagnosis), [""; 0], "{family:?} {args:?}: {diagnosis:#}");
            let replayed = diagnosis["checked"].to_string().contains("nothing changed");
            assert_eq!(replayed, args[0] == "w8a8");
        }
    }
}

#[test]
fn case_a_min_max_over_outliers_is_named_and_the_exclusion_list_cures_it() {
    let sandbox = Sandbox::new();
    TinyModel { family: Family::Gemma, spikes: true, ..TinyModel::default() }
        .write_onnx(sandbox.path("float"));
    let broken = quantize(&sandbox, &["--preset", "minmax", "--json", "-o", "naive"]).exits(3);

    // With or without the float model, the last layer's last projection is found.
    for args in [&["naive.failed"][..], &["naive.failed", "--reference", "float"]] {
        let diagnosis = doctor(&sandbox, args, 3);
        let node = &finding(&diagnosis, "damage", "fault", &["outliers", "Exclude"])["nodes"][0];
        assert!(node.as_str().unwrap().ends_with("1.mlp.down_proj"), "{node}");
        assert_eq!(diagnosis["ranking"]["sites"][0]["nodes"][0], *node);
    }

    // A lax gate does not blind the doctor.
    quantize(&sandbox, &["--preset", "minmax", "--max-kl", "100", "-o", "lax"]).succeeds();
    finding(&doctor(&sandbox, &["lax"], 3), "damage", "fault", &["the limit is 0.03"]);

    let text = sandbox.run(&["doctor", "naive.failed", "--reference", "float"]).exits(3).stdout;
    let list = &text[text.find("exclude: [").unwrap()..=text.find("  ]").unwrap() + 2];
    let job = "model: float\npreset: minmax\ncalibration: {samples: 8}\ngate: {tokens: 512}";
    sandbox.write("job.yaml", format!("{job}\n{list}\n"));
    sandbox.run(&["run", "job.yaml", "-o", "cured"]).succeeds();
    let kl = |report: serde_json::Value| report["kl"].as_f64().unwrap();
    assert!(kl(sandbox.read_json("cured/report.json")) < kl(broken.json()) / 5.0);
}

#[test]
fn case_b_a_loop_is_blamed_on_the_template_the_quantization_or_the_model() {
    let sandbox = Sandbox::new();
    // The outlier shares a group with the logit that ends the reply, and rounds it to zero.
    let table = Bigrams::saying_ok().with(1u8, END, 900.0);
    table.write(&sandbox, "float");
    assert_eq!(doctor(&sandbox, &["float"], 0)["findings"], json!([]));

    table.write_in_four_bits(&sandbox, "four-bits");
    let diagnosis = doctor(&sandbox, &["four-bits", "--reference", "float"], 3);
    finding(&diagnosis, "loop", "fault", &["every 2 tokens", "The quantization", "token 3"]);
    assert_eq!(diagnosis["ranking"]["sites"][0]["nodes"], json!(["lookup"]));
    finding(&doctor(&sandbox, &["four-bits"], 0), "loop", "note", &["--reference"]);

    let skipped = doctor(&sandbox, &["float", "--raw", "-p", "Why?"], 3);
    finding(&skipped, "template", "fault", &["loops", "the prompt skips it"]);

    table.write(&sandbox, "headless");
    sandbox.write("headless/chat_template.jinja", TURNS);
    let diagnosis = doctor(&sandbox, &["headless"], 3);
    finding(&diagnosis, "template", "fault", &["\"assistant:\"", "add_generation_prompt"]);
    let diagnosis = doctor(&sandbox, &["headless", "--reference", "float"], 3);
    finding(&diagnosis, "loop", "note", &["Not the quantization"]);
}

#[test]
fn case_c_an_answer_that_restarts_is_blamed_on_the_missing_stop_token() {
    let sandbox = Sandbox::new();
    Bigrams::saying_ok().with(END, b'o', 9.0).write(&sandbox, "model");
    assert_eq!(doctor(&sandbox, &["model"], 0)["findings"], json!([]));

    sandbox.write("model/generation_config.json", r#"{"eos_token_id": 256}"#);
    let diagnosis = doctor(&sandbox, &["model"], 3);
    finding(&diagnosis, "stop_token", "fault", &["token 258", "\"eos_token_id\": [256, 258]"]);
    assert_eq!(alarms(&diagnosis), ["stop_token"]);
}

#[test]
fn case_d_other_text_after_an_upgrade_is_a_near_tie_or_drift_with_what_changed() {
    let sandbox = Sandbox::new();
    let tied = |logit| Bigrams::saying_ok().with(b'o', b'h', logit).with(b'h', END, 9.0);
    tied(8.99).write(&sandbox, "model");
    let (runtime, options) = (Runtime::load().unwrap(), SessionOptions::default());
    let mut generator = Generator::open(&runtime, sandbox.path("model"), &options).unwrap();
    let recorded = Fingerprint::record(&mut generator, &runtime, Provider::Cpu).unwrap();
    drop(generator);
    recorded.save(&sandbox.path("model")).unwrap();
    assert_eq!(doctor(&sandbox, &["model"], 0)["findings"], json!([]));

    let mut stored = sandbox.read_json("model/fingerprint.json");
    stored["setting"]["onnxruntime"] = "1.20.1".into();
    sandbox.write("model/fingerprint.json", stored.to_string());
    tied(9.05).write(&sandbox, "model");
    let words = ["token 2, by a margin of 0.050", "beam search", "ONNX Runtime was 1.20.1"];
    finding(&doctor(&sandbox, &["model"], 0), "near_tie", "note", &words);

    tied(14.0).write(&sandbox, "model");
    let words = ["token 2, by a margin of 5.000", "its weights changed", "was 1.20.1"];
    finding(&doctor(&sandbox, &["model"], 3), "drift", "fault", &words);

    tied(8.99).write(&sandbox, "model");
    sandbox.write("model/chat_template.jinja", format!("{TURNS} assistant:"));
    let words = ["other tokens", "chat_template.jinja changed"];
    finding(&doctor(&sandbox, &["model"], 3), "drift", "fault", &words);

    stored["version"] = 2.into();
    sandbox.write("model/fingerprint.json", stored.to_string());
    sandbox.run(&["doctor", "model"]).fails(1, &["fingerprint.json", "newer ortq"]);
}

#[test]
fn case_e_nan_for_short_prompts_is_traced_to_its_first_node() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    nan_for_short_prompts(&sandbox, "float", "short");
    let diagnosis = doctor(&sandbox, &["short"], 3);
    let words = ["prompts of 1, 2, 3", "65, 127 tokens, and at the cached step", "kernel (Sqrt)"];
    assert_eq!(finding(&diagnosis, "non_finite", "fault", &words)["nodes"], json!(["kernel"]));
    assert_eq!(alarms(&diagnosis), ["non_finite"]);
}

#[test]
fn faults_of_cached_steps_alone_or_of_some_lengths_are_found() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    multiply_a_layer(&sandbox, ("float", "nan"), |graph, lengths| {
        let zero_if_cached = unless_less(graph, lengths.new_tokens, lengths.all_tokens, 0.0);
        graph.op("Reciprocal", "overflow", [zero_if_cached], [])
    });
    let words = ["infinite at the cached step after 1, 2", "overflow (Reciprocal)"];
    finding(&doctor(&sandbox, &["nan"], 3), "non_finite", "fault", &words);

    wrong_when_cached(&sandbox, "float", "stale");
    assert_eq!(alarms(&doctor(&sandbox, &["stale"], 3)), ["cache_disagreement"]);

    multiply_a_layer(&sandbox, ("float", "uneven"), |graph, lengths| {
        let limit = graph.constant("limit", ortq_graph::Tensor::scalar(5f32));
        unless_less(graph, lengths.all_tokens, limit, -3.0)
    });
    let diagnosis = doctor(&sandbox, &["uneven"], 3);
    finding(&diagnosis, "length_dependence", "fault", &["at lengths 1, 2, 3, 4."]);
}

#[test]
fn a_pass_that_fails_to_run_is_a_finding_with_its_length() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("float"));
    multiply_a_layer(&sandbox, ("float", "failing"), |graph, lengths| {
        let index = unless_less(graph, lengths.new_tokens, lengths.all_tokens, 9.0);
        let index = graph.op("Cast", "index", [index], [("to", ortq_graph::Attribute::Int(7))]);
        let ones = graph.constant("ones", ortq_graph::Tensor::vector([1f32; 2]));
        graph.op("Gather", "out_of_bounds", [ones, index], [])
    });
    let diagnosis = doctor(&sandbox, &["failing"], 3);
    finding(&diagnosis, "run_failure", "fault", &["cached step after 1 ", "out_of_bounds"]);
    assert_eq!(alarms(&diagnosis), ["run_failure"]);
}
