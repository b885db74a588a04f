//! Adapters against PEFT's merge, and those that must be refused.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_export::{Error, FineTune};
use ortq_folder::{ADAPTER_FILE, Adapter};
use ortq_runtime::{Decoder, Keep, Runtime};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::logits::{LIMIT, distance, options};
use crate::read_json;

/// Made by `scripts/interop/adapter_fixtures.py`.
fn adapters() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/adapters")
}

fn open(folder: &Path) -> Result<FineTune, Error> {
    let adapter = Adapter::read(folder).map_err(Error::Folder)?;
    Ok(FineTune::new(adapters().join(adapter.base().unwrap()), adapter))
}

fn distance_from_peft(folder: &Path) -> Result<f32, Error> {
    let file = fs::read(folder.join("expected.tensors")).unwrap();
    let expected = SafeTensors::deserialize(&file).unwrap();
    let [ids, logits] = ["ids", "logits"].map(|name| {
        let bytes = expected.tensor(name).unwrap().data().as_chunks().0.iter();
        bytes.map(|bytes| f32::from_le_bytes(*bytes)).collect::<Vec<_>>()
    });
    let (fine_tune, companions) = (open(folder)?, TempDir::new().unwrap());
    fine_tune.write_companions(companions.path())?;
    let (runtime, model) = (Runtime::load().unwrap(), fine_tune.export()?);
    let mut decoder = Decoder::from_model(&runtime, &model, companions.path(), &options()).unwrap();
    let ids: Vec<_> = ids.into_iter().map(|id| id as u32).collect();
    Ok(distance(decoder.logits(&ids, Keep::All).unwrap().as_slice(), &logits))
}

#[test]
fn every_kind_of_lora_gives_pefts_logits() {
    let folders = adapters().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let folders = folders.filter(|folder| !folder.ends_with("bases"));
    let results: Vec<_> = folders.map(|folder| (distance_from_peft(&folder), folder)).collect();
    let is_right = |found: &Result<f32, _>| found.as_ref().is_ok_and(|distance| *distance < LIMIT);
    let wrong: Vec<_> = results.iter().filter(|(found, _)| !is_right(found)).collect();
    assert!(!results.is_empty() && wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_config_follows_the_vocabulary_and_a_head_is_untied_only_where_it_differs() {
    for (name, vocabulary, tied) in [
        ("plain", 32, true),
        ("grown", 35, true),
        ("trained-tokens", 35, true),
        ("saved-and-tied", 32, true),
        ("saved-head", 32, false),
        ("tied-table", 35, false),
    ] {
        let (fine_tune, folder) = (open(&adapters().join(name)).unwrap(), TempDir::new().unwrap());
        fine_tune.write_companions(folder.path()).unwrap();
        let config = read_json(folder.path().join("config.json"));
        let found = json!([config["vocab_size"], config["tie_word_embeddings"]]);
        assert_eq!(found, json!([vocabulary, tied]), "{name}");
        assert_eq!(fine_tune.notes().unwrap().is_empty(), tied, "{name}");
    }
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    let refusal = |name: &str, key: &str, value: Value| {
        let (source, copy) = (adapters().join(name), TempDir::new().unwrap());
        let weights = "adapter_model.safetensors";
        fs::copy(source.join(weights), copy.path().join(weights)).unwrap();
        let mut config = read_json(source.join(ADAPTER_FILE));
        config[key] = value;
        fs::write(copy.path().join(ADAPTER_FILE), config.to_string()).unwrap();
        open(copy.path()).and_then(|tuned| tuned.export()).map(drop).expect_err(key).to_string()
    };
    for (key, value, words) in [
        ("peft_type", json!("IA3"), "IA3"),
        ("task_type", json!("SEQ_CLS"), "SEQ_CLS"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("alora_invocation_tokens", json!([1, 2]), "alora_invocation_tokens"),
        ("layer_replication", json!([[0, 2], [1, 2]]), "layer_replication"),
        ("use_qalora", json!(true), "use_qalora"),
        ("later_variant_config", json!({"size": 2}), "later_variant_config"),
        ("later_scaling", json!(0.5), "later_scaling"),
        ("rank_pattern", json!({"q_(": 2}), "q_("),
        ("r", json!(4), "lora_A has shape [2, 24]"),
        ("use_dora", json!(true), "use_dora"),
        ("base_model_name_or_path", json!("bases/gpt2"), "has no module \"model.layers.0"),
    ] {
        let message = refusal("plain", key, value);
        assert!(message.contains(words), "{words:?} is not in: {message}");
    }
    let message = refusal("experts-qwen", "r", json!(3));
    assert!(message.contains("experts.down_proj\", lora_A has shape"), "{message}");
    let message = refusal("trained-tokens", "trainable_token_indices", json!([4, 99]));
    assert!(message.contains("trainable_token_indices"), "{message}");
}
