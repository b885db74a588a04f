//! Runs prompts of many lengths, with and without the cache. Kernels change with the length.

use ndarray::s;
use ortq_runtime::{Decoder, Keep, Logits, mean_kl};

use super::finding::{Finding, Kind};
use super::patient::{Patient, Readings};
use super::trace::{BrokenPass, Pass};
use super::wiring;
use crate::Error;
use crate::comparison::matrix;

/// The mean KL between two ways to one position that rounding alone explains.
const FLOAT_TOLERANCE: f64 = 1e-3;
const QUANTIZED_TOLERANCE: f64 = 0.1;
/// One position may be this many times further off.
const SINGLE_POSITION_FACTOR: f64 = 20.0;

/// Each power of two with its neighbours, below `limit`.
fn lengths(limit: usize) -> Vec<usize> {
    let powers = (1..usize::BITS).map(|power| 1usize << power).take_while(|power| *power <= limit);
    let mut lengths: Vec<_> = powers.flat_map(|power| [power - 1, power, power + 1]).collect();
    lengths.dedup();
    lengths.retain(|length| *length < limit);
    lengths
}

/// For each length, the KL from the same position of the longest pass.
type Distances = Vec<(usize, f64)>;

/// Returns the first pass that gave NaN or infinity, if any did.
pub(super) fn examine(
    patient: &mut Patient,
    decoder: &mut Decoder,
    readings: &Readings,
) -> Result<Option<BrokenPass>, Error> {
    let Readings { tokens, own: longest, .. } = readings;
    let lengths = lengths(tokens.len());
    let (mut uncached, mut cached) = (Distances::new(), Distances::new());
    let mut broken: Vec<(usize, Pass)> = Vec::new();
    let (mut done, total) = (0, lengths.iter().sum());
    for &length in &lengths {
        patient.progress("sweeping prompt lengths", done, total);
        let mut judge = |logits: Logits, pass: Pass, distances: &mut Distances| {
            let position = if pass == Pass::CachedStep { length } else { length - 1 };
            let expected = longest.slice(s![position..=position, ..]);
            if logits.last().iter().any(|logit| !logit.is_finite()) {
                broken.push((length, pass));
            } else if expected.iter().all(|logit| logit.is_finite()) {
                distances.push((length, mean_kl(expected, matrix(&logits)?)));
            }
            Ok::<_, Error>(())
        };
        let prompt = decoder.logits(&tokens[..length], Keep::Last);
        judge(
            prompt.map_err(|error| failed(patient, error, length, Pass::Prompt))?,
            Pass::Prompt,
            &mut uncached,
        )?;
        if decoder.has_cache() {
            let mut cache = decoder.cache(length + 1);
            let step = decoder
                .feed(&mut cache, &tokens[..length], Keep::Last)
                .and_then(|_| decoder.feed(&mut cache, &tokens[length..=length], Keep::Last))
                .map_err(|error| failed(patient, error, length, Pass::CachedStep))?;
            judge(step, Pass::CachedStep, &mut cached)?;
        }
        done += length;
    }
    if longest.iter().any(|logit| !logit.is_finite()) {
        broken.push((tokens.len(), Pass::Prompt));
    }

    report_disagreements(patient, &uncached, &cached);
    let ways =
        if decoder.has_cache() { "cached and uncached" } else { "uncached (it has no cache)" };
    patient.checked(format!(
        "{} prompt lengths from 1 to {}, {ways}",
        lengths.len() + 1,
        tokens.len()
    ));
    Ok(broken.first().map(|&(length, pass)| BrokenPass {
        tokens: tokens[..length + usize::from(pass == Pass::CachedStep)].to_vec(),
        pass,
        occasions: occasions(&broken),
    }))
}

/// Reports a pass that fails, in a model whose longest one ran.
fn failed(patient: &mut Patient, error: ortq_runtime::Error, length: usize, pass: Pass) -> Error {
    let remedy = match pass {
        Pass::Prompt => {
            "Export the model again with dynamic lengths, or try another ONNX Runtime with --ort-library."
        }
        Pass::CachedStep => {
            "Export the model again. Generating without the cache avoids the fault meanwhile."
        }
    };
    let summary = format!("The model fails to run {}.", occasions(&[(length, pass)]));
    patient
        .report(Finding::fault(Kind::RunFailure, summary).cause(error.to_string()).remedy(remedy));
    error.into()
}

fn occasions(broken: &[(usize, Pass)]) -> String {
    let ways = [(Pass::Prompt, "for prompts of"), (Pass::CachedStep, "at the cached step after")];
    let phrases = ways.into_iter().filter_map(|(way, phrase)| {
        let lengths = broken.iter().filter(|(_, pass)| *pass == way).map(|(length, _)| *length);
        Some(list(lengths))
            .filter(|list| !list.is_empty())
            .map(|list| format!("{phrase} {list} tokens"))
    });
    phrases.collect::<Vec<_>>().join(", and ")
}

fn list(lengths: impl Iterator<Item = usize>) -> String {
    lengths.map(|length| length.to_string()).collect::<Vec<_>>().join(", ")
}

fn report_disagreements(patient: &mut Patient, uncached: &Distances, cached: &Distances) {
    let is_quantized = wiring::is_quantized(&patient.model.graph);
    let tolerance = if is_quantized { QUANTIZED_TOLERANCE } else { FLOAT_TOLERANCE };
    let mean = |distances: &Distances| {
        distances.iter().map(|(_, kl)| kl).sum::<f64>() / distances.len().max(1) as f64
    };
    let describe = |distances: &Distances, tolerance: f64| {
        let is_far = distances.iter().any(|(_, kl)| *kl > SINGLE_POSITION_FACTOR * tolerance);
        let off = distances.iter().filter(|(_, kl)| *kl > tolerance).map(|(length, _)| *length);
        (is_far || mean(distances) > tolerance)
            .then(|| format!("mean KL {:.3}, at lengths {}", mean(distances), list(off)))
    };
    if let Some(where_off) = describe(uncached, tolerance) {
        let summary =
            format!("A token's prediction changes with the prompt's length: {where_off}.");
        patient.report(
            Finding::fault(Kind::LengthDependence, summary)
                .cause("Later tokens reach earlier ones, through a damaged mask or scales taken at run time; or a kernel is wrong at some lengths; or rounding is so coarse that the least difference grows.")
                .remedy("Mend any faults in the graph first. If there are none, try another ONNX Runtime with --ort-library."),
        );
    }
    // What is already wrong without the cache is not the cache's fault.
    if let Some(where_off) = describe(cached, tolerance.max(2.0 * mean(uncached))) {
        let summary = format!("Cached steps disagree with the prompt pass: {where_off}.");
        patient.report(
            Finding::fault(Kind::CacheDisagreement, summary)
                .cause("The cache is quantized with wrong ranges, or the graph's positions or mask ignore it. Replies start well and then loop.")
                .remedy("Keep the cache in float, or export the model again."),
        );
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn lengths_surround_each_power_of_two_and_leave_room_for_a_step() {
        assert_eq!(super::lengths(17), [1, 2, 3, 4, 5, 7, 8, 9, 15, 16]);
        assert!(super::lengths(300).ends_with(&[127, 128, 129, 255, 256, 257]));
    }
}
