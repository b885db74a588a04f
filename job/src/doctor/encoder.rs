//! The texts that an encoder is examined on.

use std::path::Path;

use anyhow::Result;
use ortq_evaluate::VerificationText;
use ortq_runtime::{EncoderTask, Framer};

/// Those of a default job's gate.
#[cfg(feature = "full")]
pub(super) fn texts(folder: &Path, task: EncoderTask, _: &str) -> Result<VerificationText> {
    let tokens = crate::request::GateSettings::default().tokens;
    let (sources, _) =
        ortq_calibrate::scoring_texts(&Default::default(), &Framer::open(folder, task)?, tokens)?;
    Ok(of_samples(sources.into_iter().flat_map(|source| source.windows)))
}

/// Pieces of `probe`, since the edge build has no corpus.
#[cfg(not(feature = "full"))]
pub(super) fn texts(folder: &Path, task: EncoderTask, probe: &str) -> Result<VerificationText> {
    use ortq_runtime::{Purpose, Text};
    let paragraphs: Vec<_> = probe.split("\n\n").map(Text::new).collect();
    let samples =
        Framer::open(folder, task)?.samples((&paragraphs, true), Purpose::Trial, 64, 128)?;
    Ok(of_samples(samples.into_iter()))
}

fn of_samples(samples: impl Iterator<Item = Vec<u32>>) -> VerificationText {
    let windows = samples.map(|sample| ("builtin".to_owned(), sample)).collect();
    VerificationText { windows, ..VerificationText::default() }
}
