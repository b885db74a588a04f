#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod divergence;
mod doctor;
mod kernels;
mod speed;
mod verify;
