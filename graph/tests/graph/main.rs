#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod digest;
mod edits;
mod files;
mod quantized;
mod signature;
