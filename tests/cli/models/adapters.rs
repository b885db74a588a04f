//! A PEFT adapter as the model of a command. `export/tests` holds the merge to PEFT's.

use std::fs;

use ortq_testing::TinyModel;
use serde_json::{Value, json};

use super::mock_hub::MockHub;
use crate::jobs::{quantize_args, weights, with_model};
use crate::sandbox::{Run, Sandbox};

/// An adapter of rank 1 on the first `o_proj` of a default [`TinyModel`], all of whose numbers are `value`.
fn write_adapter(sandbox: &Sandbox, folder: &str, base: Value, value: f32) {
    let hidden = TinyModel::default().hidden;
    let entry = |shape: [usize; 2], index: usize| json!({"dtype": "F32", "shape": shape, "data_offsets": [4 * hidden * index, 4 * hidden * (index + 1)]});
    let name =
        |part| format!("base_model.model.model.layers.0.self_attn.o_proj.lora_{part}.weight");
    let header =
        json!({name("A"): entry([1, hidden], 0), name("B"): entry([hidden, 1], 1)}).to_string();
    let length = (header.len() as u64).to_le_bytes();
    let file = [&length, header.as_bytes(), &value.to_le_bytes().repeat(2 * hidden)].concat();
    sandbox.write(&format!("{folder}/adapter_model.safetensors"), file);
    let config =
        json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": base});
    sandbox.write(&format!("{folder}/adapter_config.json"), config.to_string());
}

fn exported(sandbox: &Sandbox, args: &[&str]) -> Vec<u8> {
    sandbox.run(&[&["export", "-o", "out"], args].concat()).succeeds();
    weights(sandbox, "out")
}

#[test]
fn the_base_is_the_one_that_the_adapter_names_unless_the_flag_names_another() {
    let sandbox = with_model(TinyModel::default());
    write_adapter(&sandbox, "tuned", json!("tiny"), 0.1);
    write_adapter(&sandbox, "idle", json!("tiny"), 0.0);
    write_adapter(&sandbox, "moved", json!("/no/such/model"), 0.1);
    write_adapter(&sandbox, "nameless", json!(null), 0.1);
    let (base, tuned) = (exported(&sandbox, &["tiny"]), exported(&sandbox, &["tuned"]));
    assert!(tuned != base && exported(&sandbox, &["idle"]) == base);
    for adapter in ["moved", "nameless"] {
        sandbox.run(&["export", adapter, "-o", "out"]).fails(1, &["--base"]);
        assert!(exported(&sandbox, &[adapter, "--base", "tiny"]) == tuned);
    }
    sandbox.run(&["export", "tuned", "--base", "./out", "-o", "x"]).fails(1, &["adapter's base"]);
    sandbox.run(&["export", "tuned", "-o", "tiny"]).exits(2);

    // A merged model that was saved over its adapter is not merged again.
    write_adapter(&sandbox, "tiny", json!("tiny"), 0.1);
    let run = sandbox.run(&["export", "tiny", "-o", "out"]).succeeds();
    assert!(run.stderr.contains("is not applied") && weights(&sandbox, "out") == base);
}

#[test]
fn an_adapters_own_tokenizer_and_template_replace_the_bases() {
    let sandbox = with_model(TinyModel::default());
    write_adapter(&sandbox, "tuned", json!("tiny"), 0.1);
    let text = |model| {
        sandbox.run(&["tokenize", model, "-p", "Hi", "--json"]).succeeds().json()["text"].take()
    };
    assert_eq!(text("tuned"), text("tiny"));
    fs::copy(sandbox.path("tiny/tokenizer.json"), sandbox.path("tuned/tokenizer.json")).unwrap();
    sandbox.write("tuned/chat_template.jinja", "Q: {{ messages[0].content }}");
    exported(&sandbox, &["tuned"]);
    assert_eq!([text("tuned"), text("out")], ["Q: Hi"; 2]);
}

#[test]
fn a_job_lists_adapters_of_one_base_and_records_that_base() {
    let sandbox = with_model(TinyModel::default());
    write_adapter(&sandbox, "a", json!(null), 0.05);
    write_adapter(&sandbox, "b", json!(null), 0.1);
    let brief =
        "calibration: {samples: 8, max_tokens: 64}\ngate: {tokens: 64, long_window: 0, max_kl: 1}";
    sandbox.write(
        "jobs/job.yaml",
        format!("model: [../a, ../b]\nbase: ../tiny\npreset: minmax\n{brief}"),
    );
    let planned =
        sandbox.run(&["run", "jobs/job.yaml", "-o", "all", "--dry-run", "--json"]).succeeds();
    assert!(planned.json()["jobs"][0]["estimate"].is_object());
    sandbox.run(&["run", "jobs/job.yaml", "-o", "all"]).succeeds();
    assert!(weights(&sandbox, "all/a-minmax") != weights(&sandbox, "all/b-minmax"));

    let args =
        ["a", "--base", "tiny", "--preset", "minmax", "--max-kl", "1", "-o", "one", "--json"];
    assert_eq!(sandbox.run(&quantize_args(&args)).succeeds().json()["job"]["base"], "../tiny");
    let first = weights(&sandbox, "one");
    write_adapter(&sandbox, "a", json!(null), 0.1);
    sandbox.run(&["run", "one/job.yaml", "-o", "again"]).succeeds();
    assert!(weights(&sandbox, "again") != first);
}

#[test]
fn either_of_the_two_may_be_on_the_hub_but_a_download_names_no_local_folder() {
    let sandbox = with_model(TinyModel::default());
    write_adapter(&sandbox, "local", json!("owner/tiny"), 0.1);
    write_adapter(&sandbox, "remote", json!(sandbox.path("tiny")), 0.1);
    let expected = exported(&sandbox, &["remote"]);
    let export = |served: &str, args: &[&str]| {
        let hub = MockHub::serve(sandbox.path(served));
        let mut command =
            sandbox.command(&[&["export", "-o", &format!("from-{served}")], args].concat());
        let home = sandbox.path(format!("home-{served}"));
        Run::of(command.env_clear().env("HF_HOME", home).env("HF_ENDPOINT", &hub.endpoint))
    };
    export("tiny", &["local"]).succeeds();
    export("remote", &["owner/tiny"]).fails(1, &["is not a Hub id", "--base"]);
    export("remote", &["owner/tiny", "--base", "tiny"]).succeeds();
    assert!(
        weights(&sandbox, "from-tiny") == expected && weights(&sandbox, "from-remote") == expected
    );
}
