//! What an encoder is made of. `families` says so for each `model_type`.

use ortq_folder::EncoderHead;

use crate::activation::Activation;
use crate::heads::Heads;
use crate::layer::dense::Dense;
use crate::linear::Modules;
use crate::norm::Norm;
use crate::rotary::Rotary;

pub(super) struct Encoder {
    pub names: Names,
    pub vocabulary: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub positions: Positions,
    pub token_types: Option<TokenTypes>,
    /// The rows of MPNet's table of biases on attention scores, by the distance between tokens.
    pub distance_buckets: Option<usize>,
    pub norm: Norm,
    /// The norm after the last layer, in a model whose norms lie before each branch. Without one,
    /// they lie after each residual add.
    pub final_norm: Option<&'static str>,
    pub attention_bias: bool,
    pub mlp: Dense,
    pub layers: Vec<Reach>,
    pub classifier: Classifier,
}

/// Where the checkpoint keeps each part, without the prefix that a model with a head adds.
#[derive(Clone, Copy)]
pub(super) struct Names {
    pub tokens: &'static str,
    pub embedding_norm: &'static str,
    pub layers: &'static str,
    /// This and the rest are relative to a layer.
    pub qkv: Modules,
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub mlp_norm: &'static str,
}

pub(super) enum Positions {
    /// A table with a row for each place in the batch, from 0.
    Learned { rows: usize },
    /// A table whose first token has the row after the padding token's id.
    AfterPadding { rows: usize, padding: usize },
    /// Layers choose among these by number.
    Rotary(Vec<Rotary>),
}

#[derive(Clone, Copy)]
pub(super) struct TokenTypes {
    pub rows: usize,
    /// Otherwise every token has the first.
    pub is_input: bool,
}

/// What one layer's attention sees.
#[derive(Clone, Copy, Default)]
pub(super) struct Reach {
    /// How many tokens to each side, if not all.
    pub window: Option<usize>,
    pub rotary: usize,
}

/// The modules of a classification head.
#[derive(Clone, Copy)]
pub(super) struct Classifier {
    /// The hidden layer.
    pub dense: &'static str,
    pub bias: bool,
    pub activation: Activation,
    /// A norm after the hidden layer. Where there is one, tokens pass through both too.
    pub norm: Option<&'static str>,
    /// The layer that gives a text's logits.
    pub output: &'static str,
    /// The layer that gives the logits of an answer's start and end.
    pub answer_output: &'static str,
    /// Whether it reads the tokens' mean, and not the first token.
    pub reads_mean: bool,
}

impl Classifier {
    /// The last linear layer of `head`; `None` if the checkpoint's own tensors hold no such head.
    pub fn output_module(self, head: EncoderHead) -> Option<&'static str> {
        match head {
            EncoderHead::SequenceClassification => Some(self.output),
            EncoderHead::TokenClassification => Some("classifier"),
            EncoderHead::QuestionAnswering => Some(self.answer_output),
            EncoderHead::Embedding | EncoderHead::PooledScores | EncoderHead::LogitScore { .. } => {
                None
            }
        }
    }

    pub fn has_hidden_layer(self, head: EncoderHead) -> bool {
        head == EncoderHead::SequenceClassification || self.norm.is_some()
    }
}
