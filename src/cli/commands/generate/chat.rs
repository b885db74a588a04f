//! Taking turns with the model. Each turn reads only what the cache lacks.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context as _, Result};

use super::printing::{self, Printed};
use crate::cli::interrupt::Deferral;
use crate::cli::terminal::Terminal;
use crate::{Chat, GenerationSettings, Generator, RuntimeError};

pub fn run(
    generator: &mut Generator,
    opening: &Chat,
    settings: &GenerationSettings,
    terminal: &Terminal,
) -> Result<()> {
    if !generator.tokenizer().has_chat_template() {
        return Err(RuntimeError::NoChatTemplate.into());
    }
    let interactive = io::stdin().is_terminal();
    if interactive {
        terminal
            .progress
            .note("/reset forgets the conversation, Ctrl-C ends a reply, Ctrl-D leaves.");
    }
    let (mut chat, mut replies) = (opening.clone(), Vec::new());
    while let Some(line) = read_line(interactive)? {
        if line.trim() == "/reset" {
            chat = opening.clone();
        } else if !line.trim().is_empty() {
            let deferral = interactive.then(|| Deferral::new(generator.interrupt_flag()));
            match turn(generator, &mut chat, &line, settings, terminal) {
                Ok(printed) => replies.push(printed),
                // A person keeps the conversation, and can shorten the turn or reset.
                Err(error) if interactive && error.is::<RuntimeError>() => {
                    terminal.progress.note(&format!("error: {error}"))
                }
                Err(error) => return Err(error),
            }
            drop(deferral);
        }
    }
    if terminal.json { terminal.print(&replies, "") } else { Ok(()) }
}

/// A turn that fails leaves `chat` as it was.
fn turn(
    generator: &mut Generator,
    chat: &mut Chat,
    text: &str,
    settings: &GenerationSettings,
    terminal: &Terminal,
) -> Result<Printed> {
    let mut longer = chat.clone();
    longer.push("user", text);
    generator.tokenizer().check_length(text)?;
    let prompt = generator.tokenizer().encode_chat(&longer)?;
    let printed = printing::stream(generator.resume(&prompt, settings)?, settings, terminal)?;
    longer.push("assistant", &printed.reply.text);
    *chat = longer;
    Ok(printed)
}

fn read_line(interactive: bool) -> Result<Option<String>> {
    if interactive {
        write!(io::stderr(), "> ")?;
    }
    io::stdin().lines().next().transpose().context("cannot read stdin")
}
