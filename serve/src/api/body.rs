//! Reads and parses a request's body, within the limits on its size, time and count of values.

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use hyper::body::Body as _;
use serde_json::{Map, Value};

use crate::app::App;
use crate::buffers::Reservation;
use crate::connections::IO_TIMEOUT;
use crate::refusal::{Refusal, Result};

/// A body may have one JSON value for each this many bytes of the limit on its size.
const BODY_BYTES_PER_VALUE: usize = 16;
/// An array or an object counts as this many values, for its own allocations.
const CONTAINER_WEIGHT: usize = 5;
/// About what a parsed value takes, with its key and its container's spare capacity.
const PARSED_VALUE_BYTES: usize = 256;
/// A larger body is parsed off the HTTP thread.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// The memory of one parsed body. It must live as long as the values do.
pub struct BodyBudget {
    reservation: Reservation,
    body_bytes: usize,
    value_count: usize,
    max_value_count: usize,
}

impl BodyBudget {
    /// Accounts for the values that parsing `json` will allocate.
    pub fn reserve_values(&mut self, json: &[u8]) -> Result<()> {
        self.value_count += count_values(json);
        if self.value_count > self.max_value_count {
            let message = format!(
                "the body has more than {} JSON values, an array or object counting as {CONTAINER_WEIGHT}",
                self.max_value_count
            );
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        self.reservation.grow_to(self.body_bytes + self.value_count * PARSED_VALUE_BYTES)
    }
}

/// Counts by the commas and opening brackets outside strings.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_in_string, mut is_escaped) = (0, false, false);
    for &byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            b',' if !is_in_string => count += 1,
            b'[' | b'{' if !is_in_string => count += CONTAINER_WEIGHT,
            _ => {}
        }
    }
    count
}

pub async fn read_object(app: &App, body: Body) -> Result<(Map<String, Value>, BodyBudget)> {
    let max_bytes = app.settings.body_bytes;
    let mut reservation = app.buffers.create_reservation();
    let bytes = tokio::time::timeout(IO_TIMEOUT, read_bytes(body, max_bytes, &mut reservation))
        .await
        .map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly"))??;
    let (body_bytes, max_value_count) = (bytes.len(), max_bytes / BODY_BYTES_PER_VALUE);
    let mut budget = BodyBudget { reservation, body_bytes, value_count: 0, max_value_count };
    let parse = move || {
        // Windows' editors and shells put a byte order mark before a file that curl then sends.
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        budget.reserve_values(json)?;
        let object = serde_json::from_slice(json)
            .map_err(|error| Refusal::invalid(format!("the body is no JSON object: {error}")))?;
        Ok((object, budget))
    };
    if body_bytes <= MAX_INLINE_BYTES {
        parse()
    } else {
        app.prompt_workers.run_task(|_| parse()).await
    }
}

async fn read_bytes(
    body: Body,
    max_bytes: usize,
    reservation: &mut Reservation,
) -> Result<Vec<u8>> {
    let too_large = || {
        let message = format!("the body must be whole, and at most {max_bytes} bytes");
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Ok(Vec::new()), 0);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| too_large())?;
        length += chunk.len();
        if length > max_bytes {
            return Err(too_large());
        }
        // With the buffers full, the rest is discarded: a client that is still writing would miss the 503.
        bytes = bytes.and_then(|mut bytes| {
            reservation.grow_to(length)?;
            bytes.extend_from_slice(&chunk);
            Ok(bytes)
        });
    }
    bytes
}
