//! `ortq doctor`: what is wrong with a model, why, and what to do.

use anyhow::Result;

use super::values::kl_limit;
use crate::cli::terminal::Terminal;
use crate::{Doctor, Provider, Status};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, an .onnx file or a Hub id, quantized by any tool or not at all
    model: String,
    /// The float model: runs the quality gate against it, and tells who is to blame for loops
    #[arg(long, value_name = "FLOAT")]
    reference: Option<String>,
    /// A prompt whose reply should end, in place of the built-in ones. Repeatable
    #[arg(short, long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: Vec<String>,
    /// Send the prompts without the chat template
    #[arg(long)]
    raw: bool,
    /// The most KL, or error of an encoder, that passes [default: the gate's, for the model's precision]
    #[arg(long, visible_alias = "max-error", value_name = "X", value_parser = kl_limit)]
    max_kl: Option<f64>,
    /// Where to run: cpu or cuda
    #[arg(long, value_name = "NAME", default_value_t)]
    provider: Provider,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let mut doctor = Doctor::new(args.model);
    doctor.reference = args.reference;
    doctor.prompts = args.prompt;
    doctor.raw = args.raw;
    doctor.max_kl = args.max_kl;
    doctor.provider = args.provider;
    let report = doctor.run(&terminal.context)?;
    terminal.show(&report)?;
    Ok(Status::of_gate(report.healthy))
}
