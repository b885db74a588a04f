//! Blocking work for a request, off the HTTP thread, and cancelled with that request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ortq_runtime::{CancelToken, release_freed_memory};
use tokio::sync::Semaphore;

use crate::refusal::{Refusal, Result};

/// A task that takes longer may have freed much memory, which the allocator would keep for its thread.
const MIN_TRIM_DURATION: Duration = Duration::from_millis(20);

/// Runs a fixed number of tasks at once.
pub struct WorkerPool(Arc<Semaphore>);

struct CancelOnDrop(CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl WorkerPool {
    pub fn new(thread_count: usize) -> Self {
        Self(Arc::new(Semaphore::new(thread_count)))
    }

    /// Dropping the future discards a task that is waiting, and sets the token of one that is running.
    pub async fn run_task<T: Send + 'static>(
        &self,
        task: impl FnOnce(&CancelToken) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.0.clone().acquire_owned().await.map_err(|_| Refusal::stopped())?;
        let guard = CancelOnDrop(CancelToken::new());
        let cancel = guard.0.clone();
        let handle = tokio::task::spawn_blocking(move || {
            let (_permit, start) = (permit, Instant::now());
            let result = task(&cancel);
            if start.elapsed() > MIN_TRIM_DURATION {
                release_freed_memory();
            }
            result
        });
        handle.await.map_err(|_| Refusal::stopped())?
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn dropping_a_request_cancels_its_task_and_frees_the_worker() {
        let (pool, start) = (WorkerPool::new(1), Instant::now());
        let wait_for_cancellation = move |cancel: &CancelToken| {
            while !cancel.is_cancelled() && start.elapsed() < Duration::from_secs(60) {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        };
        assert!(
            timeout(Duration::from_millis(20), pool.run_task(wait_for_cancellation)).await.is_err()
        );
        assert!(timeout(Duration::from_secs(30), pool.run_task(|_| Ok(()))).await.is_ok());
    }
}
