//! The `ortq` command: quantize a language model for ONNX Runtime, run it, and check the result.
//!
//! It parses arguments, calls the library and prints. It lives here so that the Python package's
//! command is the same code.
//! Results go to stdout and progress to stderr. `commands/` holds one file a subcommand.

mod commands;
mod console;
mod exit;
#[cfg(feature = "full")]
mod heap;
mod interrupt;
mod progress;
mod terminal;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser};

use crate::cli::terminal::{GlobalArgs, Terminal};

/// Static quantization of language models for ONNX Runtime, checked against the float model.
#[derive(Parser)]
#[command(name = "ortq", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    global: GlobalArgs,
}

/// What came with the command, where that is not a program by itself.
#[derive(Default)]
pub struct Installation {
    /// An `ortq` binary, to time models with and to put in bundles.
    pub program: Option<PathBuf>,
    /// ONNX Runtime's library.
    pub library: Option<PathBuf>,
}

/// Runs a command line, its program's name included, and gives the exit code. Once for a process.
pub fn main(arguments: impl IntoIterator<Item = OsString>, installation: Installation) -> u8 {
    let cli = Cli::parse_from(arguments);
    #[cfg(feature = "full")]
    silence_caught_panics();
    let run = |terminal| cli.command.run(&terminal, Cli::command);
    exit::conclude(Terminal::new(cli.global, installation).and_then(run))
}

/// A damaged Parquet file can make its reader panic. The library turns that into an error.
#[cfg(feature = "full")]
pub fn silence_caught_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !crate::is_catching_panics() {
            report(panic);
        }
    }));
}
