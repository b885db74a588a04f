//! Texts from flags, a file or stdin, a chunk at a time.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context as _, Result, bail, ensure};
use ortq_data::{Format, WholeRow};
use serde_json::Value;

use crate::cli::commands::rows::{self, RowArgs, STDIN_PATH};
use crate::{Error, Text};

/// Enough for texts of like length to meet in a batch, and little enough to hold.
const CHUNK_ROWS: usize = 1024;

const TEXT_COLUMNS: [&str; 8] =
    ["text", "passage", "document", "sentence", "prompt", "content", "positive", "context"];
const QUERY_COLUMNS: [&str; 3] = ["query", "question", "anchor"];
const PAIR_COLUMNS: [[&str; 2]; 5] = [
    ["sentence1", "sentence2"],
    ["text1", "text2"],
    ["text_a", "text_b"],
    ["question1", "question2"],
    ["premise", "hypothesis"],
];

#[derive(clap::Args)]
#[command(next_help_heading = "Texts (the rows of stdin if none is given)")]
pub struct TextArgs {
    /// A text; repeatable
    #[arg(
        short,
        long,
        alias = "text",
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "input"
    )]
    prompt: Vec<String>,
    /// A text on each line, or rows with "text" and any "text_pair" and "id" in JSON Lines, JSON, CSV or Parquet
    #[arg(short, long, visible_alias = "prompts", value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// The same as --input-format jsonl
    #[arg(long, conflicts_with_all = ["prompt", "input_format"])]
    jsonl: bool,
    #[command(flatten)]
    rows: RowArgs,
}

pub struct Row {
    pub text: Text,
    /// Where it came from, for messages.
    pub origin: String,
    /// The user's own key for it, which its result repeats.
    pub id: Option<Value>,
}

/// What the reader thread sends. `End` holds the warnings, or the error.
enum Event {
    Row(Row),
    End(Result<Vec<String>>),
}

pub struct Reader {
    name: String,
    /// The texts of `--prompt`.
    flag_rows: Vec<Row>,
    /// `None` after the end of the input.
    events: Option<Receiver<Event>>,
    /// Whether a read may wait for a writer.
    is_pipe: bool,
}

impl TextArgs {
    pub fn open(&self) -> Result<Reader> {
        let path = self.input.clone().unwrap_or_else(|| STDIN_PATH.into());
        let is_pipe = path == Path::new(STDIN_PATH) || !path.is_file();
        let build_row = |(number, text)| Row {
            text: Text::new(text),
            origin: format!("text {number}"),
            id: None,
        };
        let flag_rows: Vec<_> = (1..).zip(&self.prompt).map(build_row).collect();
        let name = rows::get_source_name(&path);
        let events = flag_rows.is_empty().then(|| self.spawn_reader(path)).transpose()?;
        Ok(Reader { name, flag_rows, events, is_pipe })
    }

    fn spawn_reader(&self, path: PathBuf) -> Result<Receiver<Event>> {
        if self.input.is_none() {
            let no_text = Error::usage("no text: give -p TEXT, --input FILE, or lines on stdin");
            ensure!(!io::stdin().is_terminal(), no_text);
        } else if path != Path::new(STDIN_PATH) {
            // Fail before the model is loaded.
            path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        }
        let mut row_args = self.rows.clone();
        row_args.input_format = row_args.input_format.or(self.jsonl.then_some(Format::JsonLines));
        let (sender, receiver) = mpsc::sync_channel(CHUNK_ROWS);
        let read_all = move || {
            let parse = |row: WholeRow, origin| parse_row(row, row_args.column(), origin);
            let emit = |row| sender.send(Event::Row(row)).is_ok();
            let result = row_args.stream_rows(&path, &list_main_columns(), true, parse, emit);
            // The receiver is gone if the command has already failed.
            let _ = sender.send(Event::End(result));
        };
        thread::Builder::new().spawn(read_all).context("cannot start the reader thread")?;
        Ok(receiver)
    }
}

impl Reader {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// From a pipe, a chunk ends with the rows at hand, so a program can ask and wait for its answer.
    /// A blank line of plain text is an empty text, so that results line up with lines.
    pub fn next_chunk(&mut self) -> Result<Option<Vec<Row>>> {
        let mut chunk = std::mem::take(&mut self.flag_rows);
        while let Some(events) = self.events.as_ref().filter(|_| chunk.len() < CHUNK_ROWS) {
            let may_wait = chunk.is_empty() || !self.is_pipe;
            match if may_wait { events.recv().ok() } else { events.try_recv().ok() } {
                Some(Event::Row(row)) => chunk.push(row),
                Some(Event::End(warnings)) => {
                    self.events = None;
                    rows::print_warnings(&warnings?);
                }
                None if may_wait => bail!("the reader of {} stopped unexpectedly", self.name),
                None => break,
            }
        }
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }
}

fn list_main_columns() -> Vec<&'static str> {
    [&TEXT_COLUMNS[..], &QUERY_COLUMNS, PAIR_COLUMNS.as_flattened()].concat()
}

fn parse_row(row: WholeRow, column: Option<&str>, origin: String) -> Result<Row, String> {
    let text = match column {
        Some(column) => Text::new(rows::read_selected_column(row, column)?),
        None => parse_text(row)?,
    };
    Ok(Row { text, origin, id: row.cell(&["id", "_id"]).cloned() })
}

fn parse_text(row: WholeRow) -> Result<Text, String> {
    if let Some([first, second]) = PAIR_COLUMNS.iter().find(|pair| row.has_cell(*pair)) {
        let read = |name: &str| {
            row.read_text_or_blank(&[name])?.ok_or_else(|| row.describe_missing_column(&[name]))
        };
        return Ok(Text::pair(read(first)?, read(second)?));
    }
    let (query, text) = (row.read_text(&QUERY_COLUMNS)?, row.read_text_or_blank(&TEXT_COLUMNS)?);
    let first = match (query, text) {
        (Some(query), Some(text)) => return Ok(Text::pair(query, text)),
        (None, Some(text)) => text,
        (_, None) => {
            row.refuse_columns(&["answer"], "could be a second text or a label: rename it")?;
            let missing = || row.describe_missing_column(&list_main_columns());
            row.read_text_or_blank(&QUERY_COLUMNS)?.ok_or_else(missing)?
        }
    };
    Ok(match row.read_text(&["text_pair"])? {
        Some(second) => Text::pair(first, second),
        None => Text::new(first),
    })
}
