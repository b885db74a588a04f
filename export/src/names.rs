//! Where a checkpoint keeps each part of a decoder.

/// The module that turns the last hidden state into logits.
pub(crate) const HEAD: &str = "lm_head";

#[derive(Clone, Copy)]
pub(crate) struct Names {
    /// The prefix that checkpoints of the bare model, without a head, leave out.
    pub root: &'static str,
    /// The module that holds the next three.
    pub body: &'static str,
    pub tokens: &'static str,
    pub layers: &'static str,
    pub final_norm: &'static str,
    /// Relative to a layer, as is the next.
    pub mixer_norm: &'static str,
    pub feed_forward_norm: &'static str,
    /// Whether matrices are stored as [inputs, outputs], like GPT-2's, and not the other way round.
    pub inputs_first: bool,
}
