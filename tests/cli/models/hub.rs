use std::fs;
use std::mem::take;

use ortq_testing::TinyModel;

use super::mock_hub::{Fault, MockHub, TOKEN};
use crate::jobs::{quantize_args, weights};
use crate::sandbox::{Run, Sandbox};

struct Setting {
    sandbox: Sandbox,
    hub: MockHub,
}

impl Setting {
    /// A repository with a checkpoint, an ONNX export, and files that nobody needs.
    fn new() -> Self {
        let sandbox = Sandbox::new();
        TinyModel::default().write_onnx(sandbox.path("remote"));
        TinyModel::default().write(sandbox.path("remote"));
        for name in ["notes.md", "pytorch_model.bin", "onnx/model_q4.onnx"] {
            sandbox.write(&format!("remote/{name}"), "unneeded");
        }
        Self { hub: MockHub::serve(sandbox.path("remote")), sandbox }
    }

    /// Exports with a cache of its own, and none of the user's Hub settings.
    fn export(&self, model: &str, variables: &[(&str, &str)]) -> Run {
        let mut command = self.sandbox.command(&["export", model, "-o", "out"]);
        command
            .env_clear()
            .env("HF_HOME", self.sandbox.path("home"))
            .env("HF_ENDPOINT", &self.hub.endpoint);
        Run::of(command.envs(variables.iter().copied()))
    }

    /// The files other than JSON that were downloaded since the last call.
    fn large_downloads(&self) -> Vec<String> {
        let mut names = take(&mut self.hub.state.lock().unwrap().downloads);
        names.retain(|name| !name.ends_with(".json"));
        names.sort();
        names
    }
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let setting = Setting::new();
    setting.export("owner/tiny", &[]).succeeds();
    assert_eq!(setting.large_downloads(), ["model.safetensors"]);
    setting.export("owner/tiny", &[]).succeeds();
    assert!(setting.hub.state.lock().unwrap().downloads.is_empty());
}

#[test]
fn float_weights_with_a_stale_quantization_config_are_fetched_and_exported() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("remote"));
    let mut config = TinyModel::default().config();
    config["quantization_config"] = serde_json::json!({"quant_method": "bitsandbytes"});
    sandbox.write("remote/config.json", config.to_string());
    let setting = Setting { hub: MockHub::serve(sandbox.path("remote")), sandbox };
    setting.export("owner/tiny", &[]).succeeds();
    assert_eq!(setting.large_downloads(), ["model.safetensors"]);
}

#[test]
fn the_cache_serves_the_revisions_it_has_when_offline_or_when_the_hub_is_down() {
    let (setting, offline) = (Setting::new(), [("HF_HUB_OFFLINE", "1")]);
    setting.export("owner/tiny@v2", &[]).succeeds();
    setting.export("owner/tiny", &offline).fails(1, &["owner/tiny", "HF_HUB_OFFLINE"]);
    setting.hub.state.lock().unwrap().down = true;
    setting.export("owner/tiny@v2", &offline).succeeds();
    setting.export("owner/tiny@v2", &[]).succeeds();
    setting.export("owner/tiny", &[]).fails(1, &["owner/tiny", "503"]);
}

#[test]
fn a_gated_or_missing_model_says_what_to_do() {
    let setting = Setting::new();
    setting.hub.state.lock().unwrap().gated = true;
    setting.export("owner/tiny", &[]).fails(1, &["gated", "accept its terms", "HF_TOKEN"]);
    setting.export("owner/tiny", &[("HF_TOKEN", TOKEN)]).succeeds();
    setting.export("owner/tinny", &[]).fails(1, &["owner/tinny", "check the name"]);
    setting.export("owner/tiny@v3", &[]).fails(1, &["no branch, tag or commit \"v3\""]);
}

#[test]
fn a_cut_download_and_an_error_page_are_fetched_again() {
    let setting = Setting::new();
    setting.hub.state.lock().unwrap().faults = vec![Fault::Cut, Fault::ErrorPage];
    setting.export("owner/tiny", &[]).succeeds();
    assert_eq!(setting.large_downloads().len(), 3);
}

#[test]
fn a_stalled_download_ends_and_is_not_taken_for_a_cached_model() {
    let setting = Setting::new();
    setting.hub.state.lock().unwrap().faults = vec![Fault::Stall; 3];
    setting
        .export("owner/tiny", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")])
        .fails(1, &["sent nothing", "HF_HUB_DOWNLOAD_TIMEOUT"]);
    setting
        .export("owner/tiny", &[("HF_HUB_OFFLINE", "1")])
        .fails(1, &["not in the Hugging Face cache"]);
}

#[test]
fn an_unknown_architecture_falls_back_on_the_repositorys_onnx_or_fails_before_its_weights() {
    let setting = Setting::new();
    setting.sandbox.write("remote/config.json", r#"{"model_type": "mamba"}"#);
    setting.export("owner/tiny", &[]).succeeds();
    assert_eq!(setting.large_downloads(), ["onnx/model.onnx", "onnx/model.onnx_data"]);
    fs::remove_dir_all(setting.sandbox.path("remote/onnx")).unwrap();
    setting.export("owner/tiny", &[]).fails(1, &["\"mamba\""]);
    assert!(setting.large_downloads().is_empty());
}

#[test]
fn two_sets_of_shards_with_no_index_are_refused_before_either_is_fetched() {
    let setting = Setting::new();
    for name in ["model.safetensors", "pytorch_model.bin"] {
        fs::remove_file(setting.sandbox.path("remote").join(name)).unwrap();
    }
    for name in ["00001-of-00001", "00001-of-00002", "00002-of-00002"] {
        setting.sandbox.write(&format!("remote/model-{name}.safetensors"), "unread");
    }
    setting.export("owner/tiny", &[]).fails(1, &["two sets of shards"]);
    assert!(setting.large_downloads().is_empty());
}

#[test]
fn a_result_has_its_bases_licence_and_a_job_that_is_pinned_to_its_commit() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("remote"));
    sandbox.write(
        "remote/README.md",
        "---\r\nlicense: other\r\nlicense_name: 'a: b'\r\ntags: [own]\r\n---\r\n# Tiny",
    );
    sandbox.write("remote/LICENSE.txt", "Terms");
    let hub = MockHub::serve(sandbox.path("remote"));
    let run = |args: &[&str], home: &str| {
        let mut command = sandbox.command(args);
        command
            .env_remove("HF_HUB_OFFLINE")
            .env_remove("HF_HUB_CACHE")
            .env("HF_HOME", sandbox.path(home));
        Run::of(command.env("HF_ENDPOINT", &hub.endpoint).env("NO_PROXY", "*")).succeeds()
    };
    run(&quantize_args(&["owner/tiny", "--preset", "w8", "-o", "out"]), "home");
    let (card, commit) =
        (sandbox.read("out/README.md"), sandbox.read("home/hub/models--owner--tiny/refs/main"));
    let header = card.strip_prefix("---\n").unwrap().split_once("\n---\n").unwrap().0;
    for line in ["license: other", "base_model: owner/tiny", "base_model_relation: quantized"] {
        assert!(header.lines().any(|own| own == line) && !header.contains("own\n"), "{header}");
    }
    assert!(card.contains(&commit) && card.contains("ortq.Generator(\".\")"), "{card}");
    assert_eq!(sandbox.read("out/LICENSE.txt"), "Terms");
    assert!(sandbox.read("out/job.yaml").contains(&format!("owner/tiny@{commit}")));
    run(&["run", "out/job.yaml", "--fresh", "-o", "again"], "elsewhere");
    assert!(weights(&sandbox, "again") == weights(&sandbox, "out"));
}
