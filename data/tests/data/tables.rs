//! Quotes, headers and columns: each is read rightly, or the choice is named.

use ortq_data::Selector;

use super::{Desk, read};

/// As `"\t".join(cells)` writes it.
fn unquoted_tsv(rows: &[impl AsRef<str>]) -> String {
    let lines = rows.iter().enumerate().map(|(id, row)| format!("{id}\t{}\n", row.as_ref()));
    format!("id\ttext\n{}", lines.collect::<String>())
}

#[test]
fn literal_quotes_in_a_tsv_stay_in_their_rows() {
    let desk = Desk::new();
    // The first stray quote comes early or late, and the next after a few rows or thousands.
    for (count, first, step) in [(400, 0, 10), (9000, 8000, 7), (5000, 3, 4000), (9, 8, 9)] {
        let row = |n: usize| match n >= first && (n - first).is_multiple_of(step) {
            true => format!("\"A {n} inch pipe"),
            false => format!("Row {n} is plain"),
        };
        let rows: Vec<_> = (0..count).map(row).collect();
        assert!(desk.read("a.tsv", unquoted_tsv(&rows)) == rows, "{count} rows");
    }
    let rows = ["\"Go,\" she said.", "\"So it begins", "and goes on", "to 12\"", "a \"\" b"];
    assert_eq!(desk.read("a.tsv", unquoted_tsv(&rows)), rows);
    let rows = ["One, two", "\"Three, four", "five"];
    assert_eq!(desk.read("a.tsv", format!("text\n{}", rows.join("\n"))), rows);
}

/// Python's `csv.writer` gave the first file.
#[test]
fn a_tsv_with_quoted_cells_is_read_as_quoted_and_a_doubt_is_named() {
    let desk = Desk::new();
    let quoted = "id\ttext\r\n0\t\"\"\"Go,\"\" she said.\"\r\n1\t\"a\tb\nc\"\r\n";
    assert_eq!(desk.read("a.tsv", quoted), ["\"Go,\" she said.", "a\tb\nc"]);
    let (rows, warning) = desk.warned("a.tsv", unquoted_tsv(&["one", "\"two", "three\""]));
    assert_eq!(rows, ["one", "two\n2\tthree"]);
    assert!(warning.contains("the quote on line 3 joins several lines"), "{warning}");
}

#[test]
fn stray_quotes_that_would_merge_the_rows_of_a_csv_are_an_error() {
    let message = Desk::new().error("a.csv", "id,text\n0,ok\n1,\"A pipe\n2,b\n3,\"A tube\n");
    assert!(message.contains("line 3: a quote is opened that closes inside a cell on line 5"));
}

#[test]
fn a_label_in_a_row_of_data_is_not_taken_for_the_header() {
    let desk = Desk::new();
    for content in [
        "id,review,kind\n1,Good,mail\n2,Bad,text\n3,Fair,mail\n",
        ",review\n0,code\n1,Good\n",
        "review;kind\nGood;chat\nBad;chat\n",
        "Reviews of May\nreview,kind\nIt broke on the first day.,question\nGood,praise\n",
    ] {
        let message = desk.error("a.csv", content);
        assert!(message.contains("\"review\"") && message.contains("name the one"), "{message}");
    }
    assert_eq!(desk.read("a.csv", ",text\n0,code\n1,two\n"), ["code", "two"]);
    let named = read(&desk.file("a.csv", "id,kind\n1,kind\n"), Selector::Column("kind")).unwrap();
    assert_eq!(named.texts, ["kind"]);
}

#[test]
fn row_with_a_column_name_below_a_possible_header_is_an_error() {
    let directory = Desk::new();
    for content in [
        "review,kind\nGood,text\nBad,mail\n",
        "review\nGood\ntext\nBad\n",
        "What did you think of it?;kind\nGood;text\nBad;mail\n",
        "id,review\n1,Good;text\n2,Bad\n",
    ] {
        let message = directory.error("a.csv", content);
        assert!(message.contains("the header could be"), "{message}");
    }
    let path = directory.file("a.csv", "review,kind\nGood,text\nBad,mail\n");
    assert_eq!(read(&path, Selector::Column("review")).unwrap().texts, ["Good", "Bad"]);
}

#[test]
fn table_is_detected_in_a_file_with_any_extension() {
    assert_eq!(Desk::new().read("a.txt", "id\ttext\n1\tone\n2\ttwo\n"), ["one", "two"]);
}

#[test]
fn a_header_that_is_in_doubt_is_named() {
    let desk = Desk::new();
    for (content, expected, said) in [
        ("Text\nid,text\n1,one\n", &["one"][..], r#"took "id", "text" as the header"#),
        ("Content;\nid;text\n1;one\n", &["one"], r#"took "id", "text" as the header"#),
        ("Exported,2024-05-01\nid,text\n1,one\n", &["one"], "skipped 1 row(s) above it"),
        ("review\nGood\n", &["Good"], r#"took "review" as the header"#),
        ("It rains.\nIt pours.\n", &["It rains.", "It pours."], r#"took "It rains." as text"#),
        ("text,text\none,two\n", &["two"], r#"several columns are named "text""#),
    ] {
        let (rows, warning) = desk.warned("a.csv", content);
        assert_eq!(rows, expected);
        assert!(warning.contains(said), "{warning}");
    }
}

#[test]
fn a_column_or_list_that_is_passed_over_is_named() {
    let desk = Desk::new();
    for (name, content, said) in [
        ("a.csv", "code,description\nA1,A long pipe\n", r#""code", but "description" holds more"#),
        ("a.jsonl", r#"{"text": "A1", "content": "A long pipe"}"#, r#""text", but "content""#),
        ("a.jsonl", r#"{"question": "A1", "body": "A long pipe"}"#, r#""question", but "body""#),
        (
            "a.json",
            r#"{"test": [{"text": "A1"}], "train": [{"text": "B"}]}"#,
            r#"not those under "train""#,
        ),
    ] {
        let (rows, warning) = desk.warned(name, content);
        assert!(rows == ["A1"] && warning.contains(said), "{rows:?}, {warning}");
    }
    let named = desk.file("a.csv", "code,description\nA1,A long pipe\n");
    assert!(read(&named, Selector::Column("code")).unwrap().warnings.is_empty());
}
