use std::io::Write;
use std::sync::Arc;

use flate2::write::GzEncoder;
use ortq_data::Selector;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::{Desk, read};

const ROWS: [&str; 3] = ["Café, \"noir\"", "two\nlines", "日本語"];
const JSON_LINES: &str =
    "{\"text\": \"Café, \\\"noir\\\"\"}\n{\"text\": \"two\\nlines\"}\n{\"text\": \"日本語\"}\n";
const CSV: &str = "id,text\n1,\"Café, \"\"noir\"\"\"\n2,\"two\nlines\"\n3,日本語\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Each column is its values, and for a nested one their repetition levels.
fn parquet(schema: &str, columns: &[(&[&str], Option<&[i16]>)], codec: Compression) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(codec).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for (values, repetition) in columns {
        let values: Vec<_> = values.iter().map(|value| ByteArray::from(*value)).collect();
        let definition = repetition.map(|levels| vec![1; levels.len()]);
        let mut column = group.next_column().unwrap().unwrap();
        let typed = column.typed::<ByteArrayType>();
        typed.write_batch(&values, definition.as_deref(), *repetition).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

fn text_parquet(codec: Compression) -> Vec<u8> {
    parquet("message m { required binary text (UTF8); }", &[(&ROWS, None)], codec)
}

#[test]
fn every_format_gives_the_same_rows() {
    let desk = Desk::new();
    let list = format!("[\n{}\n]", JSON_LINES.trim().replace('\n', ",\n"));
    let files = [
        ("a.jsonl", JSON_LINES.to_owned()),
        ("lines.json", JSON_LINES.to_owned()),
        ("no-extension", JSON_LINES.to_owned()),
        ("list.json", list.clone()),
        ("list.jsonl", list.clone()),
        ("wrapped.json", format!("{{\"version\": 1, \"data\": {list}}}")),
        ("strings.json", serde_json::to_string(&ROWS).unwrap()),
        ("a.CSV", CSV.to_owned()),
        ("padded.csv", CSV.replace("3,日本語", "3, 日本語 \0")),
        ("a.tsv", "text\tid\nCafé, \"noir\"\t1\n\"two\nlines\"\t2\n日本語\t3".to_owned()),
        (
            "sheet.csv",
            "sep=;\nMy rows;\n;\nId; Text \n1;Café, \"noir\"\n;\n2;\"two\nlines\"\n3;日本語;;"
                .to_owned(),
        ),
    ];
    for (name, content) in files {
        assert_eq!(desk.read(name, &content), ROWS, "{name}");
        assert_eq!(desk.read(&format!("{name}.gz"), gzip(content.as_bytes())), ROWS, "{name}.gz");
    }
}

#[test]
fn parquet_is_read_in_every_common_codec_and_with_unmarked_strings() {
    let desk = Desk::new();
    for codec in [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::GZIP(Default::default()),
        Compression::ZSTD(Default::default()),
        Compression::BROTLI(Default::default()),
        Compression::LZ4_RAW,
    ] {
        assert_eq!(desk.read("a.parquet", text_parquet(codec)), ROWS, "{codec:?}");
    }
    let unmarked = "message m { required binary text; }";
    assert_eq!(desk.read("b", parquet(unmarked, &[(&ROWS, None)], Compression::SNAPPY)), ROWS);
}

#[test]
fn encodings_line_ends_and_blank_rows_change_nothing() {
    let desk = Desk::new();
    for (name, content) in [("a.jsonl", JSON_LINES), ("a.csv", CSV), ("a.txt", "één\ntwee\n")] {
        let expected = desk.read(name, content);
        let marked = format!("\u{FEFF}{content}");
        let variants: [Vec<u8>; 8] = [
            marked.clone().into(),
            content.replace('\n', "\r\n").into(),
            content.replace('\n', "\r").into(),
            format!("{content}\n  \n\n").into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            content.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            content.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for (index, variant) in variants.iter().enumerate() {
            assert_eq!(desk.read(name, variant), expected, "{name}, variant {index}");
        }
    }
    let blanks = format!("{{\"text\": \"\"}}\n\n{JSON_LINES}{{\"text\": null}}\n{{}}");
    assert_eq!(desk.read("blanks.jsonl", blanks), ROWS);
}

#[test]
fn every_form_of_chat_gives_the_same_messages() {
    let desk = Desk::new();
    let expected = ["[system]Be brief[user]Add\n\n2 2[assistant]4"];
    for row in [
        r#"{"system": "Be brief", "instruction": "Add", "input": "2 2", "output": "4"}"#,
        r#"{"messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": [{"type": "text", "text": "Add\n\n2 2"}]}, {"role": "assistant", "content": "4"}]}"#,
        r#"{"system": "Be brief", "conversations": [{"from": "human", "value": "Add\n\n2 2"}, {"from": "gpt", "value": "4"}]}"#,
    ] {
        assert_eq!(desk.read("a.jsonl", row), expected, "{row}");
    }
    let nested = "message m { required group messages (LIST) { repeated group list { required group \
                  element { required binary role (UTF8); required binary content (UTF8); } } } }";
    let levels = Some(&[0, 1, 1][..]);
    let columns = [
        (&["system", "user", "assistant"][..], levels),
        (&["Be brief", "Add\n\n2 2", "4"][..], levels),
    ];
    assert_eq!(desk.read("a.parquet", parquet(nested, &columns, Compression::SNAPPY)), expected);
    assert_eq!(desk.read("a.csv", "instruction,input\nSing,"), ["[user]Sing"]);
}

#[test]
fn a_named_column_is_read_and_a_missing_one_lists_the_others() {
    let desk = Desk::new();
    for (name, content) in
        [("a.csv", "title,review\nT,Good"), ("a.jsonl", r#"{"title": "T", "review": "Good"}"#)]
    {
        assert!(desk.error(name, content).contains(r#""title", "review": name the one"#));
        let named = |column| read(&desk.file(name, content), Selector::Column(column));
        assert_eq!(named("review").unwrap().texts, ["Good"]);
        let message = named("body").unwrap_err().to_string();
        assert!(message.contains(r#"no column "body" among "title", "review""#), "{message}");
    }
}

#[test]
fn a_folder_gives_its_data_files_and_warns_of_the_rest() {
    let desk = Desk::new();
    desk.file("set/deep/a.jsonl", JSON_LINES);
    desk.file("set/b.txt", "plain");
    desk.file("set/README.md", "about this set");
    desk.file("set/.hidden", "secret");
    let folder = desk.file("set/logo.png", b"\x89PNG\0\0\0\0").with_file_name("");
    let found = read(&folder, Selector::Recognized).unwrap();
    assert_eq!(found.texts, ["plain", ROWS[0], ROWS[1], ROWS[2]]);
    assert!(found.warnings[0].contains("logo.png"));
}

#[test]
fn a_bad_file_is_one_line_with_its_place_and_cause() {
    let desk = Desk::new();
    let (zipped, table) = (gzip(JSON_LINES.as_bytes()), text_parquet(Compression::SNAPPY));
    let cases: [(&str, &[u8], &str); 12] = [
        ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"text\": \"b", "line 3: the JSON is cut off"),
        ("a.jsonl", b"{\"text\": \"a\"}\n{'text': 1}", "line 2: not valid JSON"),
        ("a.json", b"[\n{\"text\": \"a\"},\n{\"text\": 7}\n]", "line 3: the text is neither"),
        ("a.json", b"[{\"text\": \"a\"}, {\"id\": 7}]", "row 2: no text"),
        ("a.jsonl", b"{\"messages\": [{\"content\": \"a\"}]}", "line 1: message 1 has no \"role\""),
        ("a.csv", b"id,text\n1,a\n2,b, c\n", "line 3: 3 fields where the header has 2"),
        ("a.csv", b"id,text\n1,\"a\n2,b\n", "line 2: a quote is opened and never closed"),
        ("a.txt", b"one\ncaf\xE9 two\n", "line 2 is not valid UTF-8"),
        ("a.txt", b"one\ncaf\xC3", "line 2 is not valid UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.jsonl.gz", &zipped[..zipped.len() - 12], "cut off"),
        ("a.parquet", &table[..table.len() - 12], "cut off"),
    ];
    for (name, content, expected) in cases {
        let message = desk.error(name, content);
        assert!(message.contains(expected), "{message}");
    }
    let missing = read("no-such-file.txt".as_ref(), Selector::Recognized).unwrap_err().to_string();
    assert!(missing.starts_with("no-such-file.txt: "), "{missing}");
}

#[test]
fn a_damaged_file_gives_rows_or_one_line() {
    let desk = Desk::new();
    let files = [
        ("a.jsonl", JSON_LINES.as_bytes().to_vec()),
        ("a.json", JSON_LINES.as_bytes().to_vec()),
        ("a.csv", CSV.as_bytes().to_vec()),
        ("a.parquet", text_parquet(Compression::UNCOMPRESSED)),
    ];
    let config = Config { cases: 120, failure_persistence: None, ..Config::default() };
    let seeded = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let damage = (0..files.len(), any::<prop::sample::Index>(), any::<u8>());
    let checked = TestRunner::new_with_rng(config, seeded).run(&damage, |(file, at, byte)| {
        let (name, mut content) = files[file].clone();
        *at.get_mut(&mut content) = byte;
        match read(&desk.file(name, content), Selector::Recognized) {
            Ok(found) => prop_assert!(found.texts.iter().all(|text| !text.is_empty())),
            Err(error) => prop_assert_eq!(error.to_string().lines().count(), 1),
        }
        Ok(())
    });
    checked.unwrap();
}

#[test]
fn parquet_with_any_byte_damaged_gives_rows_or_an_error() {
    let (desk, whole) = (Desk::new(), text_parquet(Compression::UNCOMPRESSED));
    let damaged = (0..whole.len()).flat_map(|at| [(at, 0), (at, whole[at] ^ 1)]);
    let errors = damaged.filter_map(|(at, byte)| {
        let mut content = whole.clone();
        content[at] = byte;
        read(&desk.file("a.parquet", content), Selector::Recognized).err()
    });
    let messages: Vec<_> = errors.map(|error| error.to_string()).collect();
    // One kind of damage is found before the library would panic, and the other after it has.
    for cause in ["must not be negative", "the Parquet file is damaged"] {
        assert!(messages.iter().any(|message| message.contains(cause)), "{cause}");
    }
}

#[test]
fn a_parquet_column_that_is_passed_over_is_named_if_it_holds_more_text() {
    let schema = "message m { required binary code (UTF8); required binary review (UTF8); }";
    let columns = [(&["A1", "B2", "C3"][..], None), (&ROWS[..], None)];
    let (rows, warning) =
        Desk::new().warned("a.parquet", parquet(schema, &columns, Compression::SNAPPY));
    assert_eq!(rows, ["A1", "B2", "C3"]);
    assert!(warning.contains(r#"read the column "code", but "review" holds more"#), "{warning}");
}

#[test]
fn lists_of_strings_are_lines_at_any_depth() {
    let desk = Desk::new();
    let nested = desk.read("a.jsonl", r#"{"text": [[["first", "second"], null], ["third"]]}"#);
    assert_eq!(nested, ["first\nsecond\nthird"]);
    assert!(desk.error("b.jsonl", r#"{"text": [["first", 2]]}"#).contains("neither text"));
}

#[test]
fn characters_and_line_ends_survive_the_edges_of_buffers() {
    let desk = Desk::new();
    // Eleven bytes in UTF-8, so that the edges fall at every offset in it.
    let text = "é日🦀\r\n".repeat(70_000);
    let expected = [text.replace('\r', "").trim_end().to_owned()];
    assert!(desk.read("a.txt", &text) == expected);
    let wide = format!("\u{FEFF}{text}");
    let wide: Vec<_> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(desk.read("a.txt", wide) == expected);
}

#[test]
fn an_endless_row_is_refused_and_a_long_file_of_short_rows_is_not() {
    let desk = Desk::new();
    let filler = "x".repeat(33 << 20);
    for (name, start) in [("r.jsonl", "{\"text\": \""), ("r.csv", "text\n\"")] {
        assert!(desk.error(name, format!("{start}{filler}")).contains("longer than 32 MB"));
    }
    let row = format!("{{\"text\": \"hi\", \"other\": \"{}\"}}\n", &filler[..1 << 20]);
    assert_eq!(desk.warned("many.jsonl", row.repeat(33)).0, ["hi"; 33]);
}

#[test]
fn a_parquet_row_has_the_limit_of_any_other() {
    let long = "a".repeat((32 << 20) + 1);
    let file = parquet(
        "message m { required binary text (UTF8); }",
        &[(&["short", &long], None)],
        Compression::SNAPPY,
    );
    let desk = Desk::new();
    let error = read(&desk.file("a.parquet", file), Selector::Recognized).unwrap_err().to_string();
    assert!(error.contains("row 2") && error.contains("longer than 32 MB"), "{error}");
}
