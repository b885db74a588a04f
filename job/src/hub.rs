//! Models and data sets from the Hugging Face Hub, kept in the cache that its Python client uses too.

mod cache;
mod card;
mod client;
mod data_files;
mod dataset;
mod failure;
mod id;
mod model;
mod repository;
mod settings;

pub use self::cache::snapshot_of;
pub use self::card::{CARD, front_matter, is_licence};
pub use self::dataset::fetch_dataset;
pub use self::model::{fetch_companions, fetch_model, has_graph, model_id};
