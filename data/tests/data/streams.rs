//! `stream_rows`: format detection for pipes, and the rule for unread columns.

use std::io::Cursor;

use ortq_data::{Format, Place, RowSource, StreamOptions, WholeRow, stream_rows};

/// Returns the `text` of each row of a pipe, and the warnings.
fn read_pipe(content: &str, format: Option<Format>) -> Result<(Vec<String>, Vec<String>), String> {
    let source = RowSource::Reader("stdin", Box::new(Cursor::new(content.to_owned())));
    let options = StreamOptions { main_columns: &["text"], format, keeps_blank_lines: true };
    let parse = |row: WholeRow, _: Place| {
        row.read_text_or_blank(&["text"])?.ok_or_else(|| row.describe_missing_column(&["text"]))
    };
    let mut texts = Vec::new();
    let emit = |text| {
        texts.push(text);
        true
    };
    let warnings = stream_rows(source, options, parse, emit).map_err(|error| error.to_string())?;
    Ok((texts, warnings))
}

#[test]
fn piped_rows_are_detected_in_every_format_with_every_line_end() {
    let expected = ["one, two", "", "text"];
    for content in [
        "one, two\n\ntext\n",
        "{\"text\": \"one, two\"}\n{\"text\": \"\"}\n\n{\"Text\": \"text\"}",
        "[\"one, two\", \"\", \"text\"]\n",
        "[\n  {\"text\": \"one, two\"},\n  \"\",\n  \"text\"\n]\n",
        "id,text\n1,\"one, two\"\n2,\n,\n3,text\n",
        "Reviews\n\nID;TEXT\n1;one, two\n2;\n3;text\n",
        "text\tid\none, two\t1\n\t2\ntext\t3\n",
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let content = content.replace('\n', line_end);
            assert_eq!(read_pipe(&content, None).unwrap().0, expected, "{content:?}");
        }
    }
    let (texts, warnings) =
        read_pipe("text\n\"one, two\"\n\"\"\ntext\n", Some(Format::Csv)).unwrap();
    assert_eq!(texts, expected);
    assert_eq!(warnings, ["stdin: 1 row(s) have an empty text, the first on line 3"]);
}

#[test]
fn first_row_longer_than_the_read_buffer_is_detected_as_json() {
    let text = "word ".repeat(30_000);
    let (texts, _) = read_pipe(&format!("{{\"text\": \"{text}\"}}\n\"b\"\n"), None).unwrap();
    assert!(texts == [text, "b".to_owned()]);
}

#[test]
fn prose_with_delimiters_or_brackets_is_read_as_lines() {
    for content in
        ["Well, yes\nNo, never", "[1] See below\n[2] And above", "{name} is here", "text", "[x\ny"]
    {
        let (texts, _) = read_pipe(content, None).unwrap();
        assert_eq!(texts.join("\n"), content);
    }
}

#[test]
fn ambiguous_input_is_an_error_that_names_the_cause() {
    for (content, expected) in [
        ("text\none\n", "could be a table's header or a text"),
        ("[\"a\", \"b\"]\n", "one pair or two texts"),
        ("id,review\n1,Good\n", "found \"id\", \"review\""),
        ("{\"body\": \"a\"}\n", "found \"body\""),
        ("{\"text\": \"a\",}\n", "line 1: not valid JSON"),
        ("{\"text\": null}\n", "\"text\" is null"),
        ("```json\n{\"text\": \"a\"}\n```\n", "code fence"),
        ("# Reviews\n{\"text\": \"a\"}\n", "line 1: not valid JSON"),
        ("text,text\na,b\n", "several columns"),
    ] {
        let message = read_pipe(content, None).unwrap_err();
        assert!(message.contains(expected), "{message}");
        assert_eq!(read_pipe(content, Some(Format::Lines)).unwrap().0.join("\n"), content.trim());
    }
}

#[test]
fn unread_column_is_refused_reported_or_inert() {
    let read_with = |cells: &str| read_pipe(&format!("{{\"text\": \"one two\", {cells}}}"), None);
    assert!(read_with("\"Context\": \"three\"").unwrap_err().contains("column \"Context\""));
    let (_, warnings) = read_with("\"title\": \"Three\"").unwrap();
    assert!(warnings.len() == 1 && warnings[0].contains("\"title\""), "{warnings:?}");
    for cells in
        ["\"doc_id\": \"a7\"", "\"stars\": \"4.5\"", "\"context\": \"\"", "\"query\": \"two\""]
    {
        assert_eq!(read_with(cells), Ok((vec!["one two".to_owned()], Vec::new())), "{cells}");
    }
}
