//! What every operation needs from its caller, whatever it is asked to do.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ortq_runtime::{CancelToken, Provider, Runtime, SessionOptions, TemporaryFolder};

#[cfg(feature = "full")]
use crate::cache::StageCache;
use crate::error::{Error, Result};
use crate::progress::{Event, Progress};

/// Where and how operations run: threads, ONNX Runtime, the stage cache, an observer and a way to
/// cancel. The default is silent, and uses every core.
#[derive(Clone, Default)]
pub struct Context {
    pub(crate) progress: Progress,
    pub(crate) ort_library: Option<PathBuf>,
    installed_library: Option<PathBuf>,
    pub(crate) timing_program: Option<PathBuf>,
    threads: Option<usize>,
    #[cfg(feature = "full")]
    stage_cache: Option<StageCache>,
    #[cfg(feature = "full")]
    pub(crate) fresh: bool,
    #[cfg(feature = "full")]
    base: Option<String>,
}

impl Context {
    /// The default context.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has `observer` hear of progress, notes and warnings. It may be called often, and should return quickly.
    pub fn with_observer(mut self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.progress.observer = Some(Arc::new(observer));
        self
    }

    /// Once `token` is cancelled, operations stop at their next step with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), and remove their unfinished files.
    pub fn with_cancel(mut self, token: CancelToken) -> Self {
        self.progress.cancel = token;
        self
    }

    /// The threads that ONNX Runtime uses. ortq's own arithmetic runs on rayon's global pool, which
    /// belongs to the application and is left as it is.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    /// The ONNX Runtime library to load, in place of `ORT_DYLIB_PATH`'s or a cached download.
    pub fn with_ort_library(self, library: impl Into<PathBuf>) -> Self {
        Self { ort_library: Some(library.into()), ..self }
    }

    /// A library that came with the application, to load in place of a download. One that is named,
    /// here or by `ORT_DYLIB_PATH`, comes first. For CUDA it needs that provider's library beside it.
    pub fn with_installed_library(self, library: impl Into<PathBuf>) -> Self {
        Self { installed_library: Some(library.into()), ..self }
    }

    /// An `ortq` binary to start for each timing of a benchmark or a comparison. Without one,
    /// models are timed in this process, where their peak memory cannot be told.
    pub fn with_timing_program(self, program: impl Into<PathBuf>) -> Self {
        Self { timing_program: Some(program.into()), ..self }
    }

    /// The threads that ONNX Runtime is given.
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(ortq_runtime::default_threads)
    }

    /// ONNX Runtime, installed first if need be. Its sessions stop when this context is cancelled.
    pub fn runtime(&self, provider: Provider) -> Result<Runtime> {
        let progress = |stage: &str| self.progress.stage(stage);
        let serves = |library: &&Path| {
            provider != Provider::Cuda
                || library.with_file_name("libonnxruntime_providers_cuda.so").exists()
        };
        let is_named = std::env::var_os("ORT_DYLIB_PATH").is_some_and(|path| !path.is_empty());
        let installed = self
            .installed_library
            .as_deref()
            .filter(serves)
            .filter(|_| !is_named && !Runtime::is_loaded());
        let runtime =
            Runtime::load_with(self.ort_library.as_deref().or(installed), provider, &progress)?;
        Ok(runtime.with_cancel(self.progress.cancel.clone()))
    }

    /// The default options of a session, with this context's threads.
    pub fn session_options(&self) -> SessionOptions {
        SessionOptions { threads: Some(self.threads()), ..SessionOptions::default() }
    }

    /// Runs a public operation. After cancellation, whatever error it gives is due to that.
    pub(crate) fn perform<T>(&self, operation: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
        self.progress.check_cancelled()?;
        TemporaryFolder::sweep();
        operation()
            .map_err(|error| self.progress.check_cancelled().err().unwrap_or(Error::from(error)))
    }
}

#[cfg(feature = "full")]
impl Context {
    /// The stage cache to use, in place of [`StageCache::from_environment`].
    pub fn with_stage_cache(self, cache: StageCache) -> Self {
        Self { stage_cache: Some(cache), ..self }
    }

    /// Whether jobs redo every stage, whatever is cached or already written.
    pub fn with_fresh(self, fresh: bool) -> Self {
        Self { fresh, ..self }
    }

    /// The Hub id or folder of the model that PEFT adapters are merged into, in place of the one that
    /// each names. A job's own [`base`](crate::Job::base) comes first.
    pub fn with_base(self, base: impl Into<String>) -> Self {
        Self { base: Some(base.into()), ..self }
    }

    pub(crate) fn base(&self) -> Option<&str> {
        self.base.as_deref()
    }

    pub(crate) fn stage_cache(&self) -> Result<StageCache> {
        self.stage_cache.clone().map_or_else(StageCache::from_environment, Ok)
    }
}
