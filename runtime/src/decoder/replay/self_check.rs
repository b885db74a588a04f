//! Compares a few replayed steps with uncaptured ones, as a model loads.

use std::sync::Arc;

use crate::decoder::cache::Cache;
use crate::decoder::feeds::Pass;
use crate::decoder::layout::Layout;
use crate::decoder::logits::Logits;
use crate::{Error, Result};

/// The tokens in each pass: a prompt, a step that is captured, and replayed steps.
const PASS_WIDTHS: [usize; 5] = [3, 1, 1, 1, 1];
/// As a fraction of the largest logit. Attention splits its float16 sums by the total length.
const TOLERANCE: f32 = 0.02;

/// `run_pass` runs a pass, and replays it if it is a step and its last argument is `true`.
pub(in crate::decoder) fn compare_steps(
    layout: &Arc<Layout>,
    mut run_pass: impl FnMut(&Pass, &mut Cache, bool) -> Result<Logits>,
) -> Result<()> {
    let (length, vocab_size) = (PASS_WIDTHS.iter().sum(), layout.vocab_size.unwrap_or(1));
    // Special tokens lie at the vocabulary's ends. As partial sinks, they magnify rounding errors.
    let mut ordinary_tokens = (0..vocab_size as u32).cycle().skip(vocab_size / 2);
    let [mut plain, mut replayed] = [(); 2].map(|()| Cache::new(Some(layout.clone()), length));
    let mut past_width = 0;
    for width in PASS_WIDTHS {
        let tokens = &ordinary_tokens.by_ref().take(width).collect::<Vec<_>>();
        layout.check_tokens(tokens)?;
        let pass = Pass { tokens, past_lengths: &[past_width], past_width, keep: 1 };
        // First, since it may reload the session after an overflow.
        let actual = run_pass(&pass, &mut replayed, true)?;
        let expected = run_pass(&pass, &mut plain, false)?;
        let limit = TOLERANCE * expected.last().iter().fold(0.0f32, |max, x| max.max(x.abs()));
        if !actual.last().iter().zip(expected.last()).all(|(a, b)| (a - b).abs() <= limit) {
            return Err(Error::run("a replayed step gives other logits than a plain one"));
        }
        past_width += width;
    }
    Ok(())
}
