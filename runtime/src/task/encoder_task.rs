//! What an encoder is for, told from its graph's outputs and its config.

use std::path::Path;

use ortq_folder::{EncoderConfig, EncoderHead};
use ortq_graph::{Graph, Model, Port, Signature};
use serde::{Deserialize, Serialize};

use crate::{ModelFiles, Result};

/// What an encoder gives for a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EncoderTask {
    /// A vector, which is compared with others by the cosine.
    Embedding,
    /// One score, usually for a query with a passage.
    Reranking,
    /// A logit for each label, of which one holds.
    Classification,
    /// A logit for each label, of which any number hold.
    MultiLabelClassification,
    /// A logit for each label at each token.
    TokenClassification,
    /// Several predicted values. With one, a model is [`Self::Reranking`].
    Regression,
    /// For each token, the logits of the answer to a question starting and ending there.
    QuestionAnswering,
}

impl EncoderTask {
    /// The task of the ONNX model at `path`, a file or a folder; `None` if it is no encoder.
    pub fn of_model(path: impl AsRef<Path>) -> Result<Option<Self>> {
        let files = ModelFiles::locate(path)?;
        Self::of(&Model::load(&files.graph)?.graph, Some(&files.folder))
    }

    /// `None` if `graph` is no encoder. Only the config in `folder` tells a token classifier from a
    /// decoder with no cache, or one kind of classification from the other.
    pub fn of(graph: &Graph, folder: Option<&Path>) -> Result<Option<Self>> {
        let signature = Signature::of(graph);
        if !signature.states.is_empty() {
            return Ok(None);
        }
        if signature.answer_logits.is_some() {
            return Ok(Some(Self::QuestionAnswering));
        }
        let Some(logits) = &signature.logits else {
            return Ok(signature.embedding.or(signature.hidden_state).map(|_| Self::Embedding));
        };
        let config = folder.map(EncoderConfig::read).transpose()?;
        let head = config.as_ref().map(|config| config.head);
        let labels = logits.channels().or(config.as_ref().map(|config| config.labels.len()));
        let rank = logits.declared.as_ref().and_then(|declared| declared.shape.as_ref());
        let is_for_texts = match rank {
            Some(shape) => shape.len() == 2,
            None => head == Some(EncoderHead::SequenceClassification),
        };
        Ok(match is_for_texts {
            true if labels == Some(1) => Some(Self::Reranking),
            true if config.as_ref().is_some_and(|config| config.regression) => {
                Some(Self::Regression)
            }
            true if config.is_some_and(|config| config.multi_label) => {
                Some(Self::MultiLabelClassification)
            }
            true => Some(Self::Classification),
            false => (head == Some(EncoderHead::TokenClassification))
                .then_some(Self::TokenClassification),
        })
    }

    /// What such a model is called, with its article: `an embedder`.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Embedding => "an embedder",
            Self::Reranking => "a reranker",
            Self::Classification | Self::MultiLabelClassification => "a classifier",
            Self::TokenClassification => "a token classifier",
            Self::Regression => "a regression model",
            Self::QuestionAnswering => "a question-answering model",
        }
    }

    /// The `ortq` command that runs such a model.
    pub fn command(self) -> &'static str {
        match self {
            Self::Embedding => "embed",
            Self::Reranking => "rerank",
            Self::QuestionAnswering => "answer",
            _ => "classify",
        }
    }
}

/// The output that holds an encoder's result. Of another tool's question-answering graph, which has
/// two, that is the start logits.
pub(crate) fn result_of(signature: &Signature) -> Option<&Port> {
    let Signature { span_logits, answer_logits, logits, embedding, hidden_state, .. } = signature;
    let start_logits = answer_logits.as_ref().map(|[start, _]| start);
    let ports = [
        span_logits.as_ref(),
        start_logits,
        logits.as_ref(),
        embedding.as_ref(),
        hidden_state.as_ref(),
    ];
    ports.into_iter().flatten().next()
}
