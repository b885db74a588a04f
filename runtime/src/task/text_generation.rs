//! Predicting the next token: judged by the KL divergence of the logits at every position.

use std::path::Path;

use ndarray::ArrayView2;
use ortq_graph::{Graph, Signature, Tensor, ValueId};

use super::contract::Task;
use crate::{Result, mean_kl, prompt_feeds};

struct TextGeneration<'a> {
    graph: &'a Graph,
    folder: Option<&'a Path>,
    logits: ValueId,
}

pub(super) fn recognize<'a>(
    graph: &'a Graph,
    folder: Option<&'a Path>,
) -> Option<Box<dyn Task + 'a>> {
    let logits = Signature::of(graph).logits?.value;
    Some(Box::new(TextGeneration { graph, folder, logits }))
}

impl Task for TextGeneration<'_> {
    fn feeds(&self, sample: &[u32]) -> Result<Vec<(String, Tensor)>> {
        prompt_feeds(self.graph, sample, self.folder)
    }

    fn compared_output(&self) -> ValueId {
        self.logits
    }

    fn divergence(&self, reference: ArrayView2<f32>, candidate: ArrayView2<f32>) -> f64 {
        mean_kl(reference, candidate)
    }
}
