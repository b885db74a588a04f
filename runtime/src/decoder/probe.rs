//! Replays one probe of a model's fingerprint as it loads, so that a kernel or a rewrite that is
//! wrong on this device does not go unnoticed.

use std::{fs, io};

use ortq_graph::Model;
use serde::Deserialize;

use super::{Decoder, Keep};
use crate::{Error, Result, SessionOptions};

/// The file in a model's directory that records its outputs when it was made.
pub const FINGERPRINT_FILE: &str = "fingerprint.json";
/// The mean over the probe's tokens. Other kernels' rounding stays far under it, and a wrong
/// position, mask or weight layout is far over it.
const MAX_PROBE_KL: f64 = 0.05;

/// The keys of [`FINGERPRINT_FILE`] that a replay needs.
#[derive(Deserialize)]
struct Record {
    setting: Setting,
    probes: Vec<Probe>,
}

#[derive(Deserialize)]
struct Setting {
    /// SHA-256 of the graph with its weights.
    model: String,
}

#[derive(Deserialize)]
struct Probe {
    prompt_tokens: Vec<u32>,
    greedy_tokens: Vec<u32>,
    top: Vec<Vec<(u32, f32)>>,
}

/// Calls `load`, and calls it again with stock kernels if its decoder does not match the fingerprint.
pub(super) fn load_verified(
    load: impl Fn(&SessionOptions) -> Result<Decoder>,
    options: &SessionOptions,
) -> Result<Decoder> {
    let mut decoder = load(options)?;
    let Some(mismatch) = find_mismatch(&mut decoder)? else { return Ok(decoder) };
    drop(decoder);
    if options.stock_kernels {
        return Err(Error::Cuda(mismatch));
    }
    let mut decoder =
        load_verified(load, &SessionOptions { stock_kernels: true, ..options.clone() })?;
    decoder.main.loaded.fallback = Some(mismatch);
    Ok(decoder)
}

/// `None` also if the directory has no fingerprint, or one of another graph or other weights.
fn find_mismatch(decoder: &mut Decoder) -> Result<Option<String>> {
    let path = decoder.files.folder.join(FINGERPRINT_FILE);
    let record: Record = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => serde_json::from_slice(&bytes.map_err(|error| Error::file(&path, error))?)
            .map_err(|error| Error::file(&path, format!("not a fingerprint: {error}")))?,
    };
    let Some(probe) = record.probes.first() else { return Ok(None) };
    let kl = measure_kl(decoder, probe);
    // Hashing reads every weight, so it is left until the probe has failed.
    if kl.as_ref().is_ok_and(|&kl| kl <= MAX_PROBE_KL)
        || Model::load(&decoder.files.graph)?.content_hash()? != record.setting.model
    {
        return Ok(None);
    }
    Ok(Some(format!(
        "the first probe of {FINGERPRINT_FILE} gives KL {:.3} from its record (limit {MAX_PROBE_KL})",
        kl?
    )))
}

fn measure_kl(decoder: &mut Decoder, probe: &Probe) -> Result<f64> {
    let mut cache = decoder.cache(probe.prompt_tokens.len() + probe.greedy_tokens.len());
    let inputs = [probe.prompt_tokens.as_slice()].into_iter().chain(probe.greedy_tokens.chunks(1));
    let mut total = 0.0;
    for (tokens, recorded) in inputs.zip(&probe.top) {
        let logits = decoder.feed(&mut cache, tokens, Keep::Last)?;
        total += compute_coarse_kl(recorded, logits.last());
    }
    Ok(total / probe.top.len().max(1) as f64)
}

/// KL(recorded ‖ softmax(`logits`)) over the `recorded` tokens and log-probabilities, with all other
/// tokens as one outcome. `logits` may already be log-probabilities.
pub fn compute_coarse_kl(recorded: &[(u32, f32)], logits: &[f32]) -> f64 {
    const MIN_REST: f64 = 1e-6;
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
    let (mut kl, mut expected_rest, mut actual_rest) = (0.0, 1.0, 1.0);
    for &(token, expected) in recorded {
        let logit = logits.get(token as usize).map_or(f32::NEG_INFINITY, |logit| logit - peak);
        let (expected, actual) = (f64::from(expected), f64::from(logit) - total.ln());
        kl += expected.exp() * (expected - actual);
        expected_rest -= expected.exp();
        actual_rest -= actual.exp();
    }
    let [expected_rest, actual_rest] =
        [expected_rest, actual_rest].map(|rest| f64::max(rest, MIN_REST));
    (kl + expected_rest * (expected_rest / actual_rest).ln()).abs()
}

#[cfg(test)]
mod tests;
