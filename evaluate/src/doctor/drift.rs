//! Replays the fingerprint, and tells real drift from a near-tie that fell the other way.

use ortq_runtime::{Generator, compute_coarse_kl};

use super::finding::{Finding, Kind, Severity};
use super::patient::{Examination, Patient};
use crate::fingerprint::{Fingerprint, Probe, Setting, likeliest};
use crate::replies::follow;
use crate::{Error, max_kl};

/// Another processor's rounding moves a quantized model by about as much as quantizing did.
const MAX_DRIFT_KL: f64 = max_kl::W8A8;

/// Returns whether the graph and its weights are known to be those that a job wrote.
pub(super) fn examine(patient: &mut Patient) -> Result<bool, Error> {
    let Some(stored) = Fingerprint::load(&patient.files.folder)? else { return Ok(false) };
    patient.progress("replaying the fingerprint", 0, 0);
    let Examination { runtime, options, model, .. } = patient.examination;
    // On the kernels that it was recorded with, which need not be the stock ones.
    let generator = &mut Generator::open(runtime, model, options)?;
    let now = Setting::observe(&patient.files, runtime, options.provider)?;
    let changes = now.changes_since(&stored.setting);
    let cause = match changes.as_slice() {
        [] => "Nothing that was recorded has changed: look to the library's build or the hardware."
            .to_owned(),
        changes => format!("Since the model was made: {}.", changes.join("; ")),
    };
    let restore =
        "Restore what changed, or run the job again here so that its gate judges the result.";

    let mut replay = Replay::default();
    for probe in &stored.probes {
        replay.run(generator, probe)?;
    }
    let kl = replay.kls.iter().sum::<f64>() / replay.kls.len().max(1) as f64;
    let flips = replay.flips.join("; ");
    if replay.retokenized {
        let finding = Finding::fault(Kind::Drift, "The probe prompts now become other tokens.");
        patient
            .report(finding.cause(&cause).remedy("Restore the tokenizer and the chat template."));
    }
    let finding = if kl > MAX_DRIFT_KL || kl.is_nan() {
        let flips = if flips.is_empty() { flips } else { format!(": {flips}") };
        let summary = format!("The model has drifted from its fingerprint by KL {kl:.4}{flips}.");
        Some(Finding::fault(Kind::Drift, summary).remedy(restore))
    } else if !flips.is_empty() {
        let summary =
            format!("Other text, but from a near-tie and not from drift (KL {kl:.5}): {flips}.");
        let remedy = "None is needed. Test predictions within a tolerance, not the exact text.";
        Some(Finding::new(Severity::Note, Kind::NearTie, summary).remedy(remedy))
    } else {
        None
    };
    patient.diagnosis.findings.extend(finding.map(|finding| finding.cause(&cause)));
    if !now.same_model(&stored.setting) && kl <= MAX_DRIFT_KL {
        let summary =
            "This is not the file that passed the gate, though it answers the probes alike.";
        let finding = Finding::new(Severity::Warning, Kind::Drift, summary);
        patient.report(finding.cause(&cause).remedy(restore));
    }
    let changes =
        if changes.is_empty() { "nothing changed".to_owned() } else { changes.join("; ") };
    patient.checked(format!("the fingerprint: KL {kl:.5} from the record; {changes}"));
    Ok(now.same_model(&stored.setting))
}

#[derive(Default)]
struct Replay {
    kls: Vec<f64>,
    /// A phrase for each reply that now differs.
    flips: Vec<String>,
    retokenized: bool,
}

impl Replay {
    fn run(&mut self, generator: &mut Generator, probe: &Probe) -> Result<(), Error> {
        let Probe { prompt, prompt_tokens, greedy_tokens, .. } = probe;
        self.retokenized |= generator.tokenizer().encode_prompt(prompt).ok() != probe.templated;
        let mut flip = None;
        follow(generator.decoder_mut(), prompt_tokens, greedy_tokens, |step, now| {
            self.kls.extend(probe.top.get(step).map(|then| compute_coarse_kl(then, now)));
            let chosen = greedy_tokens[step];
            if let Some(&(top, best)) = likeliest(now).first()
                && top != chosen
            {
                flip.get_or_insert((step + 1, best - log_probability(now, chosen)));
            }
        })?;
        self.flips.extend(flip.map(|(token, margin)| {
            format!("the greedy reply to {prompt:?} changes at token {token}, by a margin of {margin:.3}")
        }));
        if self.kls.iter().any(|kl| !kl.is_finite()) {
            return Ok(());
        }

        let found = probe.search(generator)?;
        if found != probe.beam_tokens {
            let mut score = |tokens: &[u32]| {
                let mut total = 0.0;
                let add = |step: usize, now: &[f32]| total += log_probability(now, tokens[step]);
                follow(generator.decoder_mut(), prompt_tokens, tokens, add)?;
                Ok::<_, Error>(total / tokens.len().max(1) as f32)
            };
            // The search can lose the recorded reply early, and end on one that scores less.
            let gain = score(&found)? - score(&probe.beam_tokens)?;
            let (margin, side) = (gain.abs(), if gain < 0.0 { "lower" } else { "higher" });
            self.flips.push(format!(
                "beam search on {prompt:?} picks another reply, which scores {margin:.3} a token {side}"
            ));
        }
        Ok(())
    }
}

fn log_probability(all: &[f32], token: u32) -> f32 {
    all.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY)
}
