//! Embedders, rerankers and classifiers.

mod quantizing;
mod running;
mod tasks;
