use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use ortq_testing::{Head, TinyEncoder};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

fn with(head: Head) -> Sandbox {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", head).write_onnx(sandbox.path("model"));
    sandbox
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn flags_files_and_arrays_hold_the_same_vectors() {
    let sandbox = with(Head::Mean);
    let embed = |args: &[&str]| sandbox.run(&[&["embed", "model"], args].concat()).succeeds();
    let whole = embed(&["-p", "one", "-p", "", "-p", "three times", "--json"]).json();
    let expected: Vec<Vec<f32>> = serde_json::from_value(whole["embeddings"].clone()).unwrap();

    sandbox.write("texts.txt", "\u{feff}one\r\n\r\nthree times");
    let vectors = lines(&embed(&["-i", "texts.txt"]).stdout).into_iter();
    assert_eq!(
        vectors.map(|line| line["embedding"].clone()).collect::<Value>(),
        whole["embeddings"]
    );

    sandbox.write(
        "rows.jsonl",
        "{\"id\": \"a\", \"text\": \"one\"}\n\n\"\"\n{\"text\": \"three times\"}\n",
    );
    assert_eq!(lines(&embed(&["-i", "rows.jsonl"]).stdout)[0]["id"], "a");
    embed(&["-i", "rows.jsonl", "-o", "out.npy"]);
    let bytes = fs::read(sandbox.path("out.npy")).unwrap();
    let (header, data) = bytes.split_at(10 + usize::from(bytes[8]));
    assert!(
        header.starts_with(b"\x93NUMPY") && String::from_utf8_lossy(header).contains("(3, 64)")
    );
    assert_eq!(data, expected.concat().iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>());
}

#[test]
fn a_pipe_gets_each_answer_before_it_sends_the_next_text() {
    let sandbox = with(Head::Classifier);
    let mut command = sandbox.command(&["classify", "model"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for (index, text) in ["a first text", "another"].into_iter().enumerate() {
        writeln!(input, "{text}").unwrap();
        assert_eq!(lines(&answers.next().unwrap().unwrap())[0]["index"], index);
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn scores_come_in_the_order_given_and_a_cut_text_is_named() {
    let sandbox = with(Head::Reranker);
    let long = "word ".repeat(50);
    let scores = |first: &str, second: &str| {
        sandbox
            .run(&["rerank", "model", "--query", "why", "-p", first, "-p", second, "--json"])
            .succeeds()
    };
    let (forward, backward) = (scores("short", &long), scores(&long, "short").json());
    assert!(forward.stderr.contains("text 2 was cut from 206 tokens to 162"), "{}", forward.stderr);
    let forward = forward.json();
    assert_eq!(forward["scores"], json!([backward["scores"][1], backward["scores"][0]]));
    assert_ne!(forward["scores"][0], forward["scores"][1]);
    assert_eq!(forward["truncated"], json!([1]));
}

#[test]
fn labels_are_the_likeliest_classes_of_texts_or_tokens() {
    let found =
        with(Head::Classifier).run(&["classify", "model", "-p", "hi", "--json"]).succeeds().json();
    let probabilities: Vec<f64> =
        serde_json::from_value(found["probabilities"][0].clone()).unwrap();
    let best = (0..3).max_by(|a, b| probabilities[*a].total_cmp(&probabilities[*b])).unwrap();
    assert_eq!(found["labels"][0], ["red", "green", "blue"][best]);

    let found =
        with(Head::Tagger).run(&["classify", "model", "-p", "É b", "--json"]).succeeds().json();
    assert_eq!(
        (&found["tokens"], &found["spans"]),
        (&json!([["É", "b"]]), &json!([[[0, 1], [2, 3]]]))
    );
}

#[test]
fn entities_and_answers_point_into_their_texts_by_characters() {
    let text = "É naïve ferry";
    let select = |start: &Value, end: &Value| -> String {
        let [start, end] = [start, end].map(|index| index.as_u64().unwrap() as usize);
        text.chars().take(end).skip(start).collect()
    };
    let args = ["classify", "model", "-p", text, "--aggregation", "first", "--json"];
    let output = with(Head::Tagger).run(&args).succeeds().json();
    let entities = output["entities"][0].as_array().unwrap();
    let texts: Vec<_> =
        entities.iter().map(|entity| select(&entity["start"], &entity["end"])).collect();
    assert_eq!(texts.join(" "), text);
    assert_eq!(entities[0]["text"], texts[0]);

    let sandbox = with(Head::Answerer);
    let output = sandbox.run(&["answer", "model", "-q", "Who?", "-p", text]).succeeds();
    let answer = &lines(&output.stdout)[0];
    assert_eq!(answer["answer"], select(&answer["span"][0], &answer["span"][1]));
    assert!(answer["score"].as_f64() > Some(0.0));
    sandbox.run(&["answer", "model", "-p", text]).fails(2, &["--question"]);
    sandbox.run(&["embed", "model", "-p", text]).fails(1, &["`ortq answer`"]);
}

#[test]
fn bad_input_is_named_and_leaves_no_file() {
    let sandbox = with(Head::EveryModule);
    let refused = |args: &[&str], code, words: &[&str]| {
        sandbox.run(&[&["embed", "model", "-o", "out.npy"], args].concat()).fails(code, words);
        assert!(sandbox.list("").iter().all(|name| !name.starts_with("out")));
    };
    sandbox.write("rows.jsonl", "\"fine\"\n{\"body\": 1}\n");
    refused(&["-i", "rows.jsonl"], 1, &["rows.jsonl, line 2", "\"text\""]);
    refused(&["-p", "a", "--prompt-name", "qeury"], 2, &["\"qeury\"", "\"query\""]);
    refused(&["-p", "a", "--dimensions", "25"], 2, &["--dimensions"]);
    refused(&[], 1, &["stdin holds no text"]);
    sandbox.run(&["classify", "model", "-p", "a"]).fails(1, &["`ortq embed`"]);
    sandbox.run(&["generate", "model", "-p", "a"]).fails(1, &["`ortq embed`"]);
}

#[test]
fn bench_gives_texts_a_second_and_a_querys_latency() {
    let args =
        ["bench", "model", "--rounds", "1", "--texts", "2", "--text-tokens", "999", "--json"];
    let timed = &with(Head::Mean).run(&args).succeeds().json()["models"][0];
    assert_eq!((&timed["text_tokens"], &timed["query_tokens"]), (&json!(162), &json!(16)));
    assert!(
        timed["texts_per_second"]["median"].is_f64() && timed["query_seconds"]["median"].is_f64()
    );
}
