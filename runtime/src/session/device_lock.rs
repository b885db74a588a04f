//! Serializes the process's use of CUDA.
//!
//! While ONNX Runtime captures a CUDA graph, an allocation or a synchronization on any other thread
//! fails and invalidates the capture.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Provider;

static DEVICE: Mutex<()> = Mutex::new(());

thread_local! {
    static IS_OWNER: Cell<bool> = const { Cell::new(false) };
}

/// Holds the lock, unless an outer guard of this thread does, or the provider needs none.
pub(crate) struct DeviceGuard(Option<MutexGuard<'static, ()>>);

pub(crate) fn lock_device(provider: Provider) -> DeviceGuard {
    let must_lock = provider == Provider::Cuda && !IS_OWNER.replace(true);
    DeviceGuard(must_lock.then(|| DEVICE.lock().unwrap_or_else(PoisonError::into_inner)))
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        if self.0.is_some() {
            IS_OWNER.set(false);
        }
    }
}
