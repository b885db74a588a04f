//! The flags and the reader of every command that gives one result per input row.

use std::io;
use std::path::Path;

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ortq_data::{Format, Place, RowSource, StreamOptions, WholeRow};

use crate::cli::console;

/// The path that denotes stdin.
pub const STDIN_PATH: &str = "-";

#[derive(Clone, clap::Args)]
pub struct RowArgs {
    /// Read the text from this column, and ignore the others
    #[arg(long, value_name = "NAME", conflicts_with = "prompt")]
    column: Option<String>,
    /// The format of the rows [default: from the file's extension, or else its first lines]
    #[arg(
        long,
        value_name = "FORMAT",
        conflicts_with = "prompt",
        value_parser = PossibleValuesParser::new(Format::NAMES).try_map(|name| name.parse::<Format>())
    )]
    pub input_format: Option<Format>,
}

impl RowArgs {
    pub fn column(&self) -> Option<&str> {
        self.column.as_deref()
    }

    pub fn is_set(&self) -> bool {
        self.column.is_some() || self.input_format.is_some()
    }

    /// Calls [`ortq_data::stream_rows`]. `parse` also receives the row's location, for messages.
    pub fn stream_rows<T>(
        &self,
        path: &Path,
        main_columns: &[&str],
        keeps_blank_lines: bool,
        parse: impl Fn(WholeRow, String) -> Result<T, String>,
        emit: impl FnMut(T) -> bool,
    ) -> Result<Vec<String>> {
        let source = match path == STDIN_PATH {
            true => RowSource::Reader("stdin", Box::new(io::stdin())),
            false => RowSource::Path(path),
        };
        let column = self.column();
        let main_columns = if column.is_some() { column.as_slice() } else { main_columns };
        let options = StreamOptions { main_columns, format: self.input_format, keeps_blank_lines };
        let parse = |row: WholeRow, place: Place| parse(row, place.to_string());
        ortq_data::stream_rows(source, options, parse, emit).map_err(|error| match error {
            ortq_data::Error::Unsupported { .. } => anyhow!("{error}"),
            _ if path != STDIN_PATH && !path.exists() => anyhow!("cannot read {error}"),
            _ => anyhow!("{error} (--column and --input-format set how rows are read)"),
        })
    }
}

/// Reads the column that `--column` names.
pub fn read_selected_column(row: WholeRow, column: &str) -> Result<String, String> {
    row.ignore_unread_columns();
    row.read_text_or_blank(&[column])?.ok_or_else(|| row.describe_missing_column(&[column]))
}

pub fn get_source_name(path: &Path) -> String {
    if path == STDIN_PATH { "stdin".to_owned() } else { path.display().to_string() }
}

pub fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        console::note(&format!("warning: {warning}"));
    }
}
