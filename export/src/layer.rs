//! A decoder layer: a token mixer, then a feed-forward part, each a branch of the residual stream.
//!
//! A new kind of either is one file here that implements its trait. The decoder puts the norms and
//! the residual adds round it.

pub(crate) mod attention;
pub(crate) mod convolution;
pub(crate) mod delta_net;
pub(crate) mod dense;
pub(crate) mod experts;
pub(crate) mod gemma_experts;
mod routing;

use ortq_graph::ValueId;

use crate::builder::Builder;
use crate::error::Result;
use crate::mask::Mask;
use crate::rotary::Angles;

pub(crate) struct Layer {
    pub mixer: Box<dyn Mixer>,
    pub feed_forward: Box<dyn FeedForward>,
    /// A second feed-forward part, whose output is added to the first's. It reads the stream
    /// itself, and not the first's norm of it.
    pub beside: Option<Box<dyn FeedForward>>,
}

impl Layer {
    pub fn new(mixer: impl Mixer + 'static, feed_forward: impl FeedForward + 'static) -> Self {
        Self { mixer: Box::new(mixer), feed_forward: Box::new(feed_forward), beside: None }
    }

    pub fn sizes(&self, hidden: usize) -> impl Iterator<Item = Size> {
        let beside = self.beside.as_ref().map(|part| part.size(hidden));
        [self.mixer.size(hidden), self.feed_forward.size(hidden)].into_iter().chain(beside)
    }
}

/// The part of a layer that lets a token see earlier ones.
pub(crate) trait Mixer {
    /// Adds the nodes from `x` to the branch's output, both `[batch, new tokens, hidden]`, and the
    /// graph's inputs and outputs for whatever state one pass leaves for the next.
    fn build(&self, builder: &mut Builder, place: &Place, x: ValueId) -> Result<ValueId>;

    fn size(&self, hidden: usize) -> Size;
}

/// The part of a layer that works on each token by itself.
pub(crate) trait FeedForward {
    /// Adds the nodes from `x` to the branch's output. `layer` is the layer's module in the checkpoint.
    fn build(&self, builder: &mut Builder, layer: &str, x: ValueId) -> Result<ValueId>;

    fn size(&self, hidden: usize) -> Size;
}

/// Where in the decoder a mixer is being built.
pub(crate) struct Place<'a> {
    /// The layer's module in the checkpoint, such as `model.layers.3`.
    pub layer: &'a str,
    /// The layer's number, which names its state.
    pub index: usize,
    /// Computed once a run, for all layers.
    pub mask: &'a Mask,
    /// One for each of the architecture's rotaries.
    pub angles: &'a [Angles],
}

/// What a part adds to the estimate of a job's memory and disk, which is made without any weights.
pub(crate) struct Size {
    /// Of its matrices.
    pub parameters: f64,
    /// The most channels that one of its linear layers reads from inside the part.
    pub widest: usize,
}
