//! Progress on stderr: a bar on a terminal, and otherwise a plain line now and then.

mod pace;

use std::fmt::Write;
use std::io::{self, IsTerminal};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use self::pace::Pace;
use crate::cli::console;
use crate::{Event, duration, one_line};

/// How often a log gets a line about a running stage.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// A stage that ends sooner leaves no line about its duration.
const NOTABLE: Duration = Duration::from_secs(1);

pub struct Progress {
    terminal: bool,
    current: Mutex<Option<Stage>>,
}

struct Stage {
    name: String,
    started: Instant,
    /// Shared with the bar, which counts down between two steps.
    pace: Arc<Mutex<Pace>>,
    logged: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn new() -> Self {
        let dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb") && cfg!(unix);
        Self { terminal: io::stderr().is_terminal() && !dumb, current: Mutex::new(None) }
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Progress { stage, done, total, .. } => self.update(stage, done, total),
            other => self.note(&other.to_string()),
        }
    }

    /// Reports `done` of `total` steps. A new name ends the stage before it.
    fn update(&self, name: &str, done: usize, total: usize) {
        let mut current = self.lock();
        drop(current.take_if(|stage| stage.name != name));
        current.get_or_insert_with(|| Stage::start(name, self.terminal)).show(done, total);
    }

    /// Writes a line to stderr without tearing the bar.
    pub fn note(&self, text: &str) {
        match self.lock().as_ref().and_then(|stage| stage.bar.as_ref()) {
            Some(bar) => bar.suspend(|| console::note(text)),
            None => console::note(text),
        }
    }

    pub fn warn(&self, text: &str) {
        self.show(Event::Warning(text));
    }

    /// Ends the current stage. Call it before writing to stdout.
    pub fn finish(&self) {
        self.lock().take();
    }

    fn lock(&self) -> MutexGuard<'_, Option<Stage>> {
        lock(&self.current)
    }
}

impl Stage {
    fn start(name: &str, terminal: bool) -> Self {
        let bar = terminal.then(|| {
            let bar = ProgressBar::new_spinner().with_prefix(one_line(name));
            bar.set_style(style("{spinner} {prefix} {elapsed}"));
            bar.enable_steady_tick(Duration::from_millis(200));
            bar
        });
        if bar.is_none() {
            console::note(&format!("{name} ..."));
        }
        let now = Instant::now();
        Self { name: name.to_owned(), started: now, pace: Arc::default(), logged: now, bar }
    }

    fn show(&mut self, done: usize, total: usize) {
        if total == 0 {
            return;
        }
        let (pace, started) = (Arc::clone(&self.pace), self.started);
        lock(&pace).record(started.elapsed(), done, total);
        let status = move || lock(&pace).status(started.elapsed());
        if let Some(bar) = &self.bar {
            if bar.length().is_none() {
                let write = move |_: &ProgressState, out: &mut dyn Write| {
                    let _ = out.write_str(&status());
                };
                bar.set_style(
                    style("{spinner} {prefix} [{bar:24}] {pace}").with_key("pace", write),
                );
            }
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        } else if done < total && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            console::note(&format!("{}: {}", self.name, status()));
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
        let elapsed = self.started.elapsed();
        if elapsed >= NOTABLE {
            console::note(&format!("{}: {}", self.name, duration(elapsed.as_secs_f64())));
        }
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template)
        .unwrap_or_else(|_| ProgressStyle::default_bar())
        .progress_chars("=> ")
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
