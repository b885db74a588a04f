//! Results as JSON Lines, as one JSON object, or as a NumPy array.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::{Map, Value, json};

use super::npy::Npy;
use super::texts::Row;
use crate::{Error, Truncation};

/// One kind of result, for each text of a chunk.
pub struct Column {
    /// Its key in a line, and in the one object of `--json`.
    keys: [&'static str; 2],
    cells: Cells,
}

enum Cells {
    Scalars(Vec<f32>),
    Vectors(Vec<Vec<f32>>),
    Json(Vec<Value>),
}

impl Column {
    pub fn scalars(one: &'static str, all: &'static str, cells: Vec<f32>) -> Self {
        Self { keys: [one, all], cells: Cells::Scalars(cells) }
    }

    pub fn vectors(
        one: &'static str,
        all: &'static str,
        cells: impl Iterator<Item = Vec<f32>>,
    ) -> Self {
        Self { keys: [one, all], cells: Cells::Vectors(cells.collect()) }
    }

    pub fn json(one: &'static str, all: &'static str, cells: impl Iterator<Item = Value>) -> Self {
        Self { keys: [one, all], cells: Cells::Json(cells.collect()) }
    }

    fn cell(&self, index: usize) -> Value {
        match &self.cells {
            Cells::Scalars(cells) => number(cells[index]),
            Cells::Vectors(cells) => numbers(&cells[index]),
            Cells::Json(cells) => cells[index].clone(),
        }
    }
}

/// With a float32's own digits: widening it first would print twice as many.
pub fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

pub fn numbers(values: &[f32]) -> Value {
    values.iter().copied().map(number).collect()
}

enum Format {
    Lines(Box<dyn Write>),
    Whole(Box<dyn Write>, Map<String, Value>),
    Array(Npy),
}

pub struct Output {
    format: Format,
    count: usize,
    file: Option<Partial>,
}

/// A file that gets its name only once it is whole.
struct Partial {
    path: PathBuf,
    destination: PathBuf,
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Output {
    pub fn new(destination: Option<&Path>, as_one_value: bool) -> Result<Self> {
        let as_text = |sink: Box<dyn Write>| match as_one_value {
            true => Format::Whole(sink, Map::new()),
            false => Format::Lines(sink),
        };
        let Some(destination) = destination else {
            return Ok(Self {
                format: as_text(Box::new(BufWriter::new(io::stdout()))),
                count: 0,
                file: None,
            });
        };
        // A device or a pipe cannot be replaced.
        let is_special = destination.exists() && !destination.is_file();
        let path = if is_special {
            destination.to_owned()
        } else {
            destination.with_added_extension(format!("{}.partial", std::process::id()))
        };
        let file = File::create(&path)
            .with_context(|| format!("cannot write {}", destination.display()))?;
        let partial = (!is_special).then(|| Partial { path, destination: destination.to_owned() });
        let format =
            match destination.extension().is_some_and(|end| end.eq_ignore_ascii_case("npy")) {
                true => Format::Array(Npy::new(file)?),
                false => as_text(Box::new(BufWriter::new(file))),
            };
        Ok(Self { format, count: 0, file: partial })
    }

    /// The texts so far.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn write(
        &mut self,
        rows: &[Row],
        columns: Vec<Column>,
        shared: Option<(&str, Value)>,
        truncated: &[Truncation],
    ) -> Result<()> {
        let first = self.count;
        self.count += rows.len();
        match &mut self.format {
            Format::Lines(sink) => {
                for (index, row) in rows.iter().enumerate() {
                    let mut line = Map::from_iter([("index".to_owned(), json!(first + index))]);
                    line.extend(row.id.clone().map(|id| ("id".to_owned(), id)));
                    line.extend(
                        columns.iter().map(|one| (one.keys[0].to_owned(), one.cell(index))),
                    );
                    let cut = truncated.iter().find(|cut| cut.index == index);
                    line.extend(cut.map(|_| ("truncated".to_owned(), json!(true))));
                    writeln!(sink, "{}", Value::Object(line))?;
                }
                sink.flush()?;
            }
            Format::Whole(_, whole) => {
                let mut extend = |key: &str, cells: Vec<Value>| {
                    if let Value::Array(all) = whole.entry(key).or_insert(json!([])) {
                        all.extend(cells);
                    }
                };
                for column in &columns {
                    extend(
                        column.keys[1],
                        (0..rows.len()).map(|index| column.cell(index)).collect(),
                    );
                }
                extend("truncated", truncated.iter().map(|cut| json!(first + cut.index)).collect());
                whole.extend(shared.map(|(key, value)| (key.to_owned(), value)));
            }
            Format::Array(array) => match columns.last().map(|column| &column.cells) {
                Some(Cells::Scalars(cells)) => array.push_scalars(cells)?,
                Some(Cells::Vectors(cells)) => {
                    cells.iter().try_for_each(|row| array.push_row(row))?
                }
                _ => Err(Error::usage(
                    "tokens' labels and answers are no array; write them to a .jsonl file",
                ))?,
            },
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        match self.format {
            Format::Lines(sink) => drop(sink),
            Format::Whole(mut sink, whole) => {
                match writeln!(sink, "{}", Value::Object(whole)).and_then(|()| sink.flush()) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                    other => other?,
                }
            }
            Format::Array(array) => array.finish()?,
        }
        self.file.map_or(Ok(()), |file| fs::rename(&file.path, &file.destination))
    }
}
