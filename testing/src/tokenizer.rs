//! A byte-level tokenizer without merges, so that a token's id is its byte.

use serde_json::{Map, Value, json};

/// The id of `<|endoftext|>`, which is also the BOS and padding token.
pub const END_OF_TEXT: u32 = 256;
/// The id of `<|im_end|>`, with which the chat template ends each turn.
pub const END_OF_TURN: u32 = 258;
/// How many tokens there are: the 256 bytes and three special ones.
pub const VOCABULARY: usize = 259;

const SPECIAL: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 upwards.
fn spellings() -> impl Iterator<Item = char> {
    let mut stand_ins = '\u{100}'..;
    (0..=u8::MAX).map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => stand_ins.next().unwrap(),
    })
}

pub(crate) fn definition() -> Value {
    let tokens = spellings().map(String::from).chain(SPECIAL.map(String::from));
    let vocabulary: Map<_, _> = tokens.zip((0..).map(|id| json!(id))).collect();
    let special = |(content, id): (&&str, u32)| json!({"id": id, "content": content, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0",
        "added_tokens": SPECIAL.iter().zip(END_OF_TEXT..).map(special).collect::<Vec<_>>(),
        "normalizer": null,
        "pre_tokenizer": bytes,
        "post_processor": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}

pub(crate) fn config(chat_template: bool) -> Value {
    let [end_of_text, _, end_of_turn] = SPECIAL;
    let mut config = json!({
        "tokenizer_class": "GPT2Tokenizer",
        "bos_token": end_of_text,
        "eos_token": end_of_turn,
        "pad_token": end_of_text,
    });
    if chat_template {
        config["chat_template"] = json!(TEMPLATE);
    }
    config
}
