//! Rewrites a graph as it loads, so that one file is fast on every processor and runs on CUDA.

use std::path::Path;

use ort::operator::OperatorDomain;
use ortq_graph::{Graph, Model};

use super::{own_kernels, saturation, signed, weight_only};
use crate::{Provider, Result, SessionOptions};

pub(crate) struct Adapted {
    /// With the inputs and outputs that the session will have, and none of ortq's own operators.
    pub graph: Graph,
    /// What to load in place of the file.
    pub rewritten: Option<Rewritten>,
    /// Why the file is not rewritten for speed, if that was tried.
    pub fallback: Option<String>,
}

pub(crate) struct Rewritten {
    pub model: Model,
    /// Those of ortq's own that the graph now needs.
    pub operators: Option<OperatorDomain>,
    /// The file as written gives the same results, only more slowly.
    pub is_optional: bool,
}

impl Adapted {
    /// For a caller that feeds named tensors: the graph's inputs and outputs keep their types.
    pub fn for_session(path: &Path, options: &SessionOptions) -> Result<Self> {
        Self::for_provider(Model::load(path)?, options.provider, false)
    }

    /// As [`Self::for_session`], for a model that has no file.
    pub fn for_part(model: Model, provider: Provider) -> Result<Self> {
        let mut adapted = Self::for_provider(model.clone(), provider, false)?;
        adapted.rewritten.get_or_insert(Rewritten { model, operators: None, is_optional: false });
        Ok(adapted)
    }

    pub fn for_decoder(path: &Path, options: &SessionOptions) -> Result<Self> {
        Self::for_model(Model::load(path)?, options)
    }

    /// As [`Self::for_decoder`], for a model that has been read from its file.
    pub fn for_model(mut model: Model, options: &SessionOptions) -> Result<Self> {
        if options.unoptimized || options.stock_kernels {
            return Self::for_provider(model, options.provider, true);
        }
        if options.provider == Provider::Cuda {
            let is_changed = adapt_for_cuda(&mut model.graph)?;
            return Ok(Self::from_edited(model, is_changed));
        }
        let choice = own_kernels::Choice::from_environment()?;
        let (rewritten, fallback) = match for_speed(model.clone(), choice, options.threads) {
            Ok(rewritten) => (rewritten, None),
            Err(error) => (None, Some(error.to_string())),
        };
        Ok(Self { graph: model.graph, rewritten, fallback })
    }

    /// For a decoder that is in no file. Its MatMuls are left to ONNX Runtime.
    pub fn for_unsaved_decoder(model: &Model, options: &SessionOptions) -> Result<Self> {
        let mut adapted = Self::for_provider(model.clone(), options.provider, true)?;
        let as_it_is = || Rewritten { model: model.clone(), operators: None, is_optional: false };
        adapted.rewritten.get_or_insert_with(as_it_is);
        Ok(adapted)
    }

    fn for_provider(mut model: Model, provider: Provider, with_cache: bool) -> Result<Self> {
        let is_changed =
            provider == Provider::Cuda && narrow_attention(&mut model.graph, with_cache)?;
        Ok(Self::from_edited(model, is_changed))
    }

    fn from_edited(model: Model, is_changed: bool) -> Self {
        match is_changed {
            true => Self::in_memory(model),
            false => Self { graph: model.graph, rewritten: None, fallback: None },
        }
    }

    /// A model that no file holds.
    pub fn in_memory(model: Model) -> Self {
        let graph = model.graph.clone();
        let rewritten = Some(Rewritten { model, operators: None, is_optional: false });
        Self { graph, rewritten, fallback: None }
    }
}

/// Applies the rewrites that every graph gets on CUDA, unless it is to run as written. Returns
/// whether `graph` changed.
pub(crate) fn adapt_for_cuda(graph: &mut Graph) -> Result<bool> {
    Ok(weight_only::make_weight_only(graph)? | narrow_attention(graph, true)?)
}

/// CUDA has no float32 kernel for fused attention. Returns whether `graph` changed.
fn narrow_attention(graph: &mut Graph, with_cache: bool) -> Result<bool> {
    let attention = graph.float32_attention();
    if attention.is_empty() {
        return Ok(false);
    }
    graph.narrow(&attention, with_cache)?;
    graph.prune();
    Ok(true)
}

/// The static MatMuls that are left to ONNX Runtime get the weights of its fastest kernels.
fn for_speed(
    mut model: Model,
    choice: Option<own_kernels::Choice>,
    threads: Option<usize>,
) -> Result<Option<Rewritten>> {
    let operators = match choice {
        Some(choice) => own_kernels::install(&mut model, choice, threads)?,
        None => None,
    };
    let has_vnni = cfg!(target_arch = "x86_64") && !saturation::processor_saturates();
    let is_signed = has_vnni && signed::make_weights_signed(&mut model.graph)?;
    model.graph.prune();
    let is_changed = is_signed || operators.is_some();
    Ok(is_changed.then_some(Rewritten { model, operators, is_optional: true }))
}

#[cfg(test)]
mod tests;
