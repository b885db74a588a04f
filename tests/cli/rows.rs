//! The same rows give the same results in every format, from files and from pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use ortq_testing::{Head, TinyEncoder, TinyModel};
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox};

const TEXTS: [&str; 2] = ["one, two", "three"];
const FILES: [(&str, &str); 4] = [
    ("rows.txt", "one, two\rthree\r"),
    ("rows.csv", "My rows;\r\nLabel;Text\r\n1;one, two\r\n0;three\r\n"),
    ("rows.tsv", "text\tlabel\none, two\t1\nthree\t0"),
    ("rows.jsonl", "{\"text\": \"one, two\"}\r{\"TEXT\": \"three\"}\r"),
];

fn run_with_stdin(sandbox: &Sandbox, arguments: &[&str], input: &str) -> Run {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input.as_bytes()).unwrap();
    drop(writer);
    Run::of(sandbox.command(arguments).stdin(reader))
}

fn assert_formats_agree(sandbox: &Sandbox, command: &[&str]) {
    let with_flags = |flags: &[&'static str]| [command, flags, &["--json"]].concat();
    let expected = sandbox.run(&with_flags(&["-p", TEXTS[0], "-p", TEXTS[1]])).succeeds().json();
    for (name, content) in FILES {
        sandbox.write(name, content);
        assert_eq!(
            sandbox.run(&with_flags(&["--prompts", name])).succeeds().json(),
            expected,
            "{name}"
        );
        let piped = run_with_stdin(sandbox, &with_flags(&["--prompts", "-"]), content);
        assert_eq!(piped.succeeds().json(), expected, "{name} from a pipe");
    }
    sandbox.write("other.csv", "review,context\n\"one, two\",a\nthree,b\n");
    let selected = sandbox.run(&with_flags(&["--prompts", "other.csv", "--column", "review"]));
    assert_eq!(selected.succeeds().json(), expected);
}

#[test]
fn encoder_commands_read_every_format() {
    for (head, command) in [
        (Head::Mean, &["embed", "model"][..]),
        (Head::Reranker, &["rerank", "model", "--query", "why"]),
        (Head::Classifier, &["classify", "model"]),
    ] {
        let sandbox = Sandbox::new();
        TinyEncoder::new("bert", head).write_onnx(sandbox.path("model"));
        assert_formats_agree(&sandbox, command);
    }
}

#[test]
fn prompts_are_read_in_every_format() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("model"));
    assert_formats_agree(&sandbox, &["tokenize", "model"]);
}

#[test]
fn piped_json_lines_and_csv_rows_are_answered_before_the_next_row_is_written() {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Mean).write_onnx(sandbox.path("model"));
    for writes in [
        [r#"{"id": "a", "text": "one"}"#, r#"{"id": "b", "text": "two"}"#],
        ["id,text\na,one", "b,two"],
    ] {
        let mut command = sandbox.command(&["embed", "model"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        let mut results = BufReader::new(child.stdout.take().unwrap()).lines();
        for (text, expected_id) in writes.into_iter().zip(["a", "b"]) {
            writeln!(input, "{text}").unwrap();
            let result: Value = serde_json::from_str(&results.next().unwrap().unwrap()).unwrap();
            assert_eq!(result["id"], expected_id);
        }
        drop(input);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn prompt_row_columns_are_used_or_refused_by_name() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("model"));
    let tokenize_row = |row: Value| {
        sandbox.write("rows.jsonl", row.to_string());
        sandbox.run(&["tokenize", "model", "--prompts", "rows.jsonl", "--json"])
    };
    let flags = ["tokenize", "model", "--system", "Be brief", "-p", "Add\n\n2 2", "--json"];
    let expected = json!([sandbox.run(&flags).succeeds().json()]);
    for row in [
        json!({"system": "Be brief", "prompt": "Add\n\n2 2"}),
        json!({"system": "Be brief", "instruction": "Add", "input": "2 2", "output": "4"}),
        json!({"system": "Be brief", "messages": [{"role": "User", "content": "Add\n\n2 2"}]}),
        json!([{"role": "developer", "content": "Be brief"}, {"from": "human", "value": "Add\n\n2 2"}]),
    ] {
        assert_eq!(tokenize_row(row).succeeds().json(), expected);
    }
    tokenize_row(json!([{"role": "usr", "content": "Hi"}])).fails(1, &["line 1", "role \"usr\""]);
    tokenize_row(json!({"prompt": "Hi", "temperature": 0})).fails(1, &["\"temperature\""]);
    tokenize_row(json!({"prompt": "Hi", "history": [["a", "b"]]})).fails(1, &["\"history\""]);
    let warned = tokenize_row(json!({"prompt": "Hi", "persona": "A pirate"})).succeeds();
    assert!(warned.stderr.contains("\"persona\""), "{}", warned.stderr);
}
