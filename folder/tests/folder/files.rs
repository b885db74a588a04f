use std::fs;

use ortq_folder::{
    Config, Error, FileProblem, GenerationConfig, WeightFiles, WeightFormat, companion_files,
};
use serde_json::json;

use crate::folder_of;

#[test]
fn only_a_checkpoint_needs_a_config() {
    let folder = folder_of(&[]);
    assert_eq!(Config::read(&folder).unwrap().context_length(), None);
    assert!(matches!(
        Config::of_checkpoint(&folder),
        Err(Error::File { problem: FileProblem::Unreadable(_), .. })
    ));
}

#[test]
fn a_byte_order_mark_is_skipped_and_a_damaged_config_is_named() {
    let folder = folder_of(&[]);
    let file = folder.path().join("config.json");
    fs::write(&file, "\u{feff}{\"n_positions\": 5}").unwrap();
    assert_eq!(Config::read(&folder).unwrap().context_length(), Some(5));
    fs::write(&file, "[]").unwrap();
    assert!(matches!(
        Config::read(&folder),
        Err(Error::File { path, problem: FileProblem::Invalid(_) }) if path == file
    ));
}

#[test]
fn weights_and_companions_are_told_apart() {
    let map =
        json!({"weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": "2.safetensors"}});
    let others = ["pytorch_model.bin", "tokenizer.json", "config.json", "training_args.json"];
    let mut files = others.map(|name| (name, json!({}))).to_vec();
    files.push(("model.safetensors.index.json", map));
    let folder = folder_of(&files);
    let paths = |names: [&str; 2]| names.map(|name| folder.path().join(name));

    let weights = WeightFiles::find(&folder).unwrap();
    assert_eq!(weights.format, WeightFormat::Safetensors);
    assert_eq!(weights.shards, paths(["1.safetensors", "2.safetensors"]));
    assert_eq!(companion_files(&folder).unwrap(), paths(["config.json", "tokenizer.json"]));
    fs::remove_file(weights.index).unwrap();
    assert_eq!(WeightFiles::find(&folder).unwrap().format, WeightFormat::Torch);
}

#[test]
fn json_is_read_as_python_reads_it() {
    let folder = folder_of(&[]);
    let text = r#"{"a": NaN, "b": -Infinity, "c": {"__float__": "Infinity"}, "d": 1e999, "e": [0, Infinity],
        "text": "NaN \" Infinity \ud83d\ude00 \ud83d \\ud83d", "n_positions": 4, "n_positions": 5}"#;
    fs::write(folder.path().join("config.json"), text).unwrap();
    let config = Config::read(&folder).unwrap();
    let fields = config.fields();
    assert_eq!(config.context_length(), Some(5));
    assert_eq!(fields.require::<String>("text").unwrap(), "NaN \" Infinity 😀 \u{fffd} \\ud83d");
    for (key, name) in [("a", "NaN"), ("b", "-Infinity"), ("c", "Infinity"), ("d", "Infinity")] {
        let message = fields.positive(key, 1.0).unwrap_err().to_string();
        assert!(message.contains(&format!("`{key}` is {name}")), "{message}");
    }
    for damaged in [r#"{"a": nan}"#, r#"{"a": NaN, "b": "\"#, r#"{"a": NaN, "b": "\ué"}"#] {
        fs::write(folder.path().join("config.json"), damaged).unwrap();
        assert!(Config::read(&folder).is_err(), "{damaged}");
    }
}

#[test]
fn a_git_lfs_pointer_is_named_with_its_remedy_whatever_it_stands_for() {
    for name in [
        "config.json",
        "genai_config.json",
        "generation_config.json",
        "quantize_config.json",
        "model.safetensors.index.json",
    ] {
        let folder = folder_of(&[("config.json", json!({}))]);
        fs::write(folder.path().join(name), "version https://git-lfs.github.com/spec/v1\n")
            .unwrap();
        let read = || {
            Config::read(&folder)?.quantization()?;
            GenerationConfig::read(&folder)?;
            WeightFiles::find(&folder)
        };
        let message = read().unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("git lfs pull"), "{message}");
    }
}

#[test]
fn a_listing_of_shards_without_an_index_gives_them_all() {
    for [first, second] in [
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
        ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"],
    ] {
        let names = ["value_head.safetensors", first, second].map(str::to_owned);
        let chosen = ortq_folder::weights_file(&names).unwrap();
        assert_eq!(ortq_folder::weight_shards(chosen.as_ref()).unwrap(), [first, second]);
    }
}
