//! Task rows for token classifiers and question-answering models.

use ortq_testing::{Head, TinyEncoder};
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox};

fn compare_on_rows(sandbox: &Sandbox, rows: &[Value]) -> Run {
    sandbox.write("task.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
    let flags =
        ["--task", "task.jsonl", "--no-speed", "--windows", "1", "--window-tokens", "64", "--json"];
    sandbox.run(&[&["compare", "model", "model"][..], &flags].concat())
}

fn score_rows(sandbox: &Sandbox, rows: &[Value]) -> f64 {
    compare_on_rows(sandbox, rows).succeeds().json()["candidates"][0]["task"]["float"]
        .as_f64()
        .unwrap()
}

#[test]
fn a_token_classifier_is_scored_by_entity_f1() {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Tagger).write_onnx(sandbox.path("model"));
    let text = "É b c d e f g h i j k l";
    let output = sandbox.run(&["classify", "model", "-p", text, "--json"]).succeeds().json();
    let entities = &output["entities"][0];
    let all_entities = json!({"text": text, "entities": entities});
    assert_eq!(score_rows(&sandbox, std::slice::from_ref(&all_entities)), 1.0);
    // The second row halves the precision.
    assert_eq!(
        score_rows(&sandbox, &[all_entities, json!({"text": text, "entities": []})]),
        2.0 / 3.0
    );
    let words = json!({"tokens": output["tokens"][0], "ner_tags": output["labels"][0]});
    assert_eq!(score_rows(&sandbox, &[words]), 1.0);

    for (row, cause) in [
        (json!({"text": "a a", "entities": [{"text": "a", "label": "red"}]}), "occurs 2 times"),
        (json!({"text": "a", "entities": [[0, 2, "red"]]}), "from 0 to 2"),
        (json!({"text": "a", "entities": [[0, 1, "PER"]]}), "\"PER\" is none of the model's"),
        (json!({"tokens": ["a", "b"], "ner_tags": [0]}), "2 `tokens` and 1 tags"),
        (json!({"text": "a", "label": "red"}), "`entities`"),
    ] {
        compare_on_rows(&sandbox, &[row]).fails(2, &["line 1", cause]);
    }
}

#[test]
fn a_question_answering_model_is_scored_by_exact_match() {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Answerer).write_onnx(sandbox.path("model"));
    let (question, context) = ("Who waits?", "Ferries wait for boats");
    sandbox.write("rows.csv", format!("question,context\n{question},{context}\n"));
    let output = sandbox.run(&["answer", "model", "-i", "rows.csv", "--json"]).succeeds().json();
    let answer = format!("The {}.", output["answers"][0].as_str().unwrap().to_uppercase());
    let rows = [
        json!({"question": question, "context": context, "answers": {"text": ["gulls", answer]}}),
        json!({"question": question, "context": context, "answer": "gulls"}),
    ];
    assert_eq!(score_rows(&sandbox, &rows), 0.5);
    compare_on_rows(&sandbox, &[json!({"question": question, "answer": "gulls"})])
        .fails(2, &["`context`"]);
}
