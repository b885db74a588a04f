//! Decoding steps as CUDA graphs, which launch all of a step's kernels at once.
//!
//! A CUDA graph repeats the shapes and addresses that it was captured with. So the session runs a
//! [ragged graph](ragged), and a step's inputs are copied into buffers at fixed
//! addresses. Prompts run uncaptured in the same session. All but the capture also runs on the
//! processor, as tests do.

mod ragged;
mod rotary;
mod self_check;
mod source;
mod swiglu;
#[cfg(test)]
mod tests;

use ort::session::{IoBinding, RunOptions, Session};
use ort::value::DynTensor;
use ortq_graph::Role;
use ortq_graph::names::LOGITS;
pub(super) use self_check::compare_steps;
pub(super) use source::Source;

use super::cache::Cache;
use super::feeds::Pass;
use super::layout::{Input, Layout};
use super::logits::Logits;
use crate::session::{Allocation, TensorPool, Transfer, values};
use crate::{Error, Provider, Result, Runtime, SessionOptions};

/// In some older versions, a replay of Split or a batched MatMul reads freed host memory, and a
/// float16 norm overflows silently.
const MIN_RUNTIME_VERSION: u32 = 32;
/// A capture is freed only with its session. Past this many, new shapes and addresses run uncaptured.
const MAX_CAPTURES: usize = 256;

pub(super) struct Replay {
    source: Source,
    /// The index of each is its graph id.
    captures: Vec<CaptureKey>,
    /// That of the cache which was stepped last.
    binding: Option<StepBinding>,
    /// Allocates the inputs and logits of a step.
    pool: TensorPool,
}

/// The shapes and addresses that a capture depends on.
#[derive(Clone, PartialEq)]
struct CaptureKey {
    row_count: usize,
    cache_length: usize,
    addresses: Vec<usize>,
}

struct StepBinding {
    /// Of the cache's tensors alone.
    cache_key: CaptureKey,
    binding: IoBinding,
    graph_id: Option<usize>,
    /// One for each input that [changes between steps](changes_between_steps).
    inputs: Vec<DynTensor>,
    logits: DynTensor,
    _allocation: Allocation,
}

/// A profile would show nothing of a replay, and the other options ask for the file as written.
pub(super) fn is_enabled(runtime: &Runtime, options: &SessionOptions) -> bool {
    let SessionOptions { provider, one_shot, unoptimized, stock_kernels, profile, .. } = options;
    *provider == Provider::Cuda
        && runtime.is_at_least(MIN_RUNTIME_VERSION)
        && !(*one_shot || *unoptimized || *stock_kernels)
        && profile.is_none()
}

/// Options for a run that captures or replays `graph_id`. With `None` it does neither; a session
/// that captures graphs would otherwise use id 0.
pub(super) fn create_run_options(graph_id: Option<usize>) -> Result<RunOptions> {
    let mut options = RunOptions::new().map_err(Error::run)?;
    let graph_id = graph_id.map_or_else(|| "-1".to_owned(), |id| id.to_string());
    options.set("gpu_graph_id", graph_id).map_err(Error::run)?;
    Ok(options)
}

impl Replay {
    pub fn new(source: Source) -> Self {
        let pool = TensorPool::new(source.options.provider);
        Self { source, captures: Vec::new(), binding: None, pool }
    }

    /// The same graph with a float32 residual stream, if a float16 one may have overflowed to give `logits`.
    pub fn find_wider_source(&self, logits: &Logits) -> Option<Source> {
        let has_overflowed = || logits.rows().any(|row| !row.iter().any(|logit| logit.is_finite()));
        (self.source.has_float16_stream && has_overflowed()).then(|| self.source.widen_stream())?
    }

    pub fn run_step(
        &mut self,
        session: &mut Session,
        layout: &Layout,
        pass: &Pass,
        cache: &mut Cache,
    ) -> Result<Logits> {
        cache.reserve(pass.past_width + 1)?;
        let cache_key = CaptureKey {
            row_count: pass.tokens.len(),
            cache_length: cache.allocated,
            addresses: list_addresses(&cache.tensors).collect(),
        };
        let step = match self.binding.take().filter(|step| step.cache_key == cache_key) {
            Some(step) => step,
            None => self.bind_step(cache.bind_tensors(session)?, layout, pass, cache_key)?,
        };
        let step = self.binding.insert(step);

        let mut upload = Transfer::default();
        let inputs = layout.inputs.iter().filter(|input| changes_between_steps(input));
        for (input, buffer) in inputs.zip(&mut step.inputs) {
            upload.copy_tensor(buffer, &values::from_tensor(&pass.feed(input)?)?)?;
        }
        upload.finish()?;
        let options = create_run_options(step.graph_id)?;
        session.run_binding_with_options(&step.binding, &options).map_err(Error::run)?;

        let mut logits = values::zeros(values::dtype(&step.logits)?, &values::dims(&step.logits))?;
        let mut download = Transfer::default();
        download.copy_tensor(&mut logits, &step.logits)?;
        download.finish()?;
        Logits::from_output(logits.into_dyn(), pass.tokens.len(), 1)
    }

    /// Adds a step's inputs and logits to `binding`, which holds the cache of `cache_key`.
    fn bind_step(
        &mut self,
        mut binding: IoBinding,
        layout: &Layout,
        pass: &Pass,
        cache_key: CaptureKey,
    ) -> Result<StepBinding> {
        let (changing, constant): (Vec<_>, Vec<_>) =
            layout.inputs.iter().partition(|input| changes_between_steps(input));
        // The total length is frozen in a capture, so it is the most that this cache can reach.
        let context_length = self.source.config.context_length().unwrap_or(usize::MAX);
        let last_pass =
            Pass { past_width: cache_key.cache_length.min(context_length) - 1, ..*pass };
        for input in constant {
            let value = values::from_tensor(&last_pass.feed(input)?)?;
            binding.bind_input(&input.name, &value).map_err(Error::run)?;
        }

        let specs =
            changing.iter().map(|input| Ok((input.dtype, pass.feed(input)?.dims().to_vec())));
        let mut specs = specs.collect::<Result<Vec<_>>>()?;
        specs.push((
            layout.logits_type,
            vec![cache_key.row_count, 1, layout.vocab_size.unwrap_or(0)],
        ));
        let (mut inputs, allocation) = self.pool.allocate(&specs)?;
        let mut key = cache_key.clone();
        key.addresses.extend(list_addresses(&inputs));
        let mut logits = inputs.remove(changing.len());
        for (input, buffer) in changing.iter().zip(&inputs) {
            binding.bind_input(&input.name, buffer).map_err(Error::run)?;
        }
        binding.bind_output(LOGITS, &mut logits).map_err(Error::run)?;
        let graph_id = self.assign_graph_id(key);
        Ok(StepBinding { cache_key, binding, graph_id, inputs, logits, _allocation: allocation })
    }

    fn assign_graph_id(&mut self, key: CaptureKey) -> Option<usize> {
        self.captures.iter().position(|capture| *capture == key).or_else(|| {
            let id = self.captures.len();
            (id < MAX_CAPTURES).then(|| self.captures.push(key)).map(|()| id)
        })
    }
}

fn changes_between_steps(input: &Input) -> bool {
    matches!(input.role, Role::Ids | Role::Positions | Role::LastSlots)
}

fn list_addresses(tensors: &[DynTensor]) -> impl Iterator<Item = usize> {
    tensors.iter().map(|tensor| tensor.data_ptr().addr())
}
