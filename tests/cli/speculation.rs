//! `--speculate` and `--draft`, in `generate` and `bench`.

use ortq_testing::{Architecture, TinyModel};

use crate::sandbox::Sandbox;

const GENERATE: [&str; 7] =
    ["generate", "model", "-p", "Hi", "--max-new-tokens", "24", "--ignore-eos"];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("model"));
    TinyModel { layers: 1, ..TinyModel::default() }.write(sandbox.path("small"));
    sandbox
}

#[test]
fn generate_gives_the_same_reply_and_counts_its_guesses() {
    let sandbox = sandbox();
    let run = |flags: &[&str]| sandbox.run(&[&GENERATE, flags].concat());
    let plain = run(&["--json"]).succeeds().json();
    for flags in [&["--speculate"][..], &["--draft", "small"]] {
        let run = run(&[flags, &["--json"]].concat()).succeeds();
        let mut reply = run.json();
        let speculated = reply.as_object_mut().unwrap().remove("speculated").unwrap();
        assert_eq!(reply, plain);
        assert!(speculated["guessed"].as_u64().unwrap() > 0);
        let counts = format!("{} of {} guesses", speculated["accepted"], speculated["guessed"]);
        assert!(run.stderr.contains(&counts), "{}", run.stderr);
    }
    run(&["--speculate", "--beams", "2"]).fails(2, &["one beam"]);
    run(&["--draft", "./absent"]).fails(1, &["absent"]);
}

#[test]
fn bench_reports_speculation_apart() {
    let sandbox = sandbox();
    let bench = ["bench", "model", "--rounds", "1", "--new-tokens", "16", "--speculate"];
    let result = sandbox.run(&[&bench[..], &["--json"]].concat()).succeeds().json();
    let [copied, free] = &result["speculation"].as_array().unwrap()[..] else { panic!("{result}") };
    assert_eq!([&copied["reply"], &free["reply"]], ["copied", "free"]);
    let median = |key: &str| copied[key]["median"].as_f64().unwrap();
    let ratio = median("speculative_tokens_per_second") / median("plain_tokens_per_second");
    assert!((median("speedup") - ratio).abs() < 1e-9);
    assert!(sandbox.run(&bench).succeeds().stdout.contains("Speculative decoding"));
}

#[test]
fn a_model_that_cannot_forget_is_told_so_and_decodes_as_usual() {
    let sandbox = Sandbox::new();
    Architecture::Lfm2.write_onnx(sandbox.path("model"));
    let run = sandbox.run(&[&GENERATE[..], &["--speculate", "--json"]].concat()).succeeds();
    assert!(run.stderr.contains("cannot forget a wrong guess"), "{}", run.stderr);
    assert_eq!(run.json(), sandbox.run(&[&GENERATE[..], &["--json"]].concat()).json());
}
