//! `ortq compare`: quantized models, made by any tool, beside their float model.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};

use super::flags::TaskFlags;
use super::values::kl_limit;
use crate::cli::terminal::Terminal;
use crate::{Compare, Provider, Source, Status, one_line};

#[derive(clap::Args)]
pub struct Args {
    /// The float model: a folder, an .onnx file or a Hub id
    float: String,
    /// The models to compare with it
    #[arg(required = true)]
    quantized: Vec<String>,
    /// Text to score: a file, a folder, a glob, a Hub data set or `builtin`. Repeatable
    #[arg(long, value_name = "SRC", default_value = "builtin")]
    data: Vec<Source>,
    /// The column to read from tables
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// Windows to score from each source
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    windows: usize,
    /// Tokens in a window, of which the second half is scored. At most 32768, or 4096 if a model has no KV cache
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = RangedU64ValueParser::<usize>::new().range(2..))]
    window_tokens: usize,
    /// A prompt to answer, in place of the built-in ones. Repeatable
    #[arg(short, long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    prompt: Vec<String>,
    /// The longest reply; 0 skips the replies
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_new_tokens: usize,
    /// Skip the measurement of speed and memory
    #[arg(long)]
    no_speed: bool,
    /// Exit with 3 if a model's KL, or an encoder's error, is over this
    #[arg(long, visible_alias = "max-error", value_name = "X", value_parser = kl_limit)]
    max_kl: Option<f64>,
    #[command(flatten)]
    task: TaskFlags,
    /// Where the quantized models run: cpu or cuda. The float model is scored on the CPU
    #[arg(long, value_name = "NAME", default_value_t)]
    provider: Provider,
    /// The folder for report.html and report.json
    #[arg(short, long, value_name = "DIR", default_value = "comparison")]
    output: PathBuf,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let mut compare = Compare::new(args.float, args.quantized);
    compare.data = args.data;
    compare.column = args.column;
    compare.windows = args.windows;
    compare.window_tokens = args.window_tokens;
    compare.prompts = args.prompt;
    compare.max_new_tokens = args.max_new_tokens;
    compare.speed = !args.no_speed;
    compare.max_kl = args.max_kl;
    compare.provider = args.provider;
    (compare.task, compare.max_task_drop) = (args.task.task, args.task.max_task_drop);
    let report = compare.run(&args.output, &terminal.context)?;
    let page = one_line(&args.output.join("report.html").to_string_lossy());
    terminal.print(&report, format_args!("{report}Wrote {page}."))?;
    Ok(Status::of_gate(report.passed))
}
