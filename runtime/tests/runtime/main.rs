//! The runtime on tiny models. `scripts/generation_fixtures.py` records the fixtures from transformers.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test's helpers fail by panicking")]

mod batches;
mod cache;
mod cancel;
mod constraints;
mod cuda;
mod encoders;
mod graphs;
mod real_models;
mod scheduler;
mod search;
mod session;
mod speculation;
mod stopping;
mod support;
mod table;
mod task;
mod text;
