//! Running any graph on named tensors.

use std::path::Path;

use ortq_graph::{Model, Tensor};

use super::adapt::Adapted;
use super::device_lock::lock_device;
use super::load::{Loaded, builder, commit};
use super::options::SessionOptions;
use super::values;
use crate::{Error, Provider, Result, Runtime};

/// A graph of any kind, run on named tensors.
pub struct Session {
    runtime: Runtime,
    loaded: Loaded,
    provider: Provider,
    input_names: Vec<String>,
}

impl Session {
    /// Loads the `.onnx` file at `path`.
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &SessionOptions,
    ) -> Result<Self> {
        let path = path.as_ref();
        Self::of(runtime, Adapted::for_session(path, options)?, path, options)
    }

    /// Loads a model without writing it. Its weights that lie in no file must be under 2 GB.
    pub fn of_model(runtime: &Runtime, model: Model, options: &SessionOptions) -> Result<Self> {
        let adapted = Adapted::for_part(model, options.provider)?;
        Self::of(runtime, adapted, Path::new("a part of the model"), options)
    }

    /// Errors name `path`.
    pub(crate) fn of(
        runtime: &Runtime,
        adapted: Adapted,
        path: &Path,
        options: &SessionOptions,
    ) -> Result<Self> {
        let graph = &adapted.graph;
        let input_names =
            graph.inputs().iter().map(|&id| graph.value(id).name().to_owned()).collect();
        let builder = builder(runtime, graph, options)?;
        let loaded = commit(builder, adapted, path, options)?;
        Ok(Self { runtime: runtime.clone(), loaded, provider: options.provider, input_names })
    }

    pub(crate) fn fallback(&self) -> Option<&str> {
        self.loaded.fallback.as_deref()
    }

    /// Gives every output, in the graph's order. Feeds that the graph does not take are skipped.
    pub fn run(&mut self, feeds: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        self.runtime.check_cancelled()?;
        let _guard = lock_device(self.provider);
        let wanted = feeds.iter().filter(|(name, _)| self.input_names.contains(name));
        let inputs = wanted.map(|(name, tensor)| Ok((name.as_str(), values::from_tensor(tensor)?)));
        let outputs =
            self.loaded.session.run(inputs.collect::<Result<Vec<_>>>()?).map_err(Error::run)?;
        outputs
            .into_iter()
            .map(|(name, value)| Ok((name.to_owned(), values::to_tensor(value)?)))
            .collect()
    }
}
