//! The commands that end a remedy. They name the models as the user did, and run as printed.

use ortq_evaluate::{Diagnosis, Kind};

use super::request::Doctor;
use crate::context::Context;
#[cfg(feature = "full")]
use crate::report::Report;

/// Gives a fault of the cache the command that generates without one.
pub(super) fn add_generation(
    diagnosis: &mut Diagnosis,
    request: &Doctor,
    prompts: &[String],
    context: &Context,
) {
    let mut words = vec!["generate".to_owned(), positional(&request.model), "--no-cache".into()];
    words.extend(prompts.first().map(|prompt| format!("--prompt={prompt}")));
    words.extend(request.raw.then(|| "--raw".to_owned()));
    let Some(command) = command(words, context) else { return };
    for finding in diagnosis.findings.iter_mut().filter(|one| one.kind == Kind::CacheDisagreement) {
        finding.remedy += &format!(" Meanwhile, this avoids it: `{command}`");
    }
}

/// Gives what quantizing did wrong the command that quantizes the reference again. `report` is that
/// of the job that made the model.
#[cfg(feature = "full")]
pub(super) fn add_quantization(
    diagnosis: &mut Diagnosis,
    (request, task): (&Doctor, Option<ortq_runtime::EncoderTask>),
    report: Option<&Report>,
    context: &Context,
) {
    use ortq_evaluate::{Finding, Severity, max_kl};
    use ortq_quantize::Preset;

    let is_cured = |finding: &&mut Finding| {
        use Kind::*;
        finding.severity != Severity::Note
            && matches!(
                finding.kind,
                Damage
                    | BadScale
                    | QuantizedMask
                    | QuantizedSoftmax
                    | QuantizedResidual
                    | QuantizedPositions
                    | UncalibratedCache
                    | Misfused
                    | Unfused
                    | Saturation
                    | BatchDependence
                    | Loop
                    | MissedStop
            )
    };
    // One command cures them all, so it is given once: with the damage, else with the gravest.
    let cured = diagnosis.findings.iter_mut().filter(is_cured);
    let Some(finding) = cured.min_by_key(|finding| finding.kind != Kind::Damage) else { return };
    let Some(reference) = &request.reference else {
        finding.remedy +=
            " With --reference, the doctor gives the command that quantizes it again.";
        return;
    };
    let source = crate::source::resolve(reference, None, &context.progress);
    if !source.is_ok_and(|source| source.load_for_quantizing().is_ok()) {
        return;
    }

    let limit = diagnosis.max_kl;
    let has_failed = |report: &Report| {
        report.preset != Preset::Minmax && !report.gate.verification.failures(limit).is_empty()
    };
    let held_to = |usual| task.map_or(usual, |task| max_kl::for_encoder(task, usual));
    // The smallest preset that is held to this limit, unless our own recipe has just missed it.
    let preset = match limit {
        _ if report.is_some_and(has_failed) => "w8",
        _ if limit >= held_to(max_kl::W4) => "w4",
        _ if limit >= held_to(max_kl::W8A8) => "w8a8",
        _ => "w8",
    };
    let mut names =
        (1..).map(|n| if n == 1 { "requantized".into() } else { format!("requantized-{n}") });
    let output = names.find(|name: &String| std::fs::symlink_metadata(name).is_err());
    let mut words =
        vec!["quantize".into(), positional(reference), "--preset".into(), preset.into()];
    if request.provider == ortq_runtime::Provider::Cuda {
        words.extend(["--target".into(), "cuda".into()]);
    }
    words.extend(request.max_kl.into_iter().flat_map(|kl| ["--max-kl".into(), kl.to_string()]));
    words.extend(output.into_iter().flat_map(|name| ["-o".into(), name]));
    if let Some(command) = command(words, context) {
        finding.remedy +=
            &format!(" This quantizes the reference again, under the gate: `{command}`");
    }
}

/// A path that starts with a hyphen would be read as a flag.
fn positional(name: &str) -> String {
    if name.starts_with('-') { format!("./{name}") } else { name.to_owned() }
}

/// For a POSIX shell. `None` if a word could not be shown on one line as it is.
fn command(mut words: Vec<String>, context: &Context) -> Option<String> {
    if let Some(library) = &context.ort_library {
        words.extend(["--ort-library".to_owned(), positional(library.to_str()?)]);
    }
    let line = shlex::try_join(words.iter().map(String::as_str)).ok()?;
    (!line.contains(char::is_control)).then(|| format!("ortq {line}"))
}
