//! YAML as plain values. serde-saphyr applies anchors and merges, refuses duplicate keys, and
//! bounds nesting and the expansion of aliases.

use std::io::Read;

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};
use serde_saphyr::{Options, UserMessageFormatter};

use crate::stack::on_large_stack;

/// All the text in a document, with its aliases expanded.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
const MAX_VALUES: usize = 250_000;
const MAX_DEPTH: usize = 128;

pub fn decode(bytes: &[u8]) -> Result<String, String> {
    // YAML 1.2, section 5.2: with no byte order mark, the first character's zero byte tells UTF-16.
    let unmarked = match bytes {
        [1..=127, 0, ..] => Some(UTF_16LE),
        [0, 1..=127, ..] => Some(UTF_16BE),
        _ => None,
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    let mut decoder = decoder.encoding(unmarked).utf8_passthru(true).strip_bom(true).build(bytes);
    let mut text = Vec::new();
    decoder.read_to_end(&mut text).map_err(|error| error.to_string())?;
    String::from_utf8(text).map_err(|error| {
        let before = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        let line = 1 + before.filter(|&&byte| byte == b'\n').count();
        format!("line {line} is not UTF-8; save the file as UTF-8")
    })
}

/// Scalars mean what they do in YAML 1.2's core schema, so `no` and `1_000` are text.
pub fn options() -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_total_scalar_bytes: MAX_EXPANDED_BYTES,
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            enforce_alias_anchor_ratio: false,
        },
        strict_booleans: true,
        allow_numeric_underscores: false,
        leading_zero_numbers_as_strings: true,
        lowercase_radix_prefixes_only: true,
        ignore_binary_tag_for_string: true,
        null_as_string: true,
        // So that `!text` is a value of the wrong type, and is not dropped.
        local_tags_as_maps: true,
        with_snippet: false,
    }
}

pub fn parse(text: &str) -> Result<Value, String> {
    on_large_stack(|| parse_leniently(text)).map_err(|error| error.to_string())?
}

/// Version 1 job files may also hold two things that YAML forbids: a comment with no space before
/// it, and a merge key in quotes.
fn parse_leniently(text: &str) -> Result<Value, String> {
    let (mut text, mut parsed_bytes) = (text.to_owned(), 0);
    loop {
        let error = match serde_saphyr::from_str_with_options(&text, options()) {
            Ok(value) => return Ok(with_quoted_merges(value)),
            Err(error) => error,
        };
        let message = error.render_with_formatter(&UserMessageFormatter);
        if error.budget_breach().is_some() || message.starts_with("recursion limit") {
            return Err(format!(
                "it is over the limit of {MAX_DEPTH} nested levels or, with aliases expanded, of {MAX_VALUES} values or {} MB of text",
                MAX_EXPANDED_BYTES >> 20
            ));
        }
        let at =
            error.location().and_then(|at| text.char_indices().nth(at.span().offset() as usize));
        parsed_bytes += text.len();
        match at {
            Some((at, '#'))
                if message.starts_with("comments must be") && parsed_bytes < MAX_EXPANDED_BYTES =>
            {
                text.insert(at, ' ')
            }
            _ => {
                let line = error
                    .location()
                    .and_then(|at| text.lines().nth(at.line().checked_sub(1)? as usize));
                let remedy = remedy(line.unwrap_or_default(), &message);
                return Err(remedy.map_or(message.clone(), |remedy| format!("{message}; {remedy}")));
            }
        }
    }
}

fn with_quoted_merges(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(with_quoted_merges).collect(),
        Value::Object(map) => {
            let mut map: Map<_, _> =
                map.into_iter().map(|(key, inner)| (key, with_quoted_merges(inner))).collect();
            let merged =
                map.shift_remove("<<").map(|one| one.as_array().cloned().unwrap_or(vec![one]));
            for (key, inner) in merged.iter().flatten().filter_map(Value::as_object).flatten() {
                map.entry(key).or_insert_with(|| inner.clone());
            }
            map.into()
        }
        scalar => scalar,
    }
}

/// For the slips that job files invite.
fn remedy(line: &str, message: &str) -> Option<&'static str> {
    if line.trim_start_matches(' ').starts_with('\t') {
        Some("indent with spaces, not tabs")
    } else if line.starts_with("```") {
        Some("remove the ``` lines")
    } else if message.contains("unknown value") {
        Some("put a pattern that starts with * in quotes")
    } else {
        None
    }
}

pub fn write(value: &Value) -> anyhow::Result<String> {
    // Folding would break a checksum's line in two.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    Ok(serde_saphyr::to_string_with_options(value, options)?)
}
