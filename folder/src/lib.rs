//! One typed reading of a Hugging Face model folder, so that the exporter, the runtime and the
//! doctor agree on what its files mean. Where a file can be read in two ways, transformers decides.
//!
//! ```no_run
//! use ortq_folder::{Config, Tokenizer};
//!
//! # fn main() -> Result<(), ortq_folder::Error> {
//! let prompt = Tokenizer::open("model")?.encode_prompt("Why is the sky blue?")?;
//! let fits = Config::read("model")?.context_length().is_none_or(|most| prompt.len() <= most);
//! # Ok(())
//! # }
//! ```
//!
//! | Files | Read by |
//! |---|---|
//! | `config.json` | [`Config`]; an architecture's own keys through [`Fields`]; [`Rope`]; [`Quantization`] |
//! | `generation_config.json` | [`GenerationConfig`] |
//! | `genai_config.json` | [`GenaiConfig`] |
//! | Tokenizer files and chat templates | [`Tokenizer`]; the marks of reasoning and tool calls by [`ReplyFormat`] |
//! | An encoder's labels, and sentence-transformers' files | [`EncoderConfig`]; their tokenizer settings by [`EncoderTokenizer`] |
//! | Weights and their index | [`WeightFiles`] |
//! | `adapter_config.json` | [`Adapter`] |
//!
//! The *companions* are all of these but the last two. [`write_companions`] puts them beside a graph,
//! and [`check_confined`] says where they may link to.
//! This crate knows nothing of ONNX or of the network.

#![warn(missing_docs)]

mod adapter;
mod chat;
mod chat_escape;
mod chat_template;
mod class_defaults;
mod companions;
mod config;
mod encoder;
mod error;
mod fields;
mod files;
mod genai_config;
mod generation_config;
mod links;
mod multimodal;
mod python_json;
mod quantization;
mod reply_format;
mod rope;
mod text_stream;
mod token_ids;
mod tokenizer;
mod weights;

pub use crate::adapter::{ADAPTER_FILE, Adapter};
pub use crate::chat::Chat;
pub use crate::companions::{
    FINGERPRINTED_FILES, companion_files, has_companions, is_companion, write_companions,
};
pub use crate::config::{CONFIG_FILE, Config};
pub use crate::encoder::{
    DenseModule, EncoderConfig, EncoderHead, InputRole, LayerNormModule, PoolingModule,
    SentenceModule, Similarity,
};
pub use crate::error::{Error, FileProblem, Result};
pub use crate::fields::{Dimension, Fields};
pub use crate::files::{file_names, open_file};
pub use crate::genai_config::{CacheLayout, GenaiConfig, GraphLayout};
pub use crate::generation_config::GenerationConfig;
pub use crate::links::check_confined;
pub use crate::multimodal::Multimodal;
pub use crate::quantization::{Quantization, QuantizationMethod};
pub use crate::reply_format::{
    CallFormat, CallSyntax, GEMMA_QUOTE, ParameterType, ReplyFormat, ReplyParser, ReplyPart,
    ToolCall, resolve_schema_reference, tool_signature,
};
pub use crate::rope::{Rope, RopeScaling};
pub use crate::text_stream::{TextStream, certain_length, find_stop_string};
pub use crate::tokenizer::{EncoderTokenizer, Framed, TokenizedText, Tokenizer};
pub use crate::weights::{WeightFiles, WeightFormat, weight_shards, weights_file};
