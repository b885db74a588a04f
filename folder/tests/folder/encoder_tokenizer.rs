//! Offsets, truncation and bounded tokenization.

use ortq_folder::{EncoderConfig, EncoderTokenizer, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::folder_of;
use crate::text_support::byte_folder;

/// A byte-level tokenizer that has tokens for `a` and ` a`.
fn write_tokenizer(post_processor: Value, config: Value) -> TempDir {
    let vocabulary = json!({"<s>": 0, "</s>": 1, "a": 2, "Ġ": 3, "Ġa": 4, "b": 5});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": ["Ġ a"]});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let saved = json!({"model": model, "pre_tokenizer": bytes, "post_processor": post_processor});
    folder_of(&[("tokenizer.json", saved), ("tokenizer_config.json", config)])
}

fn open_tokenizer(directory: &TempDir) -> EncoderTokenizer {
    EncoderTokenizer::open(directory, &EncoderConfig::read(directory).unwrap()).unwrap()
}

#[test]
fn offsets_are_trimmed_once_by_every_post_processor() {
    let roberta = json!({"type": "RobertaProcessing", "sep": ["</s>", 1], "cls": ["<s>", 0], "trim_offsets": true, "add_prefix_space": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let bert = json!({"type": "BertProcessing", "sep": ["</s>", 1], "cls": ["<s>", 0]});
    let (trimmed, untrimmed) = (["a", "a", "b"], ["a", " a", "b"]);
    for (post_processor, config, expected) in [
        (roberta, json!({}), trimmed),
        (bytes.clone(), json!({}), trimmed),
        (json!({"type": "Sequence", "processors": [bytes, bert]}), json!({}), trimmed),
        (bert, json!({}), untrimmed),
        (Value::Null, json!({"tokenizer_class": "RobertaTokenizer"}), trimmed),
        (
            Value::Null,
            json!({"tokenizer_class": "RobertaTokenizer", "trim_offsets": false}),
            untrimmed,
        ),
    ] {
        let (tokenizer, text) =
            (open_tokenizer(&write_tokenizer(post_processor.clone(), config)), "a ab");
        let tokens = tokenizer.tokenize_text(text, 16).unwrap();
        let spans = tokenizer.frame_tokens(&tokens, Some(&tokens), 16).unwrap().spans;
        let actual: Vec<_> = spans.into_iter().flatten().map(|span| &text[span]).collect();
        assert_eq!(actual, expected.repeat(2), "{post_processor}");
    }
}

#[test]
fn a_pair_is_truncated_as_the_tokenizers_library_does_it() {
    let directory = write_tokenizer(Value::Null, json!({}));
    let tokenizer = open_tokenizer(&directory);
    let mut reference =
        tokenizers::Tokenizer::from_file(directory.path().join("tokenizer.json")).unwrap();
    for max_length in [6, 7] {
        reference
            .with_truncation(Some(tokenizers::TruncationParams {
                max_length,
                ..Default::default()
            }))
            .unwrap();
        for counts in (0..100).map(|index| (index / 10, index % 10)) {
            let texts = ["a".repeat(counts.0), "b".repeat(counts.1)];
            let expected = reference.encode((&*texts[0], &*texts[1]), true).unwrap();
            let [first, second] =
                texts.map(|text| tokenizer.tokenize_text(&text, max_length).unwrap());
            let actual = tokenizer.frame_tokens(&first, Some(&second), max_length).unwrap();
            assert_eq!(actual.ids, expected.get_ids(), "{counts:?} in {max_length}");
        }
    }
}

#[test]
fn left_truncation_reads_only_the_end_of_a_huge_text() {
    let tokenizer =
        open_tokenizer(&write_tokenizer(Value::Null, json!({"truncation_side": "left"})));
    let text = " a".repeat(1_000_000) + "b";
    let framed =
        tokenizer.frame_tokens(&tokenizer.tokenize_text(&text, 2).unwrap(), None, 2).unwrap();
    assert_eq!((framed.ids, &framed.spans[1]), (vec![4, 5], &Some(text.len() - 1..text.len())));
    assert!(framed.unread_bytes > text.len() - 20_000);
}

#[test]
fn a_word_that_spans_several_chunks_is_one_unknown_token() {
    for side in ["right", "left"] {
        let config = json!({"tokenizer_class": "BertTokenizer", "truncation_side": side});
        let directory = folder_of(&[("tokenizer_config.json", config)]);
        std::fs::write(directory.path().join("vocab.txt"), "[UNK]\n[CLS]\n[SEP]\na\n##a\n")
            .unwrap();
        let tokenizer = open_tokenizer(&directory);
        // The first length leaves a part that would by itself be a known word.
        for length in [(16 << 10) + 20, 100_000] {
            let tokens =
                tokenizer.tokenize_text(&format!("a {} a", "a".repeat(length)), 8).unwrap();
            let framed = tokenizer.frame_tokens(&tokens, None, 8).unwrap();
            assert_eq!(framed.ids, [1, 3, 0, 3, 2], "{length} from the {side}");
            assert_eq!(framed.spans[2], Some(2..2 + length));
        }
    }
}

#[test]
fn only_a_text_over_the_limit_is_said_to_exceed_it() {
    // Each byte is a token.
    let tokenizer = Tokenizer::open(byte_folder(json!({}))).unwrap();
    assert!(tokenizer.exceeds_token_limit(&"a ".repeat(5_000_000), 512).unwrap());
    assert!(!tokenizer.exceeds_token_limit(&"a ".repeat(50_000), 100_000).unwrap());
    // The tokenizer has no token for `z`.
    assert!(!tokenizer.exceeds_token_limit(&"z".repeat(100_000), 512).unwrap());
}
