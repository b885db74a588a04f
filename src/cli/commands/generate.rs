//! `ortq generate`: replies to one prompt, to many, or turn by turn.

mod chat;
mod constraint;
mod decoding;
mod printing;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};

use super::loading::LoadingArgs;
use super::prompts::{Encoded, Prompt, PromptArgs};
use super::speculation::SpeculationArgs;
use crate::cli::interrupt::Deferral;
use crate::cli::terminal::Terminal;
use constraint::ConstraintArgs;
use decoding::DecodingArgs;
use printing::Printed;

use crate::{
    Error, GenerationSettings, Generator, Runnable, RuntimeError, Status, StopReason, one_line,
};

#[derive(clap::Args)]
pub struct Args {
    /// A Hub id, a folder (safetensors or ONNX) or an .onnx file
    model: String,
    #[command(flatten)]
    loading: LoadingArgs,
    /// How many of several prompts are decoded together
    #[arg(long, value_name = "N", default_value = "8")]
    batch_size: NonZeroUsize,
    /// Write the time of every kernel to PREFIX_DATE.json, as a Chrome trace
    #[arg(long, value_name = "PREFIX")]
    profile: Option<PathBuf>,
    /// Take turns with the model, a line of stdin each
    #[arg(long, conflicts_with_all = ["prompt", "prompts", "raw"])]
    chat: bool,
    #[command(flatten)]
    prompt: PromptArgs,
    #[command(flatten)]
    decoding: DecodingArgs,
    #[command(flatten)]
    constraint: ConstraintArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Status> {
    generate(args, terminal).map_err(|error| match error.downcast_ref() {
        Some(RuntimeError::NonFiniteLogits { .. }) => {
            anyhow!("{error:#}; `ortq doctor` traces such values to their node")
        }
        _ => error,
    })
}

fn generate(args: &Args, terminal: &Terminal) -> Result<Status> {
    args.decoding
        .over(&GenerationSettings::default())
        .validate()
        .map_err(|error| Error::usage(error.to_string()))?;
    let prompts = args.prompt.read(args.chat)?;
    let constraint = args.constraint.read()?;

    let context = &terminal.context;
    let model = Runnable::find(&args.model, context)?;
    let mut generator = args.loading.generator(&model, args.profile.clone(), terminal)?;
    generator
        .set_constraint(constraint.as_ref())
        .map_err(|error| Error::usage(error.to_string()))?;
    if args.prompt.raw {
        generator.set_continues_text(true);
    }
    let settings = args.decoding.over(generator.defaults());
    settings.validate().context("the model's generation_config.json")?;
    if let Some(speculation) = args.speculation.request() {
        if settings.num_beams > 1 || !settings.use_cache {
            return Err(Error::usage("speculative decoding needs one beam and the cache").into());
        }
        let options = args.loading.options(args.profile.clone(), terminal);
        speculation.start(&mut generator, &options, context)?;
    }
    terminal.progress.finish();
    if settings.use_cache && !generator.decoder_mut().has_cache() {
        terminal
            .progress
            .note("This graph has no KV cache, so each token reads the whole sequence again.");
    }

    if args.chat {
        chat::run(&mut generator, &args.prompt.conversation(&prompts[0]), &settings, terminal)?;
        return Ok(Status::Good);
    }
    let encode = |prompt: &Prompt| encode(&mut generator, &args.prompt, prompt);
    let ids = prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    let deferral = Deferral::new(generator.interrupt_flag());
    if args.prompt.is_list() {
        if args.speculation.request().is_some() && args.batch_size.get().min(ids.len()) > 1 {
            let note = "Prompts that are decoded together do not speculate; --batch-size 1 does.";
            terminal.progress.note(note);
        }
        reply_to_all(&mut generator, &prompts, &ids, args.batch_size.get(), &settings, terminal)?;
    } else {
        let printed =
            printing::stream(generator.generate(&ids[0], &settings)?, &settings, terminal)?;
        if terminal.json {
            terminal.print(&printed, "")?;
        }
    }
    deferral.honour();
    Ok(Status::Good)
}

/// Checks each prompt here, so that a bad one is named before any time is spent on the others.
fn encode(generator: &mut Generator, args: &PromptArgs, prompt: &Prompt) -> Result<Vec<u32>> {
    let checked = args.encode(prompt, generator.tokenizer(), true).and_then(
        |Encoded { token_ids: ids, .. }| match (ids.len(), generator.decoder_mut().context_length())
        {
            (0, _) => Err(RuntimeError::EmptyPrompt.into()),
            (tokens, Some(context)) if tokens >= context => {
                Err(RuntimeError::ContextExceeded { tokens, context }.into())
            }
            _ => Ok(ids),
        },
    );
    checked.with_context(|| prompt.origin.clone())
}

fn reply_to_all(
    generator: &mut Generator,
    prompts: &[Prompt],
    ids: &[Vec<u32>],
    batch_size: usize,
    settings: &GenerationSettings,
    terminal: &Terminal,
) -> Result<()> {
    let mut replies = Vec::new();
    for (prompts, ids) in prompts.chunks(batch_size).zip(ids.chunks(batch_size)) {
        let batch = generator
            .generate_batch(ids, settings)
            .with_context(|| format!("in the batch from {}", prompts[0].origin))?;
        let interrupted = batch.iter().any(|reply| reply.stop_reason == StopReason::Interrupted);
        for (prompt, reply) in prompts.iter().zip(batch) {
            if !terminal.json {
                let gap = if replies.is_empty() { "" } else { "\n" };
                printing::write(&format!("{gap}> {}\n{}\n", one_line(prompt.label()), reply.text))?;
            }
            let printed = Printed::new(reply, settings);
            printed.note(terminal, "");
            replies.push(printed);
        }
        if interrupted {
            break;
        }
    }
    if terminal.json { terminal.print(&replies, "") } else { Ok(()) }
}
