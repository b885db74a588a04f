//! Taking models in: `ortq export`, the Hub, and other tools' exports.

mod adapters;
mod datasets;
mod export;
mod foreign;
mod hub;
mod hub_servers;
mod mock_dataset;
mod mock_hub;
