//! The user's rows stay out of everything that is published, and files that hold them are private.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_testing::{Head, TinyEncoder, TinyModel};
use serde_json::{Value, json};
use walkdir::WalkDir;

use super::{DEFAULTS, quantize, with_model};
use crate::sandbox::{Run, Sandbox};

const MARKER: &str = "zqxjk";

/// Every 12 consecutive bytes of a row hold the marker, so any excerpt does.
fn make_row(index: usize) -> String {
    let letter = |place: usize| char::from(b'a' + ((index / (place + 1) + place) % 26) as u8);
    (0..8).map(|place| format!("{MARKER}{}", letter(place))).collect()
}

fn write_json_lines(sandbox: &Sandbox, name: &str, rows: impl Iterator<Item = Value>) {
    sandbox.write(name, rows.map(|row| format!("{row}\n")).collect::<String>());
}

/// The CSV has no header, which gives a warning that quotes its first row.
fn write_text_rows(sandbox: &Sandbox) {
    let rows = (0..40).map(|index| format!("{}. And {index}.\n", make_row(index)));
    sandbox.write("calibration.csv", rows.collect::<String>());
    write_json_lines(sandbox, "gate.jsonl", (40..80).map(|index| json!({"text": make_row(index)})));
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = WalkDir::new(directory).into_iter().map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.is_file()).collect()
}

/// Looks for the marker in any case or spacing, and for its token ids as decimals and as integers.
fn contains_marker(path: &Path, token_ids: &[u32]) -> bool {
    let bytes = fs::read(path).unwrap();
    let alphanumerics: Vec<_> = bytes
        .iter()
        .copied()
        .filter(u8::is_ascii_alphanumeric)
        .map(|b| b.to_ascii_lowercase())
        .collect();
    let decimals: String = token_ids.iter().map(u32::to_string).collect();
    let as_u32: Vec<_> = token_ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    let as_u64: Vec<_> = token_ids.iter().flat_map(|&id| u64::from(id).to_le_bytes()).collect();
    let contains =
        |haystack: &[u8], needle: &[u8]| haystack.windows(needle.len()).any(|w| w == needle);
    [MARKER, &decimals].iter().any(|needle| contains(&alphanumerics, needle.as_bytes()))
        || [as_u32, as_u64].iter().any(|needle| contains(&bytes, needle))
}

fn encode_marker(sandbox: &Sandbox, model: &str) -> Vec<u32> {
    let tokenizer = ortq::Tokenizer::open(sandbox.path(model)).unwrap();
    // Without its first token, which an encoder's tokenizer spells otherwise inside a word.
    tokenizer.encode(MARKER, false).unwrap().split_off(1)
}

#[track_caller]
fn assert_no_marker(sandbox: &Sandbox, directory: &str, token_ids: &[u32]) {
    let files = list_files(&sandbox.path(directory));
    assert!(!files.is_empty(), "{directory}");
    for path in files {
        assert!(!contains_marker(&path, token_ids), "{path:?}");
    }
}

/// With stand-ins for the program and the library, so that every file is small enough to search.
fn bundle(sandbox: &Sandbox, model: &str) -> Run {
    sandbox.write("program", [&b"\x7fELF"[..], &[0; 14], &[183, 0]].concat());
    sandbox.write("libonnxruntime.so", "");
    let arguments =
        "-o bundle --binary program --platform linux-aarch64 --ort-library libonnxruntime.so";
    sandbox.run(&["bundle", model].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>())
}

