//! One pass through one decoder graph, in each of the three ways to treat the cache.

use std::path::Path;
use std::sync::Arc;

use ort::memory::MemoryInfo;
use ort::session::builder::SessionBuilder;
use ort::session::{OutputSelector, SessionInputValue, SessionOutputs};
use ort::value::{DynTensor, DynValue};
use ortq_folder::Config;
use ortq_graph::names::LOGITS;

use super::cache::Cache;
use super::feeds::Pass;
use super::layout::Layout;
use super::logits::Logits;
use super::replay::{self, Replay, Source};
use super::state::Past;
use crate::session::{self, Adapted, Loaded, TensorPool, values};
use crate::{Error, Provider, Result, Runtime, SessionOptions};

pub(super) struct Network {
    runtime: Runtime,
    pub loaded: Loaded,
    provider: Provider,
    pub layout: Arc<Layout>,
    pub replay: Option<Replay>,
}

impl Network {
    /// Replay is only for speed, so if it fails the graph is loaded without it, and the reason is kept.
    pub fn open(
        runtime: &Runtime,
        path: &Path,
        config: &Config,
        options: &SessionOptions,
    ) -> Result<Self> {
        let mut fallback = None;
        if replay::is_enabled(runtime, options) {
            match Self::open_with_replay(runtime, Source::new(path, config, options)) {
                Ok(Some(network)) => return Ok(network),
                Ok(None) => {}
                Err(error) => fallback = Some(error.to_string()),
            }
        }
        let mut adapted = Adapted::for_decoder(path, options)?;
        adapted.fallback = adapted.fallback.or(fallback);
        Self::load(runtime, adapted, path, config, options)
    }

    /// `None` for a graph whose steps cannot be replayed.
    pub fn open_with_replay(runtime: &Runtime, source: Source) -> Result<Option<Self>> {
        let Some(mut network) = Self::load_ragged(runtime, source)? else { return Ok(None) };
        network.check_replay()?;
        Ok(Some(network))
    }

    fn load_ragged(runtime: &Runtime, mut source: Source) -> Result<Option<Self>> {
        let Some(model) = source.load_model()? else { return Ok(None) };
        let (adapted, Source { path, config, options, .. }) = (Adapted::in_memory(model), &source);
        let layout = Layout::read(&adapted.graph, config)?;
        let builder = session::capturing_builder(runtime, &adapted.graph, options)?;
        let network = Self::commit(runtime, (builder, layout), adapted, path, options)?;
        Ok(Some(Self { replay: Some(Replay::new(source)), ..network }))
    }

    /// A capture that froze a value would fail silently, so replayed steps are compared with plain ones.
    fn check_replay(&mut self) -> Result<()> {
        let layout = self.layout.clone();
        replay::compare_steps(&layout, |pass, cache, is_replayed| match is_replayed {
            true => self.run_in_place(pass, cache),
            false => self.run_bound(pass, cache),
        })
    }

    /// `path` is what errors name.
    pub fn load(
        runtime: &Runtime,
        adapted: Adapted,
        path: &Path,
        config: &Config,
        options: &SessionOptions,
    ) -> Result<Self> {
        let layout = Layout::read(&adapted.graph, config)?;
        let mut builder = session::builder(runtime, &adapted.graph, options)?;
        if layout.misdeclared {
            // Buffers are reused by their declared shapes, except in parallel mode, which needs two threads.
            builder = builder
                .with_parallel_execution(true)
                .map_err(Error::run)?
                .with_inter_threads(2)
                .map_err(Error::run)?
                .with_inter_op_spinning(false)
                .map_err(Error::run)?;
        }
        Self::commit(runtime, (builder, layout), adapted, path, options)
    }

    fn commit(
        runtime: &Runtime,
        (builder, layout): (SessionBuilder, Layout),
        adapted: Adapted,
        path: &Path,
        options: &SessionOptions,
    ) -> Result<Self> {
        let (loaded, provider) =
            (session::commit(builder, adapted, path, options)?, options.provider);
        let layout = Arc::new(Layout { pool: TensorPool::new(provider), ..layout });
        Ok(Self { runtime: runtime.clone(), loaded, provider, layout, replay: None })
    }

    pub fn fallback(&self) -> Option<&str> {
        self.loaded.fallback.as_deref()
    }

    pub fn run_uncached(&mut self, pass: &Pass) -> Result<Logits> {
        self.retry_on_overflow(|network| {
            let only_logits = OutputSelector::no_default().with(LOGITS);
            let options = replay::create_run_options(None)?.with_outputs(only_logits);
            let inputs = inputs(&network.layout, pass, &[])?;
            let outputs = network.loaded.session.run_with_options(inputs, &options);
            logits(&mut outputs.map_err(Error::run)?, pass)
        })
    }

    /// If a float16 residual stream overflows, loads the graph with a float32 one and calls `run`
    /// again, which overwrites what it has cached.
    fn retry_on_overflow(
        &mut self,
        mut run: impl FnMut(&mut Self) -> Result<Logits>,
    ) -> Result<Logits> {
        self.runtime.check_cancelled()?;
        let _guard = session::lock_device(self.provider);
        let logits = run(self)?;
        let source = self.replay.as_ref().and_then(|replay| replay.find_wider_source(&logits));
        let Some(source) = source else { return Ok(logits) };
        let Some(network) = Self::load_ragged(&self.runtime, source)? else { return Ok(logits) };
        (self.replay, self.loaded) = (network.replay, network.loaded);
        run(self)
    }

    pub fn end_profile(&mut self) {
        // All that can fail is giving back the file's name, if that is not UTF-8.
        let _ = self.loaded.session.end_profiling();
    }

