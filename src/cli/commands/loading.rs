//! Where and how the commands that run a model load it, and what they say of it.

use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::cli::terminal::Terminal;
use crate::{Encoder, Generator, Provider, Runnable, SessionOptions};

#[derive(clap::Args)]
pub struct LoadingArgs {
    /// Where to run: cpu or cuda
    #[arg(long, value_name = "NAME", default_value_t)]
    provider: Provider,
    /// Run the file as it is on ONNX Runtime's kernels, as other clients do, and not on ortq's
    #[arg(long)]
    stock_kernels: bool,
    /// Run a model even if it missed its job's quality gate
    #[arg(long)]
    allow_missed_gate: bool,
}

impl LoadingArgs {
    pub fn options(&self, profile: Option<PathBuf>, terminal: &Terminal) -> SessionOptions {
        let Self { provider, stock_kernels, .. } = *self;
        SessionOptions { provider, stock_kernels, profile, ..terminal.context.session_options() }
    }

    /// The options to load `model` with. Fails if it missed its gate, unless the flag allows that.
    fn prepare_load(
        &self,
        model: &Runnable,
        profile: Option<PathBuf>,
        terminal: &Terminal,
    ) -> Result<SessionOptions> {
        match model.check_gate() {
            Err(error) if self.allow_missed_gate => terminal.progress.warn(&error.to_string()),
            Err(error) => bail!("{error}; --allow-missed-gate runs it anyway"),
            Ok(()) => {}
        }
        let map_weights_in_place = model.is_temporary();
        Ok(SessionOptions { map_weights_in_place, ..self.options(profile, terminal) })
    }

    pub fn generator(
        &self,
        model: &Runnable,
        profile: Option<PathBuf>,
        terminal: &Terminal,
    ) -> Result<Generator> {
        let options = self.prepare_load(model, profile, terminal)?;
        let runtime = terminal.context.runtime(self.provider)?;
        let mut generator = Generator::open(&runtime, &model.onnx, &options)?;
        terminal.progress.finish();
        for key in generator.ignored_keys() {
            let text =
                format!("`{key}` in generation_config.json is not supported and has no effect");
            terminal.progress.warn(&text);
        }
        if let Some(reason) = generator.decoder_mut().kernel_fallback() {
            let faster = match self.provider {
                Provider::Cpu => "ortq's kernels",
                Provider::Cuda => "CUDA graphs",
            };
            terminal.progress.warn(&format!(
                "the model runs as it is written, more slowly, since it did not load with {faster}: {reason}"
            ));
        }
        Ok(generator)
    }

    pub fn encoder(&self, model: &Runnable, terminal: &Terminal) -> Result<Encoder> {
        let options = self.prepare_load(model, None, terminal)?;
        let runtime = terminal.context.runtime(self.provider)?;
        let encoder = Encoder::open(&runtime, &model.onnx, &options)?;
        terminal.progress.finish();
        if let Some(reason) = encoder.fallback() {
            terminal
                .progress
                .warn(&format!("the file runs as it is written, more slowly: {reason}"));
        }
        Ok(encoder)
    }
}
