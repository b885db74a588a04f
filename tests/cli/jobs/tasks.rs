//! `--task` in a job's gate.

use ortq_testing::{Head, TinyEncoder, TinyModel};
use serde_json::{Value, json};

use super::{quantize, with_model};
use crate::sandbox::Sandbox;

fn write_rows(sandbox: &Sandbox, rows: impl Iterator<Item = Value>) {
    sandbox.write("task.jsonl", rows.map(|row| format!("{row}\n")).collect::<String>());
}

#[test]
fn a_task_fails_a_model_that_its_kl_limit_lets_through() {
    let sandbox = with_model(TinyModel { spikes: true, tied: false, ..TinyModel::default() });
    let prompts: Vec<_> = (b'A'..=b'z').map(|letter| format!("Say {}", letter as char)).collect();
    sandbox.write("prompts.json", json!(prompts).to_string());
    let generate = [
        "generate",
        "tiny",
        "--prompts",
        "prompts.json",
        "--greedy",
        "--max-new-tokens",
        "2",
        "--json",
    ];
    let replies = sandbox.run(&generate).succeeds().json();
    let row = |(index, prompt): (usize, &String)| json!({"prompt": prompt, "answer": [replies[index]["text"]], "max_new_tokens": 2});
    write_rows(&sandbox, prompts.iter().enumerate().map(row));

    let run = |preset, code| {
        let args = [
            "tiny",
            "--preset",
            preset,
            "--task",
            "task.jsonl",
            "--max-kl",
            "1e9",
            "-o",
            "out",
            "--json",
        ];
        quantize(&sandbox, &args).exits(code).json()
    };
    let (good, bad) = (run("w8", 0), run("minmax", 3));
    let (task, failures) = (&bad["gate"]["task"], &bad["gate"]["failures"]);
    assert_eq!((&good["gate"]["task"]["float"], &task["float"]), (&json!(1.0), &json!(1.0)));
    assert_eq!((&task["verdict"], failures), (&json!("worse"), &json!([task["conclusion"]])));
    assert!(bad["cached_stages"].as_array().unwrap().contains(&json!("task")));
    assert!(task["flipped"][0]["place"].as_str().unwrap().starts_with("task.jsonl, line "));
    assert!(sandbox.read("out.failed/README.md").contains("Do not deploy"));
}

#[test]
fn a_task_that_does_not_suit_the_model_is_refused_before_any_work() {
    let sandbox = with_model(TinyModel { context: 256, ..TinyModel::default() });
    write_rows(
        &sandbox,
        [1, 300].into_iter().map(|length| json!({"prompt": "a".repeat(length), "answer": "b"})),
    );
    let run = quantize(&sandbox, &["tiny", "--task", "task.jsonl", "-o", "out"]);
    assert!(!run.stderr.contains("calibrating"));
    run.fails(2, &["task.jsonl, line 2", "context of 256"]);
    quantize(&sandbox, &["tiny", "--max-task-drop", "0.1", "-o", "out"])
        .fails(2, &["needs a task file"]);
    quantize(&sandbox, &["tiny", "--task", "task.jsonl", "--max-task-drop", "2", "-o", "out"])
        .fails(2, &["such as 0.02"]);
}

#[test]
fn encoders_are_scored_on_labels_and_on_the_best_match() {
    let sandbox = Sandbox::new();
    let texts = ["cats purr", "it rains a lot", "zebra"];
    let score = |model: &str| {
        let args = [
            "quantize",
            model,
            "--preset",
            "w8",
            "--samples",
            "4",
            "--task",
            "task.jsonl",
            "-o",
            "out",
            "--json",
        ];
        sandbox.run(
            &[&args[..], &["--set", "compare.speed=false", "--set", "gate.tokens=256"]].concat(),
        )
    };
    TinyEncoder::new("bert", Head::Classifier).write(sandbox.path("labels"));
    write_rows(&sandbox, (0..3).map(|label| json!({"text": texts[0], "label": label})));
    assert_eq!(score("labels").succeeds().json()["gate"]["task"]["float"], 1.0 / 3.0);

    TinyEncoder::new("bert", Head::Mean).write(sandbox.path("vectors"));
    score("vectors").fails(2, &["line 1", "an embedder", "`choices`"]);
    write_rows(
        &sandbox,
        texts.iter().map(|text| json!({"query": text, "choices": texts, "answer": text})),
    );
    let task = score("vectors").succeeds().json()["gate"]["task"].take();
    assert_eq!((&task["quantized"], &task["verdict"]), (&json!(1.0), &json!("too_few_rows")));
}
