//! Long work on a thread of its own, while Python's thread shows progress and hears Ctrl-C.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ortq::{CancelToken, Context, Event, Provider, Runnable, Runtime, SessionOptions};
use pyo3::prelude::*;

use crate::errors::{UsageError, raise};

const POLL: Duration = Duration::from_millis(50);
/// As a program's first thread has.
const STACK: usize = 8 << 20;

/// What `ortq._host.Host` holds.
#[derive(FromPyObject)]
pub struct Host {
    library: Option<PathBuf>,
    program: Option<PathBuf>,
    threads: Option<usize>,
    allow_missed_gate: bool,
    /// Called with a kind, a text, and the steps done and in all.
    observe: Py<PyAny>,
}

impl Host {
    /// Runs a job or a check. rayon's pool can be sized only once.
    pub fn perform(
        &self,
        py: Python,
        work: impl FnOnce(Context) -> anyhow::Result<String> + Send,
    ) -> PyResult<String> {
        let _ =
            rayon::ThreadPoolBuilder::new().num_threads(self.context().threads()).build_global();
        self.supervise(py, work)
    }

    /// On an exception, Ctrl-C included, the work is cancelled, and has cleaned up when this returns.
    fn supervise<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(Context) -> anyhow::Result<T> + Send,
    ) -> PyResult<T> {
        let (cancel, (sender, events)) = (CancelToken::new(), mpsc::channel());
        let context = self.context().with_cancel(cancel.clone()).with_observer(move |event| {
            let _ = sender.send(match event {
                Event::Progress { stage, done, total, .. } => {
                    ("progress", stage.to_owned(), done, total)
                }
                Event::Warning(text) => ("warning", text.to_owned(), 0, 0),
                other => ("note", other.to_string(), 0, 0),
            });
        });

        py.detach(move || {
            thread::scope(|scope| {
                let worker = thread::Builder::new()
                    .stack_size(STACK)
                    .spawn_scoped(scope, || work(context))?;
                let heard = loop {
                    let event = match events.recv_timeout(POLL) {
                        Err(RecvTimeoutError::Disconnected) => break Ok(()),
                        event => event.ok(),
                    };
                    let heard = Python::attach(|py| {
                        event.map(|event| self.observe.call1(py, event)).transpose()?;
                        py.check_signals()
                    });
                    if heard.is_err() {
                        cancel.cancel();
                        break heard;
                    }
                };
                let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                heard.and_then(|()| result.map_err(raise))
            })
        })
    }

    /// The model's files go with it, since an exported checkpoint's are temporary.
    pub fn load<M: Send>(
        &self,
        py: Python,
        (model, provider, stock_kernels): (String, &str, bool),
        open: fn(&Runtime, PathBuf, &SessionOptions) -> Result<M, ortq::RuntimeError>,
    ) -> PyResult<(M, Runnable)> {
        let provider: Provider =
            provider.parse().map_err(|why| UsageError::new_err(format!("{why}")))?;
        self.supervise(py, |context| {
            let files = Runnable::find(&model, &context)?;
            if !self.allow_missed_gate
                && let Err(error) = files.check_gate()
            {
                anyhow::bail!("{error}; allow_missed_gate=True loads it anyway");
            }
            let map_weights_in_place = files.is_temporary();
            let options = SessionOptions {
                provider,
                stock_kernels,
                map_weights_in_place,
                ..context.session_options()
            };
            Ok((open(&context.runtime(provider)?, files.onnx.clone(), &options)?, files))
        })
    }

    fn context(&self) -> Context {
        let context = self.library.iter().fold(Context::new(), Context::with_installed_library);
        let context = self.program.iter().fold(context, Context::with_timing_program);
        self.threads.into_iter().fold(context, Context::with_threads)
    }
}
