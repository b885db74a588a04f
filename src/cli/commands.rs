//! The subcommands. Each file has a clap `Args` and a `run(Args, &Terminal) -> Result<Status>`.

mod bench;
mod completions;
mod doctor;
mod encode;
mod generate;
mod loading;
mod output_guard;
mod prompts;
mod rows;
mod serve;
mod speculation;
mod tokenize;
mod values;

#[cfg(feature = "full")]
mod bundle;
#[cfg(feature = "full")]
mod cache;
#[cfg(feature = "full")]
mod calibrate;
#[cfg(feature = "full")]
mod compare;
#[cfg(feature = "full")]
mod export;
#[cfg(feature = "full")]
mod flags;
#[cfg(feature = "full")]
mod quantize;
#[cfg(feature = "full")]
mod run;
#[cfg(feature = "full")]
mod schema;

use anyhow::Result;
use clap::Subcommand;

use crate::Status;
use crate::cli::terminal::Terminal;

#[derive(Subcommand)]
pub enum Command {
    #[cfg(feature = "full")]
    #[command(flatten)]
    Full(Box<Full>),
    /// Generate a reply to a prompt
    Generate(Box<generate::Args>),
    /// Serve models over OpenAI's HTTP API
    Serve(Box<serve::Args>),
    /// Turn texts into vectors, with an embedding model
    Embed(encode::EmbedArgs),
    /// Score texts against a query, with a reranker
    Rerank(encode::RerankArgs),
    /// Label texts or their tokens, with a classifier
    Classify(encode::ClassifyArgs),
    /// Find the answer to a question in texts, with a question-answering model
    Answer(encode::AnswerArgs),
    /// Show the text and the token ids that a model would read for a prompt
    Tokenize(tokenize::Args),
    /// Time models in turns: loading, prompts, decoding and memory
    Bench(bench::Args),
    /// Find what is wrong with a model from any tool, why, and what to do
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
    #[command(hide = true)]
    BenchRound(bench::RoundArgs),
}

/// What the edge build leaves out.
#[cfg(feature = "full")]
#[derive(Subcommand)]
pub enum Full {
    /// Run every stage, for every job in a job file
    Run(run::Args),
    /// Write a model as a float ONNX folder
    Export(export::Args),
    /// Collect a model's per-channel statistics, for `quantize --stats`
    Calibrate(calibrate::Args),
    /// Quantize one model, and check the result against the float model
    Quantize(quantize::Args),
    /// Measure how far quantized models are from their float model, and how they run
    Compare(compare::Args),
    /// Make a folder that runs a model with no network, Python or Rust
    Bundle(bundle::Args),
    /// List or clear the results of stages that jobs have cached
    Cache(cache::Args),
    /// Print the JSON Schema of job files, for editors
    Schema,
}

impl Command {
    /// `definition` gives the whole command line, for completions.
    pub fn run(self, terminal: &Terminal, definition: fn() -> clap::Command) -> Result<Status> {
        match self {
            #[cfg(feature = "full")]
            Self::Full(command) => command.run(terminal),
            Self::Generate(args) => generate::run(&args, terminal),
            Self::Serve(args) => serve::run(&args, terminal),
            Self::Embed(args) => encode::embed(&args, terminal),
            Self::Rerank(args) => encode::rerank(&args, terminal),
            Self::Classify(args) => encode::classify(&args, terminal),
            Self::Answer(args) => encode::answer(&args, terminal),
            Self::Tokenize(args) => tokenize::run(&args, terminal),
            Self::Bench(args) => bench::run(args, terminal),
            Self::Doctor(args) => doctor::run(args, terminal),
            Self::Completions(args) => completions::run(&args, definition()),
            Self::BenchRound(args) => bench::run_round(args, terminal),
        }
    }
}

#[cfg(feature = "full")]
impl Full {
    fn run(self, terminal: &Terminal) -> Result<Status> {
        if matches!(self, Self::Run(_) | Self::Calibrate(_) | Self::Quantize(_)) {
            crate::cli::heap::reuse_large_blocks();
        }
        match self {
            Self::Run(args) => run::run(args, terminal),
            Self::Export(args) => export::run(args, terminal),
            Self::Calibrate(args) => calibrate::run(args, terminal),
            Self::Quantize(args) => quantize::run(args, terminal),
            Self::Compare(args) => compare::run(args, terminal),
            Self::Bundle(args) => bundle::run(args, terminal),
            Self::Cache(args) => cache::run(args, terminal),
            Self::Schema => schema::run(),
        }
    }
}