pub fn read_excerpts(run: &Run) -> Value {
    let (_, note) = run.stderr.split_once("the stored report omits your rows; ").unwrap();
    let (path, _) = note.split_once(" quotes them").unwrap();
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

const DATA_FLAGS: [&str; 6] =
    ["--data", "calibration.csv", "--set", "gate.data=gate.jsonl", "--task", "task.jsonl"];

#[test]
fn a_decoders_output_and_bundle_hold_none_of_its_rows() {
    let sandbox = with_model(TinyModel { spikes: true, tied: false, ..TinyModel::default() });
    write_text_rows(&sandbox);
    let task_row = |index| {
        let choices = [index + 1, index + 2].map(make_row);
        json!({"prompt": make_row(index), "choices": choices, "answer": 0})
    };
    write_json_lines(&sandbox, "task.jsonl", (0..24).map(task_row));
    let token_ids = encode_marker(&sandbox, "tiny");

    let failing = [&["tiny", "--preset", "minmax", "-o", "out"], &DATA_FLAGS[..]].concat();
    let run = quantize(&sandbox, &failing).exits(3);
    assert!(run.stdout.contains(MARKER), "{}", run.stdout);
    let excerpts = read_excerpts(&run);
    for excerpt in [
        &excerpts["gate"]["task"]["flipped"],
        &excerpts["gate"]["worst_tokens"],
        &excerpts["warnings"],
    ] {
        assert!(excerpt.to_string().contains(MARKER), "{excerpt}");
    }
    assert_no_marker(&sandbox, "out.failed", &token_ids);
    assert!(sandbox.read("out.failed/report.html").contains("task.jsonl, line "));

    quantize(&sandbox, &[&["tiny", "--preset", "w8", "-o", "out"], &DATA_FLAGS[..]].concat())
        .succeeds();
    assert_no_marker(&sandbox, "out", &token_ids);
    sandbox.write("out/notes.txt", make_row(0));
    bundle(&sandbox, "out").succeeds();
    assert!(sandbox.path("bundle/model/report.json").exists());
    assert_no_marker(&sandbox, "bundle", &token_ids);

    let compare = "compare tiny out.failed --no-speed --max-new-tokens 0 --windows 2 --data calibration.csv --task task.jsonl";
    let run = sandbox.run(&compare.split(' ').collect::<Vec<_>>());
    assert!(read_excerpts(&run).to_string().contains(MARKER));
    assert_no_marker(&sandbox, "comparison", &token_ids);

    // An earlier version stored the excerpts in the report.
    let mut earlier_report = excerpts;
    earlier_report["passed"] = true.into();
    sandbox.write("out/report.json", earlier_report.to_string());
    assert!(bundle(&sandbox, "out").succeeds().stderr.contains("are not bundled"));
    assert_no_marker(&sandbox, "bundle", &token_ids);
}

#[test]
fn an_encoders_output_and_bundle_hold_none_of_its_rows() {
    let sandbox = Sandbox::new();
    TinyEncoder { spikes: true, ..TinyEncoder::new("bert", Head::Mean) }
        .write(sandbox.path("tiny"));
    write_text_rows(&sandbox);
    let task_row = |index| {
        let choices = [index + 1, index + 2].map(make_row);
        json!({"query": make_row(index), "choices": choices, "answer": 0})
    };
    write_json_lines(&sandbox, "task.jsonl", (0..4).map(task_row));
    let token_ids = encode_marker(&sandbox, "tiny");

    let flags = [
        "tiny",
        "--preset",
        "minmax",
        "--max-error",
        "9",
        "--set",
        "gate.tokens=2048",
        "-o",
        "out",
    ];
    let run = quantize(&sandbox, &[&flags[..], &DATA_FLAGS].concat()).succeeds();
    assert!(read_excerpts(&run)["gate"]["encoder"]["changes"].to_string().contains(MARKER));
    bundle(&sandbox, "out").succeeds();
    assert_no_marker(&sandbox, "out", &token_ids);
    assert_no_marker(&sandbox, "bundle", &token_ids);
}

#[test]
fn a_batchs_summary_holds_no_row_that_an_error_quotes() {
    let sandbox = with_model(TinyModel::default());
    write_text_rows(&sandbox);
    sandbox.write("bad.csv", format!("{MARKER} a,{MARKER} b\n1,2\n"));
    let jobs = "jobs:
- {name: good, preset: w8, calibration: {data: ../calibration.csv}}
- {name: bad, calibration: {data: ../bad.csv, column: text}}";
    sandbox.write("jobs/job.yaml", format!("{DEFAULTS}{jobs}"));
    let run = sandbox.run(&["run", "jobs/job.yaml", "-o", "out"]).exits(1);
    assert!(run.stdout.lines().last().unwrap().contains(MARKER), "{}", run.stdout);
    assert!(
        sandbox.read_json("out/summary.json")["jobs"][1]["error"].to_string().contains("bad.csv")
    );
    assert_no_marker(&sandbox, "out", &encode_marker(&sandbox, "tiny"));
}

#[cfg(unix)]
#[test]
fn files_that_hold_rows_are_private_and_clearing_the_cache_removes_them() {
    use std::os::unix::fs::PermissionsExt;

    let sandbox = with_model(TinyModel::default());
    write_text_rows(&sandbox);
    let task_row = json!({"prompt": "a", "choices": [make_row(0), make_row(1)], "answer": 0});
    write_json_lines(&sandbox, "task.jsonl", [task_row].into_iter());
    quantize(&sandbox, &[&["tiny", "--preset", "w8", "-o", "out"], &DATA_FLAGS[..]].concat())
        .succeeds();
    let calibrate = "calibrate tiny --data calibration.csv --samples 4 -o tiny.stats";
    sandbox.run(&calibrate.split(' ').collect::<Vec<_>>()).succeeds();

    let token_ids = encode_marker(&sandbox, "tiny");
    let find_files_with_rows = || {
        let mut files = list_files(sandbox.stage_cache());
        files.retain(|path| contains_marker(path, &token_ids));
        files
    };
    // Two draws of samples, the float model's answers and the excerpts.
    let mut files = find_files_with_rows();
    assert_eq!(files.len(), 4, "{files:?}");
    files.push(sandbox.path("tiny.stats"));
    for path in files {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    sandbox.run(&["cache", "clear"]).succeeds();
    assert!(find_files_with_rows().is_empty());
}
