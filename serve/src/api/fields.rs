//! A request's JSON, taken key by key, so that what is left at the end can be refused.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::body::{self, BodyBudget};
use crate::access::KeyIndex;
use crate::app::App;
use crate::refusal::{Refusal, Result};

/// Keys that cannot change an answer.
const WITHOUT_EFFECT: [&str; 7] = [
    "metadata",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
    "timings_per_token",
];
/// Keys that identify a client, together with its API key.
const IDENTITY_KEYS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"];
const MAX_IDENTITY_BYTES: usize = 4096;

pub struct Fields {
    values: Map<String, Value>,
    pub budget: BodyBudget,
    /// Equal for two requests only if their API keys and all `IDENTITY_KEYS` are.
    pub client_identity: String,
}

impl FromRequest<Arc<App>> for Fields {
    type Rejection = Refusal;

    /// Whatever the content type: `curl -d` sends another.
    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let key_index = request.extensions().get::<KeyIndex>().and_then(|index| index.0);
        let (mut values, budget) = body::read_object(app, request.into_body()).await?;
        values.retain(|key, value| !value.is_null() && !WITHOUT_EFFECT.contains(&key.as_str()));
        let client_identity =
            json!([key_index, IDENTITY_KEYS.map(|key| values.shift_remove(key))]).to_string();
        if client_identity.len() > MAX_IDENTITY_BYTES {
            let keys = IDENTITY_KEYS.join("`, `");
            return Err(Refusal::invalid(format!(
                "`{keys}` may take {MAX_IDENTITY_BYTES} bytes together"
            )));
        }
        Ok(Self { values, budget, client_identity })
    }
}

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.values.swap_remove(key).map(serde_path_to_error::deserialize).transpose();
        value.map_err(|error| Refusal::parameter(key, format!("is malformed: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| Refusal::parameter(key, "is required"))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn within<T>(&mut self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(key)? {
            Some(value) if !range.contains(&value) => {
                let (low, high) = range.into_inner();
                Err(Refusal::parameter(key, format!("must be from {low} to {high}")))
            }
            value => Ok(value),
        }
    }

    /// A list, which may be given as its one item.
    pub fn list<T: DeserializeOwned>(&mut self, key: &str) -> Result<Vec<T>> {
        if let Some(one) = self.values.get_mut(key).filter(|value| !value.is_array()) {
            *one = Value::Array(vec![one.take()]);
        }
        Ok(self.take(key)?.unwrap_or_default())
    }

    /// Accepts a parameter that is not supported, if it has the value that does nothing.
    pub fn allow(&mut self, key: &str, neutral: impl Into<Value>) {
        if self.values.get(key) == Some(&neutral.into()) {
            self.values.swap_remove(key);
        }
    }

    /// Refuses any key that is left. The caller keeps the budget while it holds the values.
    pub fn finish(self) -> Result<BodyBudget> {
        match self.values.keys().next() {
            Some(key) => {
                Err(Refusal::parameter(key, "is not supported").coded("unsupported_parameter"))
            }
            None => Ok(self.budget),
        }
    }
}
