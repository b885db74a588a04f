//! Reading and writing the ONNX file format.

mod decode;
mod encode;
mod linked;
mod location;
mod tensor_data;

use std::path::Path;

use crate::{Model, Result};
pub use linked::LinkedModel;

impl Model {
    /// Reads the graph and checks where its weights are, without reading them.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        decode::load(path.as_ref())
    }

    /// Validates the graph and writes it to `path`, with the weights in `<path>_data`.
    /// Each file appears whole or not at all, and the same model always gives the same bytes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        encode::save(self, path.as_ref())
    }

    /// Validates the graph and encodes it in memory, without reading the weights that are unchanged.
    pub fn linked(&self) -> Result<LinkedModel> {
        linked::link(self)
    }

    /// As [`Self::linked`], but its weights are copied to a new file in `directory`.
    pub fn link_to_copy(&self, directory: &Path) -> Result<LinkedModel> {
        linked::link_to_copy(self, directory)
    }

    /// As [`Self::linked`], but with every weight inline. Fails if they are over 2 GB.
    pub fn link_inline(&self) -> Result<LinkedModel> {
        linked::link_inline(self)
    }

    /// The SHA-256 of what [`Self::save`] would write, in hexadecimal, whatever the file's name.
    pub fn content_hash(&self) -> Result<String> {
        encode::content_hash(self)
    }
}
