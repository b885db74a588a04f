//! The flags that every command shares, and what they resolve to.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use serde::Serialize;

use crate::Context;
use crate::cli::progress::Progress;
use crate::cli::{Installation, console, interrupt};

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalArgs {
    /// Threads to compute with [default: one a core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print the result as one JSON value
    #[arg(long, global = true)]
    json: bool,
    /// The ONNX Runtime library to load [default: $ORT_DYLIB_PATH, else the Python package's or a cached download]
    #[arg(long, global = true, value_name = "FILE")]
    ort_library: Option<PathBuf>,
    /// The model that a PEFT adapter is merged into [default: the one that the adapter names]
    #[cfg(feature = "full")]
    #[arg(long, global = true, value_name = "MODEL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    base: Option<String>,
}

/// The library's context, with the terminal that its events and results go to.
pub struct Terminal {
    pub context: Context,
    pub json: bool,
    pub progress: Arc<Progress>,
    /// The binary that bundles get.
    #[cfg(feature = "full")]
    pub program: Option<PathBuf>,
}

impl Terminal {
    /// Sets up what a process has one of: the thread pool and the signal handlers.
    pub fn new(args: GlobalArgs, Installation { program, library }: Installation) -> Result<Self> {
        let progress = Arc::new(Progress::new());
        let observer = Arc::clone(&progress);
        let mut context = Context::new().with_observer(move |event| observer.show(event));
        if let Some(threads) = args.threads {
            context = context.with_threads(threads.into());
        }
        if let Some(library) = args.ort_library {
            context = context.with_ort_library(library);
        }
        #[cfg(feature = "full")]
        if let Some(base) = args.base {
            context = context.with_base(base);
        }
        if let Some(program) = &program {
            context = context.with_timing_program(program);
        }
        if let Some(library) = library {
            context = context.with_installed_library(library);
        }
        let threads = context.threads();
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build_global()
            .with_context(|| format!("cannot start {threads} threads"))?;
        interrupt::watch().context("cannot watch for Ctrl-C")?;
        Ok(Self {
            context,
            json: args.json,
            progress,
            #[cfg(feature = "full")]
            program,
        })
    }

    /// Prints a result as JSON under `--json`, and otherwise as text.
    pub fn show(&self, result: &(impl Serialize + Display)) -> Result<()> {
        self.print(result, result)
    }

    /// Prints `value` under `--json`, and otherwise `text`.
    pub fn print(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        self.progress.finish();
        let text = if self.json { serde_json::to_string_pretty(value)? } else { text.to_string() };
        console::print(&text).context("cannot write to stdout")
    }
}
