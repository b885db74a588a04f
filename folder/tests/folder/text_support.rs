//! What the tests of tokenizers, templates and side files share.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_folder::{GraphLayout, Result, write_companions};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::folder_of;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn records(path: &Path) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A tokenizer that knows `a` (0) and the space (1), with this config.
pub fn byte_folder(config: Value) -> TempDir {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let model = json!({"type": "BPE", "vocab": {"a": 0, "Ġ": 1}, "merges": []});
    let saved = json!({"model": model, "pre_tokenizer": bytes, "decoder": bytes});
    folder_of(&[("tokenizer.json", saved), ("tokenizer_config.json", config)])
}

/// A new folder with the companions of `source`.
pub fn copy_companions(source: &Path) -> Result<TempDir> {
    let output = TempDir::new().unwrap();
    write_companions(source, &GraphLayout::default(), output.path())?;
    Ok(output)
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().map(|error| error.to_string()).unwrap_or_default();
    assert!(message.contains(words), "{words:?} is not in {message:?}");
}
