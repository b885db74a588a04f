//! The text of replies.

use ortq_runtime::{GenerationSettings, StopReason};
use ortq_testing::{END_OF_TURN, VOCABULARY};
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::support::{amend, open, reply};
use crate::table::{Form, Table};

/// A model that follows each token with the one that `next` gives for it, or with any if none.
fn model(size: usize, next: &[(u32, u32)]) -> TempDir {
    let zeros = vec![vec![0.0; size]; size];
    let mut last = zeros.clone();
    for &(token, follower) in next {
        last[token as usize][follower as usize] = 9.0;
    }
    Table { last, seen: zeros }.write(Form::Concat)
}

/// SentencePiece strips a text's first space, and decodes a run of byte tokens as one.
fn sentencepiece(next: &[(u32, u32)]) -> TempDir {
    let names = ["▁", "▁a", "b", "<0xC3>", "<0xA9>", "<0x0A>", "<s>"];
    let pieces = model(8, next);
    let vocab: Map<_, _> =
        names.iter().zip(0..).map(|(name, id)| (name.to_string(), json!(id))).collect();
    let steps = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]);
    let changes = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": steps},
    });
    amend(pieces.path().join("tokenizer.json"), changes);
    amend(
        pieces.path().join("tokenizer_config.json"),
        json!({"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}),
    );
    pieces
}

#[test]
fn streamed_pieces_join_to_the_text_of_all_tokens_at_once() {
    for folder in [model(VOCABULARY, &[]), sentencepiece(&[])] {
        let mut generator = open(folder);
        generator.set_continues_text(true);
        for seed in 0..60 {
            let settings = GenerationSettings {
                do_sample: true,
                seed,
                top_k: 0,
                max_new_tokens: 24,
                ignore_eos: true,
                ..Default::default()
            };
            let reply = reply(&mut generator, &[1], &settings);
            let decode = |ids: &[u32]| generator.tokenizer().as_ref().decode_all(ids).unwrap();
            let all = [&[1], &reply.token_ids[..]].concat();
            assert_eq!(decode(&[1]) + &reply.text, decode(&all), "{all:?}");
        }
    }
}

#[test]
fn a_continuation_keeps_its_first_space_and_an_answer_has_none() {
    let mut generator = open(sentencepiece(&[(1, 1), (2, 1), (4, 1), (6, 1)]));
    let settings = GenerationSettings { max_new_tokens: 2, ..Default::default() };
    // After "b", after "bé", and after BOS alone.
    let cases: [(&[u32], _, _); 4] = [
        (&[2], true, " a a"),
        (&[2, 3, 4], true, " a a"),
        (&[6], true, "a a"),
        (&[2], false, "a a"),
    ];
    for (prompt, continues, text) in cases {
        generator.set_continues_text(continues);
        assert_eq!(reply(&mut generator, prompt, &settings).text, text, "{prompt:?}");
        assert_eq!(generator.generate_batch(&[prompt.to_vec()], &settings).unwrap()[0].text, text);
    }
}

#[test]
fn special_tokens_show_in_a_reply_and_match_stop_strings() {
    let (a, b, start) = (97, 98, 257);
    let folder = model(VOCABULARY, &[(0, a), (a, start), (start, b), (b, END_OF_TURN)]);
    let mut generator = open(folder);
    for num_beams in [1, 2] {
        let mut settings = GenerationSettings {
            num_beams,
            max_new_tokens: 6,
            stop_tokens: vec![END_OF_TURN],
            ..Default::default()
        };
        let whole = reply(&mut generator, &[0], &settings);
        assert_eq!((&*whole.text, whole.stop_reason), ("a<|im_start|>b", StopReason::StopToken));
        settings.stop_strings = vec!["<|im_start|>".into()];
        let cut = reply(&mut generator, &[0], &settings);
        assert_eq!((&*cut.text, cut.stop_reason), ("a", StopReason::StopString));
        assert_eq!(cut.token_ids, [a, start]);
    }
}
