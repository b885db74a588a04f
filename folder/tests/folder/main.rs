//! What a folder's files mean. `scripts/tokenizer_fixtures.py` records the fixtures from transformers.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod chats;
mod config;
mod encoder_tokenizer;
mod files;
mod side_files;
mod templates;
mod text_support;
mod tokenizers;

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

fn folder_of(files: &[(&str, Value)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, contents) in files {
        fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    folder
}
