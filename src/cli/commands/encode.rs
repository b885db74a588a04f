//! `ortq embed`, `rerank`, `classify` and `answer`: texts in, a result for each out, a chunk at a time.

mod npy;
mod output;
mod spans;
mod texts;

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::builder::RangedU64ValueParser;
use serde_json::{Value, json};

use self::output::{Column, Output};
use self::texts::{Row, TextArgs};
use super::loading::LoadingArgs;
use crate::cli::console;
use crate::cli::terminal::Terminal;
use crate::{
    Aggregation, Classified, EncodeOptions, Encoder, EncoderTask, Error, Runnable, RuntimeError,
    Status, Text, Truncation,
};

/// More than this many cut texts are only counted.
const TRUNCATIONS_NAMED: usize = 5;

#[derive(clap::Args)]
pub struct EmbedArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// Scale each vector to a length of 1, whether or not the model does
    #[arg(long)]
    normalize: bool,
    /// Keep only the first N channels, for a model trained for that
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    dimensions: Option<usize>,
}

#[derive(clap::Args)]
pub struct RerankArgs {
    /// What the texts are scored against. A JSON row may give its own, as "query"
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    query: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
pub struct ClassifyArgs {
    /// How a token classifier's labels become entities: simple, first, average or max, as in transformers
    #[arg(long, value_name = "STRATEGY", default_value = "simple")]
    aggregation: Aggregation,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
pub struct AnswerArgs {
    /// What is asked of each text. A row may give its own, as "question" beside "context"
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    question: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
pub struct CommonArgs {
    /// A folder, an .onnx file or a Hub id
    model: String,
    /// Write to this file: a NumPy array if it ends in .npy, and else as to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Put the model's prompt of this name, such as `query`, before each text
    #[arg(long, value_name = "NAME", conflicts_with = "prefix")]
    prompt_name: Option<String>,
    /// Put this before each text, in place of the model's default prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prefix: Option<String>,
    /// Cut texts to this many tokens [default: the model's limit]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    max_tokens: Option<usize>,
    #[command(flatten)]
    loading: LoadingArgs,
    #[command(flatten)]
    texts: TextArgs,
}

fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

/// One chunk's results.
#[derive(Default)]
struct ChunkResults {
    columns: Vec<Column>,
    /// What `--json` gives once, for all texts.
    shared: Option<(&'static str, Value)>,
    truncated: Vec<Truncation>,
}

pub fn embed(args: &EmbedArgs, terminal: &Terminal) -> Result<Status> {
    stream(&args.common, terminal, |encoder, rows, options| {
        let mut options = options.clone();
        (options.normalize, options.dimensions) = (args.normalize, args.dimensions);
        if let Some(row) = rows.iter().find(|row| row.text.second.is_some()) {
            anyhow::bail!(
                "{} is a pair, and an embedder takes one text; choose it with --column",
                row.origin
            );
        }
        let texts: Vec<_> = rows.iter().map(|row| &row.text.first).collect();
        let embedded = encoder.embed_with(&texts, &options)?;
        let vectors = embedded.vectors.rows().into_iter().map(|row| row.to_vec());
        let columns = vec![Column::vectors("embedding", "embeddings", vectors)];
        Ok(ChunkResults { columns, truncated: embedded.truncated, ..ChunkResults::default() })
    })
}

pub fn rerank(args: &RerankArgs, terminal: &Terminal) -> Result<Status> {
    stream(&args.common, terminal, |encoder, rows, options| {
        let scored = encoder.score(&build_pairs(rows, "query", args.query.as_deref())?, options)?;
        let columns = vec![Column::scalars("score", "scores", scored.scores)];
        Ok(ChunkResults { columns, truncated: scored.truncated, ..ChunkResults::default() })
    })
}

/// Each row as a pair: its own, or `shared_text` from the flag named `flag_name` with its one text.
fn build_pairs(
    rows: &[Row],
    flag_name: &str,
    shared_text: Option<&str>,
) -> Result<Vec<Text>, Error> {
    let to_pair = |Row { text, origin, .. }: &Row| match (&text.second, shared_text) {
        (Some(_), _) => Ok(text.clone()),
        (None, Some(shared_text)) => Ok(Text::pair(shared_text, &text.first)),
        (None, None) => {
            Err(Error::usage(format!("{origin} has no {flag_name}: give --{flag_name} TEXT")))
        }
    };
    rows.iter().map(to_pair).collect()
}

pub fn classify(args: &ClassifyArgs, terminal: &Terminal) -> Result<Status> {
    stream(&args.common, terminal, |encoder, rows, options| {
        let mut options = options.clone();
        options.aggregation = args.aggregation;
        let texts: Vec<_> = rows.iter().map(|row| row.text.clone()).collect();
        let by_token = encoder.task() == EncoderTask::TokenClassification;
        if let Some(row) = rows.iter().find(|row| by_token && row.text.second.is_some()) {
            anyhow::bail!("{} is a pair, and a token classifier takes one text", row.origin);
        }
        let Classified { classes, labels, values, tokens, entities, truncated, .. } =
            encoder.classify(&texts, &options)?;
        let columns = if by_token {
            spans::build_token_columns(&texts, &tokens, &entities)
        } else if !values.is_empty() {
            vec![Column::vectors("values", "values", values.into_iter())]
        } else {
            let names =
                Column::json("label", "labels", labels.iter().map(|label| json!(label.name)));
            let probabilities = labels.into_iter().map(|label| label.probabilities);
            vec![names, Column::vectors("probabilities", "probabilities", probabilities)]
        };
        Ok(ChunkResults { columns, shared: Some(("classes", json!(classes))), truncated })
    })
}

pub fn answer(args: &AnswerArgs, terminal: &Terminal) -> Result<Status> {
    stream(&args.common, terminal, |encoder, rows, options| {
        let pairs = build_pairs(rows, "question", args.question.as_deref())?;
        let answered = encoder.answer(&pairs, options)?;
        let columns = spans::build_answer_columns(&pairs, &answered.answers);
        Ok(ChunkResults { columns, truncated: answered.truncated, ..ChunkResults::default() })
    })
}

fn stream(
    args: &CommonArgs,
    terminal: &Terminal,
    answer: impl Fn(&mut Encoder, &[Row], &EncodeOptions) -> Result<ChunkResults>,
) -> Result<Status> {
    let mut reader = args.texts.open()?;
    let model = Runnable::find(&args.model, &terminal.context)?;
    if let Some(path) = &args.output {
        super::output_guard::check_output_file(path, args.texts.input.as_deref(), &model)?;
    }
    let mut output = Output::new(args.output.as_deref(), terminal.json)?;
    let mut encoder = args.loading.encoder(&model, terminal)?;
    let mut options = EncodeOptions::default();
    let named = args.prompt_name.as_ref().map(|name| encoder.framer().prompt(name)).transpose();
    named.map_err(|error| Error::usage(error.to_string()))?;
    (options.prompt_name, options.prompt) = (args.prompt_name.clone(), args.prefix.clone());
    options.max_tokens = args.max_tokens;

    let mut cut = 0;
    while let Some(rows) = reader.next_chunk()? {
        let ChunkResults { columns, shared, truncated } =
            answer(&mut encoder, &rows, &options).map_err(|error| explained(error, &rows))?;
        for truncation @ Truncation { index, kept, .. } in &truncated {
            cut += 1;
            if cut <= TRUNCATIONS_NAMED {
                let (origin, whole) = (&rows[*index].origin, truncation.describe_length());
                console::note(&format!("warning: {origin} was cut from {whole} to {kept}"));
            }
        }
        output.write(&rows, columns, shared, &truncated)?;
    }
    if cut > TRUNCATIONS_NAMED {
        console::note(&format!("warning: {cut} of {} texts were cut in all", output.count()));
    }
    ensure!(output.count() > 0, "{} holds no text", reader.name());
    output.finish().context("cannot write the results")?;
    Ok(Status::Good)
}

/// The library counts within a chunk, and does not know a setting for a flag.
fn explained(error: anyhow::Error, rows: &[Row]) -> anyhow::Error {
    match error.downcast_ref() {
        Some(RuntimeError::NonFiniteOutput { text }) => {
            let origin = &rows[text - 1].origin;
            anyhow::anyhow!(
                "the model gave NaN or infinity for {origin}; `ortq doctor` looks for the cause"
            )
        }
        Some(RuntimeError::Setting { name, requirement }) => {
            Error::usage(format!("--{} must be {requirement}", name.replace('_', "-"))).into()
        }
        _ => error,
    }
}
