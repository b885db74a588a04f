//! Tests of the real binary and of the library behind it, each in a scratch folder of its own.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test's helpers fail by panicking")]

mod arguments;
mod diagnosis;
mod encoders;
mod generate;
mod jobs;
mod library;
mod models;
mod released;
mod rows;
mod sandbox;
mod serve;
mod speculation;
