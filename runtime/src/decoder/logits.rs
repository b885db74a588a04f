//! The scores that a decoder gives, in float32 whatever the graph's type.

use std::slice::ChunksExact;

use ort::value::{DynTensor, DynValue};
use ortq_graph::{DataType, Tensor};

use crate::session::values;
use crate::{Error, Result};

/// Which of the tokens just read need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Each of them, as when scoring a text.
    All,
    /// Only the last, which predicts the next token.
    Last,
}

/// One row of scores over the vocabulary for each position kept. They may hold NaN.
pub struct Logits {
    store: Store,
    vocab_size: usize,
}

enum Store {
    /// ONNX Runtime's own output, not copied.
    Output(ort::value::Tensor<f32>),
    Copied(Vec<f32>),
}

impl Logits {
    /// All rows, one after the other.
    pub fn as_slice(&self) -> &[f32] {
        match &self.store {
            Store::Output(tensor) => tensor.extract_tensor().1,
            Store::Copied(values) => values,
        }
    }

    /// The length of one row.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// A row for each position kept, the earliest first.
    pub fn rows(&self) -> ChunksExact<'_, f32> {
        self.as_slice().chunks_exact(self.vocab_size)
    }

    /// The scores of the token that comes next.
    pub fn last(&self) -> &[f32] {
        self.rows().next_back().unwrap_or_default()
    }

    /// The last `keep` positions of each of the `rows` sequences in a graph's output.
    pub(super) fn from_output(output: DynValue, rows: usize, keep: usize) -> Result<Self> {
        let output: DynTensor = output.downcast().map_err(Error::run)?;
        let (dtype, dims) = (values::dtype(&output)?, values::dims(&output));
        let (positions, vocab_size) = match dims[..] {
            [batch, positions, vocab] if batch == rows && positions >= keep && vocab > 0 => {
                (positions, vocab)
            }
            _ => {
                return Err(Error::NotADecoder(format!(
                    "it gave logits of shape {dims:?}, not [{rows}, {keep}, vocabulary]"
                )));
            }
        };
        if dtype == DataType::F32 && positions == keep {
            let output = output.into_dyn().downcast().map_err(Error::run)?;
            return Ok(Self { store: Store::Output(output), vocab_size });
        }
        let bytes = values::bytes(&output);
        let row_bytes = bytes.len() / (rows * positions);
        let kept = (1..=rows)
            .map(|row| &bytes[(row * positions - keep) * row_bytes..row * positions * row_bytes]);
        let kept =
            Tensor::from_bytes(dtype, [rows, keep, vocab_size], kept.collect::<Vec<_>>().concat())?;
        Ok(Self { store: Store::Copied(kept.to_f32()?), vocab_size })
    }

    pub(super) fn join(parts: Vec<Self>) -> Result<Self> {
        let parts = match <[Self; 1]>::try_from(parts) {
            Ok([only]) => return Ok(only),
            Err(parts) => parts,
        };
        let vocab_size = parts.first().ok_or(Error::EmptyPrompt)?.vocab_size;
        Ok(Self {
            store: Store::Copied(parts.iter().map(Self::as_slice).collect::<Vec<_>>().concat()),
            vocab_size,
        })
    }
}
