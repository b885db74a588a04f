//! What a decoder is made of. `families` says so for each `model_type`, and `decoder` builds it.

use crate::layer::Layer;
use crate::names::Names;
use crate::norm::Norm;
use crate::per_layer::PerLayerEmbeddings;
use crate::rotary::Rotary;

pub(crate) struct Architecture {
    pub outline: Outline,
    /// The distinct rotary position encodings, which attention layers choose from by number.
    pub rotaries: Vec<Rotary>,
    pub layers: Vec<Layer>,
}

/// Everything round the layers' parts: the embeddings, the norms and the head.
#[derive(Clone, Copy)]
pub(crate) struct Outline {
    pub names: Names,
    pub vocabulary: usize,
    pub hidden: usize,
    /// The width of the token table, where projections lie between it and the layers.
    pub narrow_embedding: Option<usize>,
    pub embedding_scale: Option<f32>,
    pub learned_positions: Option<LearnedPositions>,
    pub per_layer: Option<PerLayerEmbeddings>,
    /// The stored number in each layer by which the stream is multiplied after it.
    pub layer_scale: Option<&'static str>,
    pub norm: Norm,
    pub placement: Placement,
    pub final_norm: bool,
    /// A factor on the logits, which the final norm's weight takes in.
    pub logit_scale: Option<f32>,
    /// The soft cap on the logits.
    pub logit_cap: Option<f32>,
    /// Whether the head multiplies by the token table.
    pub tied: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct LearnedPositions {
    pub name: &'static str,
    pub count: usize,
    /// The table's row for position 0.
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Placement {
    /// A norm on the way into each branch.
    Before,
    /// One on the way in, and one of these two between the branch and the residual add.
    Around { after_mixer: &'static str, after_feed_forward: &'static str },
    /// A norm on the stream after each residual add.
    After,
}

impl Outline {
    /// A plain token table, a norm before each branch, and one before the head.
    pub fn new(names: Names, vocabulary: usize, hidden: usize, norm: Norm, tied: bool) -> Self {
        Self {
            names,
            vocabulary,
            hidden,
            narrow_embedding: None,
            embedding_scale: None,
            learned_positions: None,
            per_layer: None,
            layer_scale: None,
            norm,
            placement: Placement::Before,
            final_norm: true,
            logit_scale: None,
            logit_cap: None,
            tied,
        }
    }

    /// The full name of a module of the model's body.
    pub fn in_body(&self, name: &str) -> String {
        format!("{}.{name}", self.names.body)
    }

    pub fn table_width(&self) -> usize {
        self.narrow_embedding.unwrap_or(self.hidden)
    }
}
