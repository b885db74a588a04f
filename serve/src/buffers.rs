//! One limit on the memory of all buffered request bodies and responses.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Settings;
use crate::refusal::{Refusal, Result};

/// The bytes that one permit stands for.
const UNIT_BYTES: usize = 1 << 10;

#[derive(Clone)]
pub struct BufferPool(Arc<Semaphore>);

/// Part of a [`BufferPool`], which it returns when dropped.
pub struct Reservation {
    pool: BufferPool,
    permit: Option<OwnedSemaphorePermit>,
}

impl BufferPool {
    /// Holds two responses of the largest size, and one parsed body.
    pub fn new(settings: &Settings) -> Self {
        let bytes = settings
            .response_bytes
            .saturating_mul(2)
            .saturating_add(settings.body_bytes.saturating_mul(20));
        Self(Arc::new(Semaphore::new((bytes / UNIT_BYTES).min(Semaphore::MAX_PERMITS))))
    }

    pub fn create_reservation(&self) -> Reservation {
        Reservation { pool: self.clone(), permit: None }
    }
}

impl Reservation {
    /// Grows to at least `bytes`, or fails with 503.
    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        let reserved = self.permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let missing = bytes.div_ceil(UNIT_BYTES).saturating_sub(reserved);
        let acquired =
            self.pool.0.clone().try_acquire_many_owned(missing.try_into().unwrap_or(u32::MAX));
        let acquired = acquired.map_err(|_| {
            let message = "the server's request and response buffers are full; try again shortly";
            Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message).coded("buffers_full")
        })?;
        match &mut self.permit {
            Some(permit) => permit.merge(acquired),
            None => self.permit = Some(acquired),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_reservation_frees_its_bytes() {
        let pool = BufferPool::new(&Settings {
            response_bytes: 4096,
            body_bytes: 0,
            ..Settings::default()
        });
        let [mut first, mut second] = [(); 2].map(|()| pool.create_reservation());
        assert!(first.grow_to(3000).is_ok() && first.grow_to(6000).is_ok());
        assert!(second.grow_to(3000).is_err());
        drop(first);
        assert!(second.grow_to(8192).is_ok());
    }
}
