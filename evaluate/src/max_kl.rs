//! The one scale on which a model is graded: the most KL from the float model, in nats, that a good
//! model of each precision has. A job's gate and the doctor both hold a model to it.

use ortq_runtime::EncoderTask;

/// 8-bit weights, or wider ones, under float activations.
pub const W8: f64 = 0.01;
/// 8-bit weights and activations.
pub const W8A8: f64 = 0.03;
/// 4-bit weights.
pub const W4: f64 = 0.2;
/// Past this, perplexity is about three times the float model's, and no precision excuses it.
pub const USABLE: f64 = 1.0;

/// The most KL that any one token has in a good model whose mean is held to `max_kl`: 3 for
/// [`W8`], 5.2 for [`W8A8`] and 13 for [`W4`].
///
/// The worst of thousands of tokens is hundreds of times the mean in a precise model, and tens of
/// times in a coarse one, so this follows the square root. A mean's limit that is too high to
/// matter gives one that does not matter either.
pub fn for_one_token(max_kl: f64) -> f64 {
    let exact = 30.0 * max_kl.sqrt();
    let two_digits = format!("{exact:.1e}").parse().unwrap_or(exact);
    max_kl.max(two_digits)
}

/// The most [error](crate::EncoderScore::error) that a good encoder has, at the precision where a
/// language model is held to `max_kl`, one of this module's limits.
pub fn for_encoder(task: EncoderTask, max_kl: f64) -> f64 {
    let [w8, w8a8, w4] = match task {
        EncoderTask::Embedding => [0.001, 0.002, 0.03],
        EncoderTask::Reranking | EncoderTask::Regression => [0.01, 0.015, 0.1],
        _ => [0.003, 0.005, 0.1],
    };
    match max_kl {
        ..=W8 => w8,
        ..=W8A8 => w8a8,
        _ => w4,
    }
}

/// How much a model at this KL has lost, whatever its precision.
pub fn loss(kl: f64) -> &'static str {
    match kl {
        ..=W8A8 => "slight",
        ..=W4 => "noticeable",
        ..=USABLE => "heavy",
        _ => "severe",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_token_may_always_have_more_than_the_mean() {
        assert_eq!([W8, W8A8, W4].map(for_one_token), [3.0, 5.2, 13.0]);
        assert_eq!([100.0, 1e9, f64::MAX].map(for_one_token), [300.0, 1e9, f64::MAX]);
    }
}
