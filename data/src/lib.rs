//! Reads data files as text and chats: plain text, JSON, JSON Lines, CSV, TSV and Parquet.
//!
//! [`read`] streams the files of an [`Origin`] to a [`Visitor`] a row at a time, so memory does not
//! grow with a file. [`stream_rows`] does the same for a file or a pipe whose rows each get a result.
//! This crate knows no model and no tokenizer, and uses no network.
//!
//! ```
//! use ortq_data::{Document, Selector, recognize};
//!
//! let row = serde_json::json!({"instruction": "Add 2 and 2.", "output": "4"});
//! let Some(Document::Conversation(chat)) = recognize(&row, Selector::Recognized)? else {
//!     return Err("not a chat".into());
//! };
//! assert_eq!(chat.plain_text(), "User: Add 2 and 2.\n\nAssistant: 4");
//! # Ok::<(), String>(())
//! ```

#![warn(missing_docs)]

mod delimited;
mod document;
mod error;
mod format;
mod json;
mod listing;
mod message;
mod origin;
#[cfg(feature = "parquet")]
mod panics;
#[cfg(feature = "parquet")]
mod parquet;
mod place;
mod python;
mod read;
mod row;
mod selector;
mod sink;
mod stream;
mod survey;
mod text;
mod visitor;
mod whole_row;

pub use document::{Conversation, Document};
pub use error::{Error, Result};
pub use format::Format;
pub use origin::{Dataset, Origin};
#[cfg(feature = "parquet")]
pub use panics::is_catching_panics;
pub use place::Place;
pub use read::read;
pub use row::recognize;
pub use selector::Selector;
pub use stream::{RowSource, StreamOptions, parse_row, stream_rows};
pub use visitor::{Item, Visitor};
pub use whole_row::{PromptParts, WholeRow};