    /// The graph gives new tensors, which replace those of the cache.
    pub fn run_replacing(
        &mut self,
        pass: &Pass,
        layout: &Layout,
        cache: &mut Cache,
    ) -> Result<Logits> {
        self.runtime.check_cancelled()?;
        let _guard = session::lock_device(self.provider);
        let past = if pass.past_width == 0 { &[] } else { cache.tensors.as_slice() };
        let mut binding = self.loaded.session.create_binding().map_err(Error::run)?;
        let inputs = inputs(&self.layout, pass, past)?;
        for (name, value) in &inputs {
            binding.bind_input(*name, &**value).map_err(Error::run)?;
        }
        let memory = values::memory_info(self.provider)?;
        for name in &layout.presents {
            binding.bind_output_to_device(name, &memory).map_err(Error::run)?;
        }
        binding.bind_output_to_device(LOGITS, &MemoryInfo::default()).map_err(Error::run)?;
        let mut outputs = self.loaded.session.run_binding(&binding).map_err(Error::run)?;
        drop(inputs);
        let length = pass.past_width + pass.width();
        let presents = layout.pasts.iter().zip(&layout.presents);
        let presents = presents.map(|(past, name)| present(&mut outputs, name, past, pass));
        let presents = presents.collect::<Result<_>>()?;
        let logits = logits(&mut outputs, pass)?;
        (cache.tensors, cache.allocated) = (presents, length);
        Ok(logits)
    }

    /// The graph appends to the cache's own buffers. A state of fixed size is replaced.
    pub fn run_in_place(&mut self, pass: &Pass, cache: &mut Cache) -> Result<Logits> {
        self.retry_on_overflow(|network| match &mut network.replay {
            Some(replay) if pass.is_step() => {
                replay.run_step(&mut network.loaded.session, &network.layout, pass, cache)
            }
            _ => network.run_bound(pass, cache),
        })
    }

    /// [`Self::run_in_place`] with no CUDA graph.
    fn run_bound(&mut self, pass: &Pass, cache: &mut Cache) -> Result<Logits> {
        cache.reserve(pass.past_width + pass.width())?;
        let mut binding = match cache.binding.take() {
            Some(binding) => binding,
            None => cache.bind_tensors(&self.loaded.session)?,
        };
        for input in &self.layout.inputs {
            binding
                .bind_input(&input.name, &values::from_tensor(&pass.feed(input)?)?)
                .map_err(Error::run)?;
        }
        let states = self.layout.pasts.iter().zip(&self.layout.presents).zip(&mut cache.tensors);
        let replaced: Vec<_> =
            states.filter(|((past, _), _)| !past.state.updates_in_place()).collect();
        for ((past, present), tensor) in &replaced {
            binding.bind_input(&past.name, &**tensor).map_err(Error::run)?;
            binding
                .bind_output_to_device(*present, &values::memory_info(self.provider)?)
                .map_err(Error::run)?;
        }
        // Bound anew, or this run would write over the logits that the last one gave out.
        binding.bind_output_to_device(LOGITS, &MemoryInfo::default()).map_err(Error::run)?;
        let options = replay::create_run_options(None)?;
        let outputs = self.loaded.session.run_binding_with_options(&binding, &options);
        let mut outputs = outputs.map_err(Error::run)?;
        for ((past, name), tensor) in replaced {
            *tensor = present(&mut outputs, name, past, pass)?;
        }
        let logits = logits(&mut outputs, pass);
        drop(outputs);
        // A binding belongs to one session, and an overflow replaces a replaying network's.
        cache.binding = self.replay.is_none().then_some(binding);
        logits
    }
}

/// The output `name`, which must continue `past` with the tokens of `pass`.
fn present(
    outputs: &mut SessionOutputs,
    name: &str,
    past: &Past,
    pass: &Pass,
) -> Result<DynTensor> {
    let present: DynTensor = take(outputs, name)?.downcast().map_err(Error::run)?;
    let expected = past.state.dims(pass.past_lengths.len(), pass.past_width + pass.width());
    match (values::dtype(&present)?, values::dims(&present)) {
        (dtype, dims) if dtype == past.dtype && dims == expected => Ok(present),
        (dtype, dims) => Err(Error::NotADecoder(format!(
            "`{name}` is {dtype} {dims:?}, not {} {expected:?}",
            past.dtype
        ))),
    }
}

/// With no `past` tensors, the graph gets those of sequences with no tokens.
fn inputs<'a>(
    layout: &'a Layout,
    pass: &Pass,
    past: &'a [DynTensor],
) -> Result<Vec<(&'a str, SessionInputValue<'a>)>> {
    let mut inputs = Vec::with_capacity(layout.inputs.len() + layout.pasts.len());
    for input in &layout.inputs {
        inputs.push((input.name.as_str(), values::from_tensor(&pass.feed(input)?)?.into()));
    }
    for (index, input) in layout.pasts.iter().enumerate() {
        let value = match past.get(index) {
            Some(tensor) => tensor.into(),
            None => {
                values::zeros(input.dtype, &input.state.dims(pass.past_lengths.len(), 0))?.into()
            }
        };
        inputs.push((input.name.as_str(), value));
    }
    Ok(inputs)
}

fn take(outputs: &mut SessionOutputs, name: &str) -> Result<DynValue> {
    outputs.remove(name).ok_or_else(|| Error::NotADecoder(format!("it has no output `{name}`")))
}

fn logits(outputs: &mut SessionOutputs, pass: &Pass) -> Result<Logits> {
    Logits::from_output(take(outputs, LOGITS)?, pass.past_lengths.len(), pass.keep)
}
