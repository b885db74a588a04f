//! Finds what is wrong with a model, whichever tool made it, and says what to do about it.

mod damage;
mod diagnosis;
mod drift;
mod encoder;
mod finding;
mod fusion;
mod patient;
mod placement;
mod ranking;
mod stopping;
mod sweep;
mod switchboard;
mod template;
mod trace;
mod wiring;

use damage::Evidence;
pub use diagnosis::{Diagnosis, Grade, RankedSite, Ranking, Verdict};
pub use finding::{Finding, Kind, Severity};
use ortq_graph::Model;
use ortq_runtime::{EncoderTask, Generator, Keep, ModelFiles, SessionOptions};
pub use patient::{Examination, Gate};
use patient::{Patient, Readings};

use crate::comparison::matrix;
use crate::{Error, check_same_vocabulary, verify};

/// Examines a model: its graph, its logits at many lengths, its replies, its fingerprint and its
/// sites. What is wrong with the model is a [`Finding`]; an error means that it could not be examined.
pub fn diagnose(examination: &Examination) -> Result<Diagnosis, Error> {
    Ok(grade(examination, None)?.diagnosis)
}

/// As [`diagnose`], with a verdict. Given a `gate`, damage is judged as a job judges it, and not on
/// the examination's short text.
pub fn grade(examination: &Examination, gate: Option<Gate>) -> Result<Grade, Error> {
    let files = ModelFiles::locate(examination.model)?;
    let model = Model::load(&files.graph)?;
    model.graph.validate()?;
    let (task, usual) =
        (EncoderTask::of(&model.graph, Some(&files.folder))?, wiring::usual_max_kl(&model.graph));
    let usual = task.map_or(usual, |task| crate::max_kl::for_encoder(task, usual));
    let max_kl = examination.max_kl.unwrap_or(usual);
    let diagnosis = Diagnosis { max_kl, ..Diagnosis::default() };
    let mut patient = Patient { examination, files, model, diagnosis, judged_kl: None };

    placement::examine(&mut patient)?;
    fusion::examine_patterns(&mut patient)?;
    let examined = match task {
        Some(task) => encoder::examine(&mut patient, task, gate),
        None => examine_behaviour(&mut patient, gate),
    };
    // The checks take a pass that fails for a symptom, which a cancelled one is not.
    examination.runtime.check_cancelled()?;
    match examined {
        Err(Error::Runtime(_)) if patient.has(Kind::RunFailure) => {}
        // A graph that ONNX Runtime cannot run is a diagnosis too, once its cause is known.
        Err(Error::Runtime(error)) if !patient.diagnosis.is_healthy() => patient.report(
            Finding::fault(
                Kind::RunFailure,
                format!("The model cannot be examined further: {error}"),
            )
            .cause("Probably the faults found in its graph.")
            .remedy("Mend those, and run the doctor again."),
        ),
        other => other?,
    }
    patient.diagnosis.findings.sort_by_key(|finding| finding.severity);
    Ok(Grade::of(patient.diagnosis, patient.judged_kl))
}

/// The checks that run the model.
fn examine_behaviour(patient: &mut Patient, gate: Option<Gate>) -> Result<(), Error> {
    let &Examination { runtime, options, model, text, .. } = patient.examination;
    patient.progress("loading the model", 0, 0);
    // A file is judged as any client runs it.
    let stock = SessionOptions { stock_kernels: true, ..options.clone() };
    let open = |path| Generator::open(runtime, path, &stock);
    let mut generator = open(model)?;
    let mut reference = patient.examination.reference.map(open).transpose()?;
    let contexts = reference.iter_mut().chain([&mut generator]);
    let context = contexts.filter_map(|model| model.decoder_mut().context_length()).min();
    let tokens = &text[..text.len().min(context.unwrap_or(usize::MAX))];
    if tokens.len() < 2 {
        return Err(Error::NothingScored);
    }
    if let Some(reference) = &mut reference {
        check_same_vocabulary(reference, &mut generator, tokens)?;
    }

    let read = |model: &mut Generator, tokens: &[u32]| {
        Ok::<_, Error>(matrix(&model.decoder_mut().logits(tokens, Keep::All)?)?.to_owned())
    };
    let readings = Readings {
        tokens,
        own: read(&mut generator, tokens)?,
        reference: reference.as_mut().map(|reference| read(reference, tokens)).transpose()?,
    };
    if let Some(expected) = &readings.reference {
        if expected.iter().any(|logit| !logit.is_finite()) {
            return Err(Error::NonFiniteReference);
        }
        let kl = patient.task()?.divergence(expected.view(), readings.own.view());
        patient.diagnosis.kl = Some(kl);
    }
    let broken_passes = sweep::examine(patient, generator.decoder_mut(), &readings)?;
    template::examine(patient, &generator, reference.as_ref())?;
    let broken_replies = stopping::examine(patient, &mut generator, reference.as_mut())?;
    let broken = broken_passes.or(broken_replies);
    let verified = match (gate, &mut reference, &broken) {
        (Some(Gate::Run(text)), Some(reference), None) => {
            let sequences = text.sequences();
            let float_logits = |index: usize| read(reference, &sequences[index]);
            let progress = |done, total| patient.progress("running the gate", done, total);
            Some(verify(generator.decoder_mut(), text, float_logits, &progress)?)
        }
        _ => None,
    };

    // The rest opens sessions of its own, which should not add to these two.
    drop((generator, reference));
    let is_as_made = drift::examine(patient)?;
    if let Some(broken) = broken {
        trace::report(patient, &broken);
    }
    fusion::examine_kernels(patient)?;
    let activations_kl = ranking::examine(patient, &readings)?;
    let recorded = match gate {
        Some(Gate::Recorded(recorded)) if is_as_made => Some(recorded),
        _ => None,
    };
    let verified = verified.as_ref();
    damage::judge(patient, Evidence { verified, recorded, activations_kl, tokens: tokens.len() });
    Ok(())
}
