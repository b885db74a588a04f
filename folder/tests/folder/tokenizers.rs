//! Token ids are transformers', whichever files and class a folder has.

use std::fs;

use ortq_folder::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::folder_of;
use crate::text_support::{assert_fails, byte_folder, copy_companions, fixture, records};

fn write_case(case: &Value, shared: &Value) -> TempDir {
    let folder = folder_of(&[]);
    for (name, entry) in case["files"].as_object().unwrap() {
        let content = entry.as_str().map_or(entry, |name| &shared[name]);
        let text = content.as_str().map_or_else(|| content.to_string(), str::to_owned);
        let bytes = serde_json::from_value(content.clone()).ok().filter(|_| content.is_array());
        fs::write(folder.path().join(name), bytes.unwrap_or(text.into_bytes())).unwrap();
    }
    folder
}

/// `prepare` gives the folder to open in the place of each case's own.
fn check_cases(prepare: fn(TempDir) -> TempDir) {
    let records = records(&fixture("tokenizers.jsonl"));
    let (head, cases) = records.split_first().unwrap();
    assert!(!cases.is_empty());
    let differs = |case: &Value| {
        let ours = Tokenizer::open(prepare(write_case(case, &head["shared"]))).map(|tokenizer| {
            let encode = |text: &Value| tokenizer.encode(text.as_str().unwrap(), true).unwrap();
            let ids: Vec<_> = head["texts"].as_array().unwrap().iter().map(encode).collect();
            json!([ids, tokenizer.decode(&ids[1..].concat()).unwrap()])
        });
        let expected = case["ids"].is_array().then(|| json!([case["ids"], case["decoded"]]));
        let ours = ours.map(|found| found.to_string());
        let expected = expected.map(|value| value.to_string());
        (ours.as_ref().ok() != expected.as_ref())
            .then(|| format!("{}:\n  {ours:?}\n  {expected:?}", case["files"]))
    };
    let wrong: Vec<_> = cases.iter().filter_map(differs).collect();
    assert!(wrong.is_empty(), "{} of {} differ:\n{}", wrong.len(), cases.len(), wrong.join("\n"));
}

#[test]
fn classes_added_tokens_and_bos_give_transformers_ids() {
    check_cases(|folder| folder);
}

#[test]
fn an_output_folder_tokenizes_as_its_source_without_the_merges() {
    check_cases(|folder| {
        let output = copy_companions(folder.path()).unwrap();
        fs::write(output.path().join("merges.txt"), "not read").unwrap();
        output
    });
}

#[test]
fn gpt2s_class_keeps_the_further_steps_of_a_saved_tokenizer_but_not_its_truncation() {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let steps = json!([{"type": "Digits", "individual_digits": true}, bytes]);
    let saved = json!({
        "model": {"type": "BPE", "vocab": {"1": 0, "2": 1, "12": 2}, "merges": ["1 2"]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    });
    let config = json!({"tokenizer_class": "GPT2Tokenizer"});
    let folder = folder_of(&[("tokenizer.json", saved), ("tokenizer_config.json", config)]);
    assert_eq!(Tokenizer::open(folder).unwrap().encode("12", true).unwrap(), [0, 1]);
}

#[test]
fn mistrals_pattern_is_mended_where_the_config_asks() {
    let mut vocabulary = json!({"a": 0, "B": 1, "aB": 2});
    (3..=100_000).for_each(|id| vocabulary[id.to_string()] = id.into());
    let words = json!({"type": "Split", "pattern": {"Regex": "\\w+"}, "behavior": "Isolated", "invert": false});
    let saved = json!({
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a B"]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words]},
    });
    let folder = folder_of(&[
        ("tokenizer.json", saved),
        ("config.json", json!({"model_type": "mistral"})),
        ("tokenizer_config.json", json!({"fix_mistral_regex": true})),
    ]);
    assert_eq!(Tokenizer::open(folder).unwrap().encode("aB", true).unwrap(), [0, 1]);
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    let folder = folder_of(&[]);
    let fails_after = |name: &str, text: &str, words: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        assert_fails(Tokenizer::open(&folder), words);
    };
    fails_after("vocab.json", r#"{"a": 0, "aa": 1}"#, "no tokenizer.json");
    fails_after("tokenizer.model", "", "not a SentencePiece model");
    let moved = r#"{"tokenizer_class": "XLMRobertaTokenizer"}"#;
    fails_after("tokenizer_config.json", moved, "is not read for XLMRobertaTokenizer");
    fs::remove_file(folder.path().join("tokenizer_config.json")).unwrap();
    fails_after("merges.txt", "a a\naa aa\n", "\"aa aa\" makes no token");
    fails_after(
        "tokenizer_config.json",
        r#"{"tokenizer_class": "CLIPTokenizer"}"#,
        "CLIPTokenizer",
    );
    fails_after("tokenizer_config.json", r#"{"eos_token": "#, "tokenizer_config.json");
    for key in ["fast_tokenizer_files", "sanitize_control_tokens"] {
        assert_fails(Tokenizer::open(byte_folder(json!({key: true}))), key);
    }
    let listed = json!({"added_tokens_decoder": {"first": {"content": "<x>"}}});
    assert_fails(Tokenizer::open(byte_folder(listed)), "bad added token");
}
