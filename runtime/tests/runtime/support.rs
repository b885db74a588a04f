use std::fs;
use std::path::{Path, PathBuf};

use ortq_runtime::{GenerationSettings, Generator, Reply, Runtime, SessionOptions};
use ortq_testing::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn runtime() -> Runtime {
    Runtime::load().unwrap()
}

pub fn options() -> SessionOptions {
    SessionOptions { threads: Some(1), ..SessionOptions::default() }
}

pub fn open(path: impl AsRef<Path>) -> Generator {
    Generator::open(&runtime(), path.as_ref(), &options()).unwrap()
}

pub fn exported(model: TinyModel) -> TempDir {
    let folder = TempDir::new().unwrap();
    model.write_onnx(&folder);
    folder
}

/// Its rotary frequencies switch after six tokens.
pub fn with_long_rope() -> TempDir {
    let (checkpoint, folder) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    TinyModel::default().write(&checkpoint);
    let scaling =
        json!({"rope_type": "longrope", "short_factor": vec![1.0; 8], "long_factor": vec![9.0; 8]});
    amend(
        checkpoint.path().join("config.json"),
        json!({"rope_scaling": scaling, "original_max_position_embeddings": 6}),
    );
    ortq_export::write_folder(
        checkpoint.path(),
        &ortq_export::export(checkpoint.path()).unwrap(),
        folder.path(),
    )
    .unwrap();
    folder
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn records(path: &Path) -> Vec<Value> {
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

/// Sets keys of a JSON file, which need not exist.
pub fn amend(path: PathBuf, changes: Value) {
    let mut json =
        fs::read(&path).map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap());
    for (key, value) in changes.as_object().unwrap() {
        json[key] = value.clone();
    }
    fs::write(path, json.to_string()).unwrap();
}

/// The tiny tokenizer has one token a byte.
pub fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// Also checks that the pieces join to the reply.
pub fn reply(generator: &mut Generator, prompt: &[u32], settings: &GenerationSettings) -> Reply {
    let mut generation = generator.generate(prompt, settings).unwrap();
    let pieces: Vec<_> = generation.by_ref().map(Result::unwrap).collect();
    let reply = generation.finish().unwrap();
    assert_eq!(pieces.iter().map(|piece| piece.text.as_str()).collect::<String>(), reply.text);
    assert_eq!(pieces.iter().map(|piece| piece.token).collect::<Vec<_>>(), reply.token_ids);
    reply
}

/// NaN if either side has one.
pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[track_caller]
pub fn assert_fails<T>(result: ortq_runtime::Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(
        message.contains(words) && !message.contains('\n'),
        "{words:?} is not in the one line {message:?}"
    );
}
