//! The tokens that a quantized model gets most wrong, and why.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

/// A position at which the quantized model's prediction is far from the float model's.
/// Its `Display` says where that is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorstToken {
    /// The KL of the prediction after the token, in nats.
    #[serde(deserialize_with = "null_as_infinite")]
    pub kl: f64,
    /// The pass that gave it.
    pub pass: String,
    /// The source of the text, or the kind of rare input.
    pub source: String,
    /// Its place in that text, from 0.
    pub position: usize,
    /// The few tokens before it. This and the next three are empty in the stored report of a job
    /// that read the user's data.
    pub context: String,
    /// The token itself.
    pub token: String,
    /// What the float model finds likeliest next.
    pub float_next: String,
    /// What the quantized model does.
    pub quantized_next: String,
    /// Whether the activations were held against their ranges. That is done for a KL that stands
    /// out, in a model with static sites.
    pub traced: bool,
    /// `None` if the token was not traced, or nothing clipped.
    pub clipped: Option<Clipping>,
}

/// An activation that left its static range, at a token or before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Clipping {
    /// The MatMuls that read the activation.
    pub nodes: Vec<String>,
    /// Where in the text it clipped, from 0. Attention carries the error to later tokens.
    pub position: usize,
    /// Its most extreme element, over the end of the range that it passed.
    pub times_range: f32,
    /// The length of what was cut off, over that of the token's whole activation.
    pub lost_share: f32,
}

/// More text of the same kind as the only token over the default `max_token_kl`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FollowUp {
    /// The source of the text, or the kind of rare input.
    pub source: String,
    /// How many tokens were scored.
    pub tokens: usize,
    /// How many it takes for the first token to count as an outlier.
    pub required_tokens: usize,
    /// The highest KL among them. `None` if there were none.
    pub kl_max: Option<f64>,
}

impl WorstToken {
    /// What tracing found, in words. `None` if it was not traced.
    pub(crate) fn cause(&self) -> Option<String> {
        let unclipped = || "no static site clipped".to_owned();
        self.traced.then(|| self.clipped.as_ref().map_or_else(unclipped, Clipping::to_string))
    }
}

impl fmt::Display for WorstToken {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { token, context, source, position, .. } = self;
        write!(out, "{token:?}")?;
        if !context.is_empty() {
            write!(out, " after {context:?}")?;
        }
        write!(out, " ({source}, position {position})")
    }
}

impl fmt::Display for Clipping {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { nodes, position, times_range, .. } = self;
        let nodes = nodes.join(", ");
        write!(out, "the input of {nodes} clipped at position {position}, ")?;
        write!(out, "at {times_range:.1} times its range")
    }
}

/// JSON holds a figure that is not finite as null.
pub(super) fn null_as_infinite<'de, D: Deserializer<'de>>(figure: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(figure)?.unwrap_or(f64::INFINITY))
}
