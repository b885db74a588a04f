//! Response bodies that are serialized once, piece by piece, under the limit on their size.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;

use crate::app::App;
use crate::buffers::Reservation;
use crate::refusal::{Refusal, Result};

/// Text is stored in blocks of about this size, so that appending never copies a large buffer.
const BLOCK_BYTES: usize = 64 << 10;

/// Serialized JSON.
#[derive(Default)]
pub struct JsonText {
    blocks: Vec<Vec<u8>>,
    length: usize,
}

/// A JSON array under construction.
#[derive(Default)]
pub struct JsonArray(JsonText);

/// A JSON object under construction.
#[derive(Default)]
pub struct JsonObject(JsonText);

impl JsonText {
    fn push_bytes(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        match self.blocks.last_mut().filter(|block| block.len() + bytes.len() <= BLOCK_BYTES) {
            Some(block) => block.extend_from_slice(bytes),
            None => {
                self.blocks.last_mut().into_iter().for_each(Vec::shrink_to_fit);
                self.blocks.push(bytes.to_vec());
            }
        }
    }

    fn push_value(&mut self, value: &impl Serialize) {
        // Serialization fails only for a map whose keys are not strings.
        self.push_bytes(&serde_json::to_vec(value).unwrap_or_else(|_| b"null".to_vec()));
    }

    fn append(&mut self, other: Self) {
        if let [block] = &other.blocks[..] {
            return self.push_bytes(block);
        }
        self.length += other.length;
        self.blocks.extend(other.blocks);
    }

    /// Writes `opener` before the first item, and a comma before any other.
    fn start_item(&mut self, opener: &[u8]) {
        self.push_bytes(if self.length == 0 { opener } else { b"," });
    }

    fn close(mut self, [opener, closer]: [u8; 2]) -> Self {
        if self.length == 0 {
            self.push_bytes(&[opener]);
        }
        self.push_bytes(&[closer]);
        self
    }

    pub fn into_string(self) -> String {
        String::from_utf8_lossy(&self.blocks.concat()).into_owned()
    }
}

impl JsonArray {
    pub fn byte_count(&self) -> usize {
        self.0.length
    }

    pub fn push(&mut self, value: &impl Serialize) {
        self.0.start_item(b"[");
        self.0.push_value(value);
    }

    pub fn push_json(&mut self, json: impl Into<JsonText>) {
        self.0.start_item(b"[");
        self.0.append(json.into());
    }
}

impl JsonObject {
    pub fn with(self, key: &str, value: &impl Serialize) -> Self {
        let mut json = JsonText::default();
        json.push_value(value);
        self.with_json(key, json)
    }

    pub fn with_json(mut self, key: &str, json: impl Into<JsonText>) -> Self {
        self.0.start_item(b"{");
        self.0.push_value(&key);
        self.0.push_bytes(b":");
        self.0.append(json.into());
        self
    }

    /// Writes null for `None`.
    pub fn with_optional(self, key: &str, object: Option<Self>) -> Self {
        match object {
            Some(object) => self.with_json(key, object),
            None => self.with(key, &()),
        }
    }
}

impl From<JsonArray> for JsonText {
    fn from(array: JsonArray) -> Self {
        array.0.close(*b"[]")
    }
}

impl From<JsonObject> for JsonText {
    fn from(object: JsonObject) -> Self {
        object.0.close(*b"{}")
    }
}

/// The limit on one response's size, and that response's part of the server's buffers.
pub struct ResponseBudget {
    max_bytes: usize,
    reservation: Reservation,
}

impl ResponseBudget {
    pub fn new(app: &App) -> Self {
        Self {
            max_bytes: app.settings.response_bytes,
            reservation: app.buffers.create_reservation(),
        }
    }

    /// Refuses a response of `bytes`, measured or estimated, if that is over the limit.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes <= self.max_bytes {
            return Ok(());
        }
        let message = format!(
            "the response would exceed the limit of {} bytes; request fewer inputs, choices, \
             tokens or logprobs, or stream it",
            self.max_bytes
        );
        Err(Refusal::invalid(message).coded("response_too_large"))
    }

    /// Accounts for a response that has grown to `bytes`.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.check_size(bytes)?;
        self.reservation.grow_to(bytes)
    }

    /// The reservation lasts until the body is written or the connection closes.
    pub fn into_response(mut self, body: JsonObject) -> Result<Response> {
        let JsonText { blocks, length } = body.into();
        self.reserve(length)?;
        let reservation = self.reservation;
        let blocks = blocks.into_iter().map(move |block| {
            let _reservation = &reservation;
            Ok::<_, Infallible>(Bytes::from(block))
        });
        let headers = [
            (header::CONTENT_TYPE, "application/json".to_owned()),
            (header::CONTENT_LENGTH, length.to_string()),
        ];
        Ok((headers, Body::from_stream(stream::iter(blocks))).into_response())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_across_blocks_equals_that_of_serde_json() {
        let items: Vec<_> = (0..20_000).map(|index| format!("é\"{index}")).collect();
        let mut array = JsonArray::default();
        items.iter().for_each(|item| array.push(item));
        let object =
            JsonObject::default().with_json("a", array).with_json("b", JsonArray::default());
        let text = JsonText::from(object.with_optional("c", None));
        let expected = json!({"a": items, "b": [], "c": null}).to_string();
        assert!(text.blocks.len() > 1 && text.length == expected.len());
        assert!(text.into_string() == expected);
    }
}
