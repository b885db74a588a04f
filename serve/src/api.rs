//! OpenAI's requests and answers.

pub mod chat;
pub mod completions;
pub mod encoders;
pub mod models;

mod body;
mod decoding;
mod fields;
mod messages;
mod replies;
mod response;
mod tools;

use std::time::{SystemTime, UNIX_EPOCH};

use rand::distr::{Alphanumeric, SampleString};

fn random_id(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
