//! How fast an encoder reads a batch, and one query.

use std::time::Instant;

use ortq_runtime::{Encoder, Text};
use serde::{Deserialize, Serialize};

use super::{TEXT, Timing};
use crate::Error;

const BATCH_PASSES: usize = 3;
const QUERY_PASSES: usize = 31;

/// What an encoder reads while it is timed. The model's own limit cuts the lengths down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderWorkload {
    /// Texts in the batch.
    pub texts: usize,
    /// Tokens in each of them.
    pub text_tokens: usize,
    /// Tokens in the one query.
    pub query_tokens: usize,
}

impl Default for EncoderWorkload {
    fn default() -> Self {
        Self { texts: 32, text_tokens: 128, query_tokens: 16 }
    }
}

/// An encoder's speed from token ids to results, each figure the median of a few passes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderSpeed {
    /// What it read.
    #[serde(flatten)]
    pub workload: EncoderWorkload,
    /// Of the batch.
    pub texts_per_second: f64,
    /// The latency of one query by itself.
    pub query_seconds: f64,
    /// That of the first query, which in a new session also pages in the weights.
    pub first_query_seconds: f64,
}

impl From<EncoderSpeed> for Timing {
    /// The batch stands for the prompt, and nothing is decoded.
    fn from(speed: EncoderSpeed) -> Self {
        let EncoderWorkload { texts, text_tokens, .. } = speed.workload;
        Self {
            prompt_tokens: texts * text_tokens,
            new_tokens: 0,
            first_token_seconds: speed.first_query_seconds,
            prompt_tokens_per_second: speed.texts_per_second * text_tokens as f64,
            decode_tokens_per_second: None,
            uncached_tokens_per_second: None,
        }
    }
}

/// Times a batch and a query.
pub fn time_encoder(
    encoder: &mut Encoder,
    workload: EncoderWorkload,
) -> Result<EncoderSpeed, Error> {
    let limit = encoder.framer().config().max_tokens;
    // A sentence has more than eight tokens.
    let sample = |tokens: usize| {
        let text = Text::new(TEXT.repeat(tokens.min(limit).div_ceil(8)));
        encoder.framer().sample(&text, "", tokens)
    };
    let (text, query) = (sample(workload.text_tokens)?, sample(workload.query_tokens)?);
    let workload =
        EncoderWorkload { text_tokens: text.len(), query_tokens: query.len(), ..workload };
    let mut median = |samples: &[&Vec<u32>], passes: usize| {
        let mut seconds = Vec::new();
        for _ in 0..passes {
            let started = Instant::now();
            encoder.run(samples)?;
            seconds.push(started.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok::<_, Error>(seconds[passes / 2])
    };
    let first_query_seconds = median(&[&query], 1)?;
    let batch_seconds = median(&vec![&text; workload.texts], BATCH_PASSES)?;
    Ok(EncoderSpeed {
        workload,
        texts_per_second: workload.texts as f64 / batch_seconds,
        query_seconds: median(&[&query], QUERY_PASSES)?,
        first_query_seconds,
    })
}
