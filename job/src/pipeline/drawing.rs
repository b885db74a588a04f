//! The tokens that a job calibrates and verifies on.

use std::path::Path;

use anyhow::Result;
use ortq_calibrate::{Drawn, GateText, Statistics};
use ortq_evaluate::VerificationText;
use ortq_runtime::{CancelToken, EncoderTask, Framer, Tokenizer};

use crate::request::Job;
use crate::stack::on_large_stack;

/// `job` has its data sets' files filled in. With `statistics`, the samples are that file's.
pub fn draw(
    model: (&Path, Option<EncoderTask>),
    job: &Job,
    statistics: Option<&Statistics>,
    cancel: &CancelToken,
) -> Result<Drawn> {
    draw_excluding(model, job, statistics.map(Statistics::samples), cancel)
}

/// With `seen`, those are the calibration samples, and the gate's text repeats none of them.
pub fn draw_excluding(
    (model, task): (&Path, Option<EncoderTask>),
    job: &Job,
    seen: Option<&[Vec<u32>]>,
    cancel: &CancelToken,
) -> Result<Drawn> {
    let longest = ortq_runtime::context_length(model)?.unwrap_or(usize::MAX);
    let mut settings = job.calibration.clone();
    settings.max_tokens = settings.max_tokens.min(longest);
    let gate = &job.gate;
    let gate = GateText {
        data: &gate.data,
        tokens: gate.tokens,
        long_window: gate.long_window.min(longest),
    };
    let draw = || {
        if let Some(task) = task {
            return Ok(ortq_calibrate::draw_texts(
                &settings,
                gate,
                &Framer::open(model, task)?,
                seen,
                cancel,
            )?);
        }
        let drawn =
            ortq_calibrate::draw_until(&settings, gate, &Tokenizer::open(model)?, seen, cancel)?;
        Ok(Drawn { samples: seen.map_or(drawn.samples, <[_]>::to_vec), ..drawn })
    };
    // A tokenizer's word cache lasts as long as its thread, and would add up over a batch.
    on_large_stack(draw)?
}

/// The gate's text, in windows of at most `longest` tokens.
pub fn verification_text(drawn: &Drawn, longest: usize, decode_steps: usize) -> VerificationText {
    let windows = drawn.gate.iter().flat_map(|text| {
        let pieces = text.windows.iter().flat_map(|window| window.chunks(longest));
        pieces.map(|tokens| (text.source.clone(), tokens.to_vec()))
    });
    VerificationText {
        windows: windows.collect(),
        long_window: drawn.long_window.clone(),
        decode_steps,
    }
}
