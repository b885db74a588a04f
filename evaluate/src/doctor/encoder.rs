//! The checks that run an embedder, a reranker or a classifier.

use std::path::Path;

use ndarray::Array2;
use ortq_graph::Model;
use ortq_runtime::{Encoder, EncoderTask, ModelFiles, Session, SessionOptions, find_task};

use super::diagnosis::Ranking;
use super::finding::{Finding, Kind, Severity, count};
use super::patient::{Gate, Patient, Readings};
use super::trace::{self, BrokenPass, Pass};
use super::{damage, fusion, ranking, wiring};
use crate::{EncoderScore, EncoderTrial, Error, max_kl};

/// The texts are the gate's, or else the examination's one.
pub(super) fn examine(
    patient: &mut Patient,
    task: EncoderTask,
    gate: Option<Gate>,
) -> Result<(), Error> {
    let examination = patient.examination;
    let samples = match gate {
        Some(Gate::Run(text)) => text.windows.clone(),
        _ => vec![(String::new(), examination.text.to_vec())],
    };
    patient.progress("loading the model", 0, 0);
    // A file is judged as any client runs it.
    let stock =
        SessionOptions { stock_kernels: true, one_shot: true, ..examination.options.clone() };
    let open = |path| Encoder::open(examination.runtime, path, &stock);
    let mut own = open(examination.model)?;
    let results = own.run(&samples.iter().map(|(_, ids)| ids).collect::<Vec<_>>())?;
    if let Some(index) = results.iter().position(|one| one.iter().any(|value| !value.is_finite())) {
        let tokens = samples[index].1.clone();
        let occasions = format!("on a text of {} tokens", tokens.len());
        trace::report(patient, &BrokenPass { tokens, pass: Pass::Prompt, occasions });
        return fusion::examine_kernels(patient);
    }
    let trial = match examination.reference {
        Some(path) => {
            let mut reference = open(path)?;
            crate::check_same_tokens(reference.framer(), own.framer())?;
            EncoderTrial::of(&mut reference, samples)?
        }
        None => EncoderTrial::new(task, samples, results)?,
    };
    let (score, _) =
        trial.score(&mut own, &|done, total| patient.progress("running the texts", done, total))?;
    let typical = trial.typical_sample(&mut own)?;
    drop(own);
    examine_batches(patient, &score);
    fusion::examine_kernels(patient)?;

    let limit = patient.diagnosis.max_kl;
    let activations = rank(patient, &trial, typical)?;
    let EncoderScore { measure, agreement_measure, texts, .. } = &score;
    let (error, basis) = match (examination.reference, activations) {
        (Some(_), _) => {
            patient.diagnosis.kl = Some(score.error);
            let kept = 100.0 * score.agreement;
            (
                score.error,
                format!("the reference on {texts} texts ({agreement_measure}: {kept:.1}%)"),
            )
        }
        (None, activations) => {
            if wiring::is_quantized(&patient.model.graph) {
                patient.report(damage::unmeasured(measure, limit));
            }
            let Some(error) = activations else { return Ok(()) };
            (error, "its own graph with float activations on one text".to_owned())
        }
    };
    patient.checked(format!("{measure} from {basis}: {error:.5}, against a limit of {limit}"));
    // The verdict's scale is a language model's.
    patient.judged_kl = Some(error * max_kl::W8A8 / max_kl::for_encoder(task, max_kl::W8A8));
    if error > limit {
        let summary = format!("The {measure} from {basis} is {error:.4}; the limit is {limit}.");
        let finding = Finding::fault(Kind::Damage, summary);
        let finding = damage::explain(finding, patient.diagnosis.ranking.as_ref(), measure, limit);
        patient.report(finding);
    }
    Ok(())
}

fn examine_batches(patient: &mut Patient, score: &EncoderScore) {
    let EncoderScore { measure, batch_error, texts, .. } = score;
    patient.checked(format!(
        "{} alone and in padded batches: {measure} {batch_error:.5} between the two",
        count(*texts, "text")
    ));
    let graph = &patient.model.graph;
    let dynamic = graph.nodes().filter(|(_, node)| node.op_type.starts_with("DynamicQuantize"));
    let nodes: Vec<_> = dynamic.map(|(_, node)| wiring::label(graph, node)).collect();
    let summary = format!(
        "A text's result changes with the others in its batch, by {measure} {batch_error:.4}."
    );
    if !nodes.is_empty() {
        patient.report(
            Finding::new(Severity::Warning, Kind::BatchDependence, summary)
                .cause(
                    "Dynamic quantization takes one range for a whole batch, its padding included.",
                )
                .remedy("Quantize statically, or run one text at a time.")
                .nodes(nodes),
        );
    } else if *batch_error > patient.diagnosis.max_kl {
        patient.report(
            Finding::fault(Kind::BatchDependence, summary)
                .cause(
                    "Padding reaches the real tokens: the attention mask is lost, or rounded away.",
                )
                .remedy(
                    "Export the model again with its attention_mask, and leave the mask in float.",
                ),
        );
    }
}

/// Ranks the sites on one text. With no reference, returns the error that rounding activations adds.
fn rank(patient: &mut Patient, trial: &EncoderTrial, tokens: &[u32]) -> Result<Option<f64>, Error> {
    let output = patient.model.graph.value(patient.task()?.compared_output()).name().to_owned();
    let read = |path| output_of(patient, path, &output, tokens);
    let Some(own) = read(patient.examination.model)? else { return Ok(None) };
    let reference = patient.examination.reference.map(read).transpose()?.flatten();

    // The ranking works in the task's divergence, which for a reranker is not yet its error.
    let limit = patient.diagnosis.max_kl;
    let task = patient.task()?;
    let on_this_text = reference.as_ref().map(|exact| task.divergence(exact.view(), own.view()));
    drop(task);
    (patient.diagnosis.max_kl, patient.diagnosis.kl) = (trial.as_divergence(limit), on_this_text);
    let activations = ranking::examine(patient, &Readings { tokens, own, reference });
    (patient.diagnosis.max_kl, patient.diagnosis.kl) = (limit, None);
    if let Some(Ranking { sites, kl_sites, kl_elsewhere, kl_excluded, .. }) =
        &mut patient.diagnosis.ranking
    {
        let figures = sites.iter_mut().flat_map(|site| &mut site.kl).chain(kl_elsewhere);
        figures.chain([kl_sites, kl_excluded]).for_each(|figure| *figure = trial.as_error(*figure));
    }
    Ok(activations?.map(|divergence| trial.as_error(divergence)))
}

/// One of a graph's own outputs, if it has one of this name.
fn output_of(
    patient: &Patient,
    path: &Path,
    name: &str,
    tokens: &[u32],
) -> Result<Option<Array2<f32>>, Error> {
    let files = ModelFiles::locate(path)?;
    let feeds = find_task(&Model::load(&files.graph)?.graph, Some(&files.folder))?.feeds(tokens)?;
    let examination = patient.examination;
    let outputs =
        Session::open(examination.runtime, &files.graph, examination.options)?.run(&feeds)?;
    let found = outputs.into_iter().find(|(own, _)| own == name);
    Ok(found.map(|(_, tensor)| tensor.to_matrix()).transpose()?)
}
