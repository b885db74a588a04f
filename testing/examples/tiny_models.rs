//! Writes tiny checkpoints into a folder, for tests that are not written in Rust.

use std::path::PathBuf;

use ortq_testing::{Head, TinyEncoder, TinyModel};

fn main() {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or_default());
    TinyModel { context: 100_000, ..TinyModel::default() }.write(folder.join("decoder"));
    for (name, head) in [
        ("embedder", Head::Mean),
        ("reranker", Head::Reranker),
        ("classifier", Head::Classifier),
        ("tagger", Head::Tagger),
        ("answerer", Head::Answerer),
    ] {
        TinyEncoder::new("bert", head).write(folder.join(name));
    }
}
