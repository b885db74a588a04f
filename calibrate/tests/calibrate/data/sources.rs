use ortq_calibrate::{CalibrationSettings, DataError, GateText, Source, draw, scoring_windows};
use serde_json::json;

use super::{Desk, GATE, settings};

fn rows(word: &str, count: usize) -> String {
    (0..count).map(|row| format!("{{\"text\": \"{word} {row}\"}}\n")).collect()
}

#[test]
fn sources_mix_by_weight_and_fill_in_for_one_that_runs_out() {
    let desk = Desk::new();
    let counts = |pears: usize| {
        let data = json!([
            {"path": desk.file("a.jsonl", rows("apple", 300))},
            {"path": desk.file("p.jsonl", rows("pear", pears)), "weight": 3},
        ]);
        let mix = json!({"data": data, "samples": 40, "top_up": false});
        let texts = desk.read_with(&serde_json::from_value(mix).unwrap());
        ["apple", "pear"].map(|word| texts.iter().filter(|text| text.contains(word)).count())
    };
    assert_eq!(counts(300), [10, 30]);
    assert_eq!(counts(4), [36, 4]);
}

#[test]
fn a_template_joins_columns_in_every_table_format() {
    let desk = Desk::new();
    let template = Some("Q: {ask}\nA: {{ Reply }} ({stars})".to_owned());
    let files = [
        ("t.jsonl", "{\"ask\": \"Why?\", \"reply\": \"So.\", \"stars\": 4}\n"),
        ("t.csv", "Survey of May\nask;reply;stars\nWhy?;So.;4\n;;\n"),
    ];
    for (name, content) in files {
        let path = desk.file(name, content);
        let filled = CalibrationSettings { template: template.clone(), ..settings(&path) };
        assert_eq!(desk.read_with(&filled), ["Q: Why?\nA: So. (4)"]);

        let wrong = CalibrationSettings { template: Some("{ask} {vote}".into()), ..filled };
        assert!(desk.draw(&wrong).unwrap_err().to_string().contains("no column \"vote\""));
    }
}

#[test]
fn a_source_reads_back_as_it_was_written_and_nonsense_is_refused() {
    let parse = serde_json::from_value::<Source>;
    for written in [
        json!("builtin"),
        json!("hf:a/b::test"),
        json!({"dataset": "a/b", "config": "c", "weight": 2.0, "column": "q"}),
        json!({"path": "builtin", "weight": 0.5}),
    ] {
        assert_eq!(json!(parse(written.clone()).unwrap()), written);
    }
    for nonsense in [
        json!("hf:"),
        json!({"weight": 1}),
        json!({"path": "a", "split": "train"}),
        json!({"path": "a", "weight": 0}),
        json!({"path": "a", "template": "no cell"}),
        json!({"path": "a", "template": "{a}", "column": "a"}),
    ] {
        assert!(parse(nonsense.clone()).is_err(), "{nonsense}");
    }
}

#[test]
fn a_source_without_text_is_an_error() {
    let desk = Desk::new();
    for (name, content) in
        [("a.txt", ""), ("a.jsonl", "\n{\"text\": \" \"}\n"), ("a.csv", "id,text\n")]
    {
        let error = desk.draw(&settings(desk.file(name, content))).unwrap_err();
        assert!(matches!(&error, DataError::Empty(source) if source.ends_with(name)), "{error}");
    }
}

#[test]
fn a_readers_error_keeps_its_kind() {
    let desk = Desk::new();
    let error = |name, content| desk.draw(&settings(desk.file(name, content))).unwrap_err();
    assert!(matches!(error("a.jsonl", "{\"text\": 7}"), DataError::Row { .. }));
    assert!(matches!(error("a.pdf", "%PDF-1.7"), DataError::Unsupported { .. }));
    let nothing = Source::path(desk.folder.path().join("*.csv"));
    assert!(matches!(nothing.files(), Err(DataError::File { .. })));
}

#[test]
fn a_column_or_template_that_meets_plain_text_is_never_ignored_in_silence() {
    let desk = Desk::new();
    let (text, table) =
        (desk.file("a.txt", "body\none line"), desk.file("a.csv", "id,body\n1,two"));
    let parse = |value| serde_json::from_value::<CalibrationSettings>(value).unwrap();
    for refused in [
        json!({"data": text, "column": "body"}),
        json!({"data": [text, "builtin"], "template": "Say {body}"}),
        json!({"data": [{"path": text, "column": "body"}, table], "column": "body"}),
    ] {
        let settings = parse(refused);
        let scored = scoring_windows(&settings, &desk.tokenizer).unwrap_err();
        for message in [desk.draw(&settings).unwrap_err(), scored].map(|error| error.to_string()) {
            assert!(message.contains("a.txt: plain text") && message.contains("body"), "{message}");
        }
    }
    let mixed = desk.draw(&parse(json!({"data": [text, table], "column": "body"}))).unwrap();
    assert!(mixed.warnings[0].contains(r#"a.txt: the column "body" does not apply"#));

    let gate = GateText { data: &[Source::path(text)], ..GATE };
    let drawn =
        draw(&parse(json!({"data": table, "column": "body"})), gate, &desk.tokenizer).unwrap();
    assert_eq!(desk.texts(&drawn.gate[0].windows), ["body\none line"]);
}
