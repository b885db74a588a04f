//! Exports against transformers' logits, bad checkpoints, and the companion files.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test's helpers fail by panicking")]

mod adapters;
mod architectures;
mod checkpoints;
mod companions;
mod configs;
mod logits;
mod refusals;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

/// Made by `scripts/interop/fixtures.py`, with transformers and the AWQ and GPTQ libraries.
fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn copy_of(fixture: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fixtures().join(fixture).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Sets top-level fields of a folder's config.
fn configure(folder: &Path, fields: &Value) {
    let mut config = read_json(folder.join("config.json"));
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

/// Exports a checkpoint into a folder of its own.
fn exported(checkpoint: &Path) -> TempDir {
    let output = TempDir::new().unwrap();
    ortq_export::write_folder(checkpoint, &ortq_export::export(checkpoint).unwrap(), output.path())
        .unwrap();
    output
}

/// Equal for two checkpoints that give the same graph and weights.
fn graph_hash(checkpoint: impl AsRef<Path>) -> String {
    format!("{:?}", ortq_export::export(checkpoint.as_ref()).unwrap().content_hash().unwrap())
}

#[track_caller]
fn assert_refused(folder: &Path, words: &str) {
    let message = ortq_export::export(folder).map(drop).expect_err(words).to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{words:?} is not in: {message}");
}

/// The checkpoint's notes, one a line.
fn notes(checkpoint: impl AsRef<Path>) -> String {
    ortq_export::notes(checkpoint.as_ref()).unwrap().join("\n")
}
