//! A hundred one-line instructions show too little of a model's range, so mixed text fills in.

use super::builtin;
use super::pool::Pool;
use super::settings::CalibrationSettings;
use crate::data_error::Result;
use crate::source::Source;

/// Fewer tokens than this give ranges that clip on other text.
const ENOUGH_TOKENS: usize = 8192;

/// Adds some of the samples that `draw` makes of the built-in text, if these are too few and the
/// settings allow it. Gives a warning if they were too few.
pub(super) fn top_up(
    samples: &mut Vec<Vec<u32>>,
    settings: &CalibrationSettings,
    draw: impl FnOnce(Pool) -> Result<Vec<Vec<u32>>>,
) -> Result<Option<String>> {
    // A job that asks for little text gets little.
    let enough = ENOUGH_TOKENS.min(settings.samples.saturating_mul(settings.max_tokens) / 2);
    let own: usize = samples.iter().map(Vec::len).sum();
    if own >= enough || settings.data.iter().any(Source::is_builtin) {
        return Ok(None);
    }
    let mut added = 0;
    if settings.top_up {
        let pool = Pool::new(Source::builtin(), builtin::calibration(settings.seed));
        let more = leading(draw(pool)?, enough - own);
        added = more.iter().map(Vec::len).sum();
        samples.extend(more);
    }
    Ok(Some(match added {
        0 => {
            format!("the calibration data has only {own} tokens, so ranges may clip on other text")
        }
        _ => format!(
            "the calibration data has only {own} tokens, so {added} of the built-in text were \
             added; `calibration.top_up: false` turns that off"
        ),
    }))
}

/// The fewest first samples that hold `tokens`, and at least one.
pub(super) fn leading(mut samples: Vec<Vec<u32>>, tokens: usize) -> Vec<Vec<u32>> {
    let mut taken = 0;
    samples.retain(|sample| {
        taken += sample.len();
        taken - sample.len() < tokens.max(1)
    });
    samples
}
