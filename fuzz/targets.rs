//! A fuzz target for each reader of untrusted files. `fuzz/run` builds and starts them.
//!
//! An input's first byte chooses which of the target's files the rest becomes. Any error is a good
//! answer; a panic, a hang or a huge allocation is a finding.

#![no_main]
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a broken harness should stop the run")]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use ortq_calibrate::{CalibrationSettings, GateText, Source, Statistics};
use ortq_graph::Model;
use ortq_runtime::Tokenizer;
use ortq_testing::TinyModel;

/// Larger weights are only declared, and converting them would just be slow.
const LARGEST_READ: u64 = 1 << 20;

static TARGET: LazyLock<String> =
    LazyLock::new(|| env::var("FUZZ_TARGET").expect("start it with fuzz/run"));
static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| env::var("FUZZ_FOLDER").expect("start it with fuzz/run").into());
static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    TinyModel::default().write(FOLDER.join("tiny"));
    Tokenizer::open(FOLDER.join("tiny")).unwrap()
});

/// libFuzzer's hook aborts on any panic, also on one that the Parquet reader's caller turns into an error.
fn allow_caught_panics() {
    let abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !ortq::is_catching_panics() {
            abort(panic);
        }
    }));
}

libfuzzer_sys::fuzz_target!(init: allow_caught_panics(), |input: &[u8]| {
    let Some((&choice, contents)) = input.split_first() else { return };
    let write = |names: &[&str]| {
        let path = FOLDER.join(names[usize::from(choice) % names.len()]);
        fs::write(&path, contents).unwrap();
        path
    };
    match TARGET.as_str() {
        "onnx" => drop(onnx(&write(&["model.onnx"]))),
        "checkpoint" => {
            let files = ["config.json", "model.safetensors", "pytorch_model.bin"];
            checkpoint(&write(
                &files.map(|name| format!("{name}.new")).each_ref().map(String::as_str),
            ));
        }
        "statistics" => drop(Statistics::load(&write(&["statistics"]))),
        "job" => drop(ortq::Batch::read(write(&["job.yaml"]), Some(&FOLDER.join("out")))),
        "rows" => rows(write(&["rows.txt", "rows.json", "rows.jsonl", "rows.csv", "rows.parquet"])),
        other => panic!("there is no target `{other}`"),
    }
});

fn onnx(path: &Path) -> anyhow::Result<()> {
    let mut model = Model::load(path)?;
    drop(ortq_runtime::prompt_feeds(&model.graph, &[1, 2], None));
    model.normalize()?;
    drop((ortq_graph::find_sites(&model.graph), ortq_graph::find_norms(&model.graph)));
    read_weights(&model);
    Ok(())
}

/// Puts the new file in place of its namesake in a sound checkpoint.
fn checkpoint(new: &Path) {
    let (name, folder) = (new.file_stem().unwrap(), FOLDER.join("checkpoint"));
    let sound = Path::new(env!("CARGO_MANIFEST_DIR")).join("export/tests/fixtures");
    let sound = sound.join(if name == "pytorch_model.bin" { "torch-zip" } else { "llama" });
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    for file in fs::read_dir(sound).unwrap().flatten() {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    fs::rename(new, folder.join(name)).unwrap();
    ortq_export::export(&folder).iter().for_each(read_weights);
}

fn read_weights(model: &Model) {
    if model.graph.weight_bytes() <= LARGEST_READ {
        drop(model.content_hash());
    }
}

fn rows(path: PathBuf) {
    let mut settings = CalibrationSettings::default();
    (settings.data, settings.samples, settings.max_tokens) = (vec![Source::path(path)], 2, 16);
    settings.top_up = false;
    drop(ortq_calibrate::draw(
        &settings,
        GateText { data: &[], tokens: 16, long_window: 0 },
        &TOKENIZER,
    ));
}
