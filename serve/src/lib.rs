//! Serves generators, embedders and rerankers over OpenAI's HTTP API.
//!
//! ```no_run
//! use ortq_runtime::{CancelToken, Generator};
//! use ortq_serve::{Server, Settings};
//!
//! # fn serve(generator: Generator, stop: CancelToken) -> Result<(), ortq_serve::Error> {
//! let mut server = Server::bind(Settings::default())?;
//! server.add_generator("smollm2", generator)?;
//! server.run(&stop)
//! # }
//! ```
//!
//! The thread that calls [`Server::run`] runs every model. Another speaks HTTP, and hands prompts
//! and schemas to worker threads, so that preparing one request does not stall the replies to others.

#![warn(missing_docs)]

mod access;
mod api;
mod app;
mod buffers;
mod connections;
mod engine;
mod metrics;
mod refusal;
mod routes;
mod server;
mod settings;
mod workers;
mod write_timeout;

pub use server::{Error, Server};
pub use settings::Settings;
