//! `ortq tokenize`: what a model would read, without loading it.

use anyhow::{Context as _, Result};

use super::prompts::{Encoded, Prompt, PromptArgs};
use crate::cli::terminal::Terminal;
use crate::{Runnable, Status, Tokenizer};

#[derive(clap::Args)]
pub struct Args {
    /// A Hub id, a folder with a tokenizer, or an .onnx file in one
    model: String,
    #[command(flatten)]
    prompt: PromptArgs,
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Status> {
    let prompts = args.prompt.read(false)?;
    let tokenizer = Tokenizer::open(Runnable::find_folder(&args.model, &terminal.context)?)?;
    let encode = |prompt: &Prompt| {
        args.prompt.encode(prompt, &tokenizer, false).with_context(|| prompt.origin.clone())
    };
    let encoded = prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    // Quoted, since a space or a line break at either end changes the ids.
    let show = |Encoded { token_ids, text }: &Encoded| format!("{text:?}\n{token_ids:?}\n");
    let shown = encoded.iter().map(show).collect::<Vec<_>>().join("\n");
    if args.prompt.is_list() {
        terminal.print(&encoded, &shown)?;
    } else {
        terminal.print(&encoded[0], &shown)?;
    }
    Ok(Status::Good)
}
