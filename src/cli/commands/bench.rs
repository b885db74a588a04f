//! `ortq bench`: models timed in turns, so that a change in the machine's load falls on all alike.

use std::path::PathBuf;

use anyhow::Result;
use clap::value_parser;

use super::speculation::SpeculationArgs;
use crate::cli::terminal::Terminal;
use crate::{Bench, Provider, Round, Status, Workload};

#[derive(clap::Args)]
pub struct Args {
    /// Folders, .onnx files or Hub ids
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// How often each model is timed, each time in a new process
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    workload: WorkloadArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
}

#[derive(clap::Args)]
struct WorkloadArgs {
    /// Tokens in the prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=1 << 20))]
    prompt_tokens: u32,
    /// Tokens to decode after it
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(1..=1 << 20))]
    new_tokens: u32,
    /// Tokens to decode with no KV cache; 0 skips that
    #[arg(long, value_name = "N", default_value_t = 2)]
    uncached_tokens: u32,
    /// Texts in an encoder's batch
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    texts: u16,
    /// Tokens in each of those texts
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(4..))]
    text_tokens: u16,
    /// Tokens in the one query that an encoder's latency is taken with
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(4..))]
    query_tokens: u16,
    /// Where to run: cpu or cuda
    #[arg(long, value_name = "NAME", default_value_t)]
    provider: Provider,
    /// Run quantized MatMuls on ONNX Runtime's kernels, as other clients do, and not on ortq's
    #[arg(long)]
    stock_kernels: bool,
}

#[derive(clap::Args)]
pub struct RoundArgs {
    graph: PathBuf,
    #[command(flatten)]
    workload: WorkloadArgs,
}

impl From<WorkloadArgs> for Workload {
    fn from(args: WorkloadArgs) -> Self {
        let mut workload = Self::default();
        workload.prompt_tokens = args.prompt_tokens as usize;
        workload.new_tokens = args.new_tokens as usize;
        workload.uncached_tokens = args.uncached_tokens as usize;
        workload.encoder.texts = args.texts.into();
        workload.encoder.text_tokens = args.text_tokens.into();
        workload.encoder.query_tokens = args.query_tokens.into();
        workload.provider = args.provider;
        workload.stock_kernels = args.stock_kernels;
        workload
    }
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let mut bench = Bench::new(args.models);
    (bench.rounds, bench.workload) = (args.rounds, args.workload.into());
    bench.speculation = args.speculation.request();
    terminal.show(&bench.run(&terminal.context)?)?;
    Ok(Status::Good)
}

/// What the library starts this program for, once for each timing.
pub fn run_round(args: RoundArgs, terminal: &Terminal) -> Result<Status> {
    let round = Round::measure(&args.graph, &args.workload.into(), &terminal.context)?;
    terminal.print(&round, serde_json::json!(round))?;
    Ok(Status::Good)
}
