//! Ctrl-C and SIGTERM: remove unfinished work, then die by the signal, as a shell expects.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::CancelToken;

static DEFERRED: Mutex<Option<Arc<AtomicBool>>> = Mutex::new(None);
static ORDERLY_STOP: OnceLock<CancelToken> = OnceLock::new();

pub fn watch() -> io::Result<()> {
    // A polled flag is the one form of signal handling that Windows has too.
    let received = Arc::new(AtomicUsize::new(0));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(signal, Arc::clone(&received), signal as usize)?;
    }
    let watcher = move || {
        loop {
            match received.swap(0, Ordering::Relaxed) as i32 {
                0 => thread::sleep(Duration::from_millis(50)),
                SIGINT
                    if deferred()
                        .as_ref()
                        .is_some_and(|flag| !flag.swap(true, Ordering::Relaxed)) => {}
                signal => match ORDERLY_STOP.get().filter(|stop| !stop.is_cancelled()) {
                    Some(stop) => stop.cancel(),
                    None => die(signal),
                },
            }
        }
    };
    thread::Builder::new().name("interrupt".into()).spawn(watcher).map(drop)
}

/// From now on the first signal only sets `stop`.
pub fn stop_in_order(stop: CancelToken) {
    let _ = ORDERLY_STOP.set(stop);
}

fn die(signal: i32) -> ! {
    crate::abandon_unfinished();
    // A container's first process is immune to its own signals, and this would abort it.
    if std::process::id() != 1 {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    signal_hook::low_level::exit(128 + signal)
}

/// While this lives, the first Ctrl-C only sets a flag, so that work can end in order.
pub struct Deferral(Arc<AtomicBool>);

impl Deferral {
    pub fn new(flag: Arc<AtomicBool>) -> Self {
        *deferred() = Some(Arc::clone(&flag));
        Self(flag)
    }

    /// Dies by the Ctrl-C that came meanwhile, if one did. Dropping the deferral forgets it instead.
    pub fn honour(self) {
        if deferred().take().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            die(SIGINT);
        }
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        deferred().take();
        self.0.store(false, Ordering::Relaxed);
    }
}

fn deferred() -> MutexGuard<'static, Option<Arc<AtomicBool>>> {
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner)
}
