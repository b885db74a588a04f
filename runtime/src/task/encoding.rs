//! Embedding, reranking, classifying and answering: one pass over a text, judged by the measure of each.

use std::path::Path;

use ndarray::{Array2, ArrayView2, Axis};
use ortq_graph::{Graph, Signature, Tensor, ValueId};

use super::contract::Task;
use super::encoder_feeds::Feeder;
use super::encoder_task::{EncoderTask, result_of};
use crate::{Result, mean_kl};

struct Encoding<'a> {
    graph: &'a Graph,
    task: EncoderTask,
    result: ValueId,
}

pub(super) fn recognize<'a>(
    graph: &'a Graph,
    folder: Option<&'a Path>,
) -> Option<Box<dyn Task + 'a>> {
    let task = EncoderTask::of(graph, folder).ok()??;
    Some(Box::new(Encoding { graph, task, result: result_of(&Signature::of(graph))?.value }))
}

impl Task for Encoding<'_> {
    /// A sample is run by itself, so padding never reaches a range or a measure.
    fn feeds(&self, sample: &[u32]) -> Result<Vec<(String, Tensor)>> {
        Feeder::new(self.graph)?.feeds(&[sample], 0, 0)
    }

    fn compared_output(&self) -> ValueId {
        self.result
    }

    fn divergence(&self, reference: ArrayView2<f32>, candidate: ArrayView2<f32>) -> f64 {
        self.task.divergence(reference, candidate)
    }
}

impl EncoderTask {
    /// What [`Self::divergence`] is called.
    pub fn divergence_name(self) -> &'static str {
        match self {
            Self::Embedding => "1 - cosine",
            Self::Reranking | Self::Regression => "squared error",
            Self::QuestionAnswering => "span KL",
            _ => "KL",
        }
    }

    /// How far one text's result is from the float model's: 1 - cosine for an embedder, the squared
    /// difference for a reranker or a regression model, the KL divergence for a classifier, which is
    /// averaged over tokens, and for question answering the mean of those of the answer's start and
    /// end. Infinite if the shapes differ or a value is not finite.
    pub fn divergence(self, reference: ArrayView2<f32>, candidate: ArrayView2<f32>) -> f64 {
        if reference.dim() != candidate.dim() || reference.is_empty() {
            return f64::INFINITY;
        }
        let [exact, got] = [reference.view(), candidate.view()].map(|rows| rows.mapv(f64::from));
        let divergence = match self {
            // A graph that does not pool gives a row for each token.
            Self::Embedding => {
                let [exact, got] = [exact, got].map(|rows| rows.sum_axis(Axis(0)));
                let cosine = exact.dot(&got) / (exact.dot(&exact) * got.dot(&got)).sqrt();
                if exact == got { 0.0 * exact.sum() } else { 1.0 - cosine }
            }
            Self::Reranking => (exact - got).pow2().sum(),
            Self::Regression => (exact - got).pow2().sum() / reference.ncols() as f64,
            // A graph without `span_logits` is compared by one row of start logits.
            Self::QuestionAnswering if reference.nrows() == 1 => mean_kl(reference, candidate),
            Self::QuestionAnswering => {
                let [exact, got] = [reference.t(), candidate.t()];
                mean_kl(exact.as_standard_layout().view(), got.as_standard_layout().view())
            }
            Self::MultiLabelClassification => {
                let [exact, got] = [reference.view(), candidate.view()].map(against_zero);
                mean_kl(exact.view(), got.view()) * reference.ncols() as f64
            }
            Self::Classification | Self::TokenClassification => mean_kl(reference, candidate),
        };
        if divergence.is_finite() { divergence.max(0.0) } else { f64::INFINITY }
    }
}

/// A sigmoid is the softmax of its logit and zero.
fn against_zero(logits: ArrayView2<f32>) -> Array2<f32> {
    logits.iter().map(|logit| [*logit, 0.0]).collect::<Vec<_>>().into()
}
