//! Data files to text. A chat is shown as `[role]content` for each of its messages.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod chats;
mod folders;
mod formats;
mod streams;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use ortq_data::{Document, Item, Origin, Place, Selector, Visitor};
use serde_json::Value;
use tempfile::TempDir;

#[derive(Debug, Default)]
struct Found {
    /// One for each row or plain text file, in order.
    texts: Vec<String>,
    warnings: Vec<String>,
    pieces: String,
}

impl Visitor for Found {
    fn visit(&mut self, item: Item, _: Place) {
        let turn = |message: &Value| {
            let [role, content] = ["role", "content"].map(|key| message[key].as_str().unwrap());
            format!("[{role}]{content}")
        };
        match item {
            Item::Text(piece) => self.pieces += piece,
            Item::EndOfText => self.texts.push(std::mem::take(&mut self.pieces).trim_end().into()),
            Item::Row(Document::Text(text)) => self.texts.push(text),
            Item::Row(Document::Conversation(chat)) => {
                self.texts.push(chat.messages.iter().map(turn).collect());
            }
        }
    }
}

fn read(path: &Path, selector: Selector) -> ortq_data::Result<Found> {
    let mut found = Found::default();
    found.warnings = ortq_data::read(&Origin::Path(path.into()), selector, &mut found)?;
    Ok(found)
}

struct Desk {
    folder: TempDir,
}

impl Desk {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap() }
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn read(&self, name: &str, content: impl AsRef<[u8]>) -> Vec<String> {
        let found = read(&self.file(name, content), Selector::Recognized);
        let found = found.unwrap_or_else(|error| panic!("{error}"));
        assert!(found.warnings.is_empty(), "{:?}", found.warnings);
        found.texts
    }

    /// The rows, and the one warning that must come with them.
    fn warned(&self, name: &str, content: impl AsRef<[u8]>) -> (Vec<String>, String) {
        let mut found = read(&self.file(name, content), Selector::Recognized).unwrap();
        assert!(found.warnings.len() == 1 && found.warnings[0].contains(name), "{found:?}");
        (found.texts, found.warnings.remove(0))
    }

    fn error(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let message =
            read(&self.file(name, content), Selector::Recognized).unwrap_err().to_string();
        assert!(message.contains(name) && !message.contains('\n'), "{message}");
        message
    }
}
