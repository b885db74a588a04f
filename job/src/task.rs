//! A task file: the user's rows, read and checked before any model runs.

mod entities;
mod rows;

use std::path::Path;

use anyhow::{Result, bail};
use ortq_data::{Item, Origin, Place, Selector, Visitor, WholeRow};
use ortq_evaluate::task::{Row, check_encoder_rows, check_rows};
use ortq_runtime::{EncoderTask, Framer};

use crate::error::Error;
use crate::local_paths::LocalFolders;

const MOST_ROWS: usize = 100_000;

struct Reader {
    rows: Vec<Row>,
    folders: LocalFolders,
    is_plain_text: bool,
}

/// The rows of `file`, if they all suit the model in `folder`.
pub fn read(
    file: &Path,
    folder: &Path,
    task: Option<EncoderTask>,
) -> Result<(Vec<Row>, Vec<String>)> {
    let (rows, warnings) = read_rows(file)?;
    let checked = match task {
        Some(task) => check_encoder_rows(&Framer::open(folder, task)?, &rows),
        None => {
            let tokenizer = ortq_folder::Tokenizer::open(folder)?;
            check_rows(&tokenizer, ortq_runtime::context_length(folder)?, &rows)
        }
    };
    checked.map_err(|error| Error::usage(error.to_string()))?;
    Ok((rows, warnings))
}

pub fn check_limit(file: Option<&Path>, max_drop: Option<f64>) -> Result<(), &'static str> {
    match max_drop {
        Some(_) if file.is_none() => Err("needs a task file"),
        Some(drop) if !(0.0..1.0).contains(&drop) => {
            Err("must be a share of the rows from 0 to below 1, such as 0.02 for two points")
        }
        _ => Ok(()),
    }
}

fn read_rows(file: &Path) -> Result<(Vec<Row>, Vec<String>)> {
    let mut reader =
        Reader { rows: Vec::new(), folders: LocalFolders::of([file]), is_plain_text: false };
    let warnings = ortq_data::read(
        &Origin::Path(file.into()),
        Selector::Whole(&[&rows::INPUTS[..], &entities::WORD_COLUMNS].concat()),
        &mut reader,
    )
    .map_err(|error| Error::usage(error.to_string()))?;
    if reader.rows.is_empty() {
        let problem = if reader.is_plain_text { "is plain text" } else { "has no rows" };
        bail!(Error::usage(format!(
            "{} {problem}; a task is JSON Lines, JSON, CSV or Parquet, with rows such as \
             {{\"prompt\": \"2 + 2?\", \"contains\": \"4\"}}",
            file.display()
        )));
    }
    Ok((reader.rows, warnings))
}

impl Visitor for Reader {
    fn visit(&mut self, item: Item, _: Place) {
        self.is_plain_text |= matches!(item, Item::Text(_));
    }

    fn has_enough_text(&self) -> bool {
        self.is_plain_text
    }

    fn visit_whole(&mut self, row: WholeRow, place: Place) -> Result<(), String> {
        if self.rows.len() == MOST_ROWS {
            return Err(format!("a task may have at most {MOST_ROWS} rows"));
        }
        let mut place = place.to_string();
        self.folders.cut_from(&mut place);
        let (input, expected) = match entities::read_entity_row(row)? {
            Some(parts) => parts,
            None => (rows::input(row)?, rows::expected(row)?),
        };
        self.rows.push(Row::new(place, input, expected));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<String, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        let (rows, _) = read_rows(&folder.path().join(name)).map_err(|error| error.to_string())?;
        Ok(format!("{:?}", rows.iter().map(|row| (&row.input, &row.expected)).collect::<Vec<_>>()))
    }

    #[test]
    fn a_choice_reads_the_same_however_it_is_saved() {
        let clean =
            read("a.jsonl", r#"{"prompt": "Sky?", "choices": ["red", "blue"], "answer": 1}"#);
        assert!(clean.as_ref().unwrap().contains(r#"Choice(["red", "blue"], 1)"#));
        for (name, text) in [
            (
                "a.json",
                r#"[{"Question": "Sky?", "options": ["red", "blue"], "answer": "blue", "id": 7}]"#,
            ),
            (
                "a.json",
                r#"{"rows": [{"prompt": "Sky?", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"}]}"#,
            ),
            ("a.csv", "\u{feff}question;A;B;C;answer\r\nSky?;red;blue;;B\r\n;;;;\r\n"),
            ("a.csv", "prompt,choices,label\nSky?,\"['red', 'blue']\",1\n"),
        ] {
            assert_eq!(read(name, text), clean, "{text}");
        }
    }

    #[test]
    fn instruction_context_and_sentence_columns_reach_the_model() {
        for (row, expected) in [
            (
                r#""instruction": "I", "input": "X", "answer": "a""#,
                r#"first: "I\n\nX", second: None"#,
            ),
            (r#""instruction": "I", "context": "C", "answer": "a""#, r#"first: "I\n\nC""#),
            (r#""question": "Q", "sentence": "S", "label": 1"#, r#"first: "Q", second: Some("S")"#),
            (r#""premise": "P", "hypothesis": "H", "label": 1"#, r#""P", second: Some("H")"#),
            (
                r#""question": "Q", "context": "C", "A": "x", "B": "y", "answer": "A""#,
                r#""C\n\nQ""#,
            ),
            (
                r#""prompt": "C, Q", "context": "C", "question": "Q", "answer": "a""#,
                r#""C, Q", second: None"#,
            ),
            (r#""system": "S", "text": "T", "text_pair": "U", "label": 1"#, r#"String("T\nU")"#),
        ] {
            let actual = read("a.jsonl", &format!("{{{row}}}")).unwrap();
            assert!(actual.contains(expected), "{expected} is not in {actual}");
        }
    }

    #[test]
    fn list_of_answers_in_a_csv_cell_is_parsed() {
        let expected = read("a.jsonl", r#"{"prompt": "Cold?", "answer": ["Yes", "Yes."]}"#);
        assert_eq!(read("a.csv", "prompt,answer\nCold?,\"['Yes', 'Yes.']\"\n"), expected);
    }

    #[test]
    fn a_bad_row_is_named_with_its_cause() {
        for (name, text, words) in [
            (
                "a.jsonl",
                "{\"prompt\": \"a\", \"answer\": \"b\"}\n{\"prompt\": \"a\"}",
                "line 2: it needs one of",
            ),
            ("a.jsonl", r#"{"answer": "b"}"#, "needs a `prompt`"),
            ("a.jsonl", r#"{"prompt": "a", "choices": ["x", "y"], "answer": 2}"#, "counted from 0"),
            ("a.jsonl", r#"{"prompt": "a", "regex": "(a"}"#, "unclosed group"),
            ("a.jsonl", r#"{"prompt": "a", "tool_call": "f"}"#, "`tools`"),
            ("a.csv", "prompt,A,B,C,answer\n1+0?,1,2,3,1\n", "could mean"),
            ("a.txt", "What is 2 + 2?\n4\n", "is plain text"),
            ("a.jsonl", "", "has no rows"),
            (
                "a.jsonl",
                r#"{"messages": [{"role": "usr", "content": "a"}], "answer": "b"}"#,
                "role \"usr\"",
            ),
            (
                "a.jsonl",
                r#"{"messages": [{"role": "user", "content": "a"}], "context": "x", "answer": "b"}"#,
                "column \"context\"",
            ),
        ] {
            let message = read(name, text).unwrap_err();
            assert!(message.contains(words), "{words:?} is not in {message:?}");
        }
    }
}
