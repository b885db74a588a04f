//! The graph that a replaying session runs, and what is needed to load it again.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ortq_folder::Config;
use ortq_graph::Model;

use super::ragged::make_ragged;
use super::rotary::fuse_rotary;
use super::swiglu::fuse_swiglu;
use crate::session::adapt_for_cuda;
use crate::{Provider, Result, SessionOptions};

/// A file's size and modification time; `None` if it cannot be read.
type FileVersion = Option<(u64, SystemTime)>;

#[derive(Clone)]
pub(in crate::decoder) struct Source {
    pub path: PathBuf,
    pub config: Config,
    pub options: SessionOptions,
    /// Whether to try a float16 residual stream; after [`Self::load_model`], whether it has one.
    pub has_float16_stream: bool,
    /// The graph and weight files, with their versions at [`Self::load_model`].
    files: Vec<(PathBuf, FileVersion)>,
}

impl Source {
    pub fn new(path: &Path, config: &Config, options: &SessionOptions) -> Self {
        let (path, config, options) = (path.to_owned(), config.clone(), options.clone());
        Self { path, config, options, has_float16_stream: true, files: Vec::new() }
    }

    /// The same graph with a float32 residual stream. `None` if its files have changed since it was
    /// loaded, since that would be another model.
    pub fn widen_stream(&self) -> Option<Self> {
        let is_unchanged = self.files.iter().all(|(path, version)| read_version(path) == *version);
        is_unchanged.then(|| Self { has_float16_stream: false, ..self.clone() })
    }

    /// `None` for a graph whose steps cannot be replayed.
    pub fn load_model(&mut self) -> Result<Option<Model>> {
        let mut model = Model::load(&self.path)?;
        let paths = model.files().into_iter().chain([self.path.clone()]);
        self.files = paths.map(|path| (path.clone(), read_version(&path))).collect();
        let graph = &mut model.graph;
        if !make_ragged(graph, &self.config)? {
            return Ok(None);
        }
        if let Some(context_length) = self.config.context_length() {
            fuse_rotary(graph, context_length)?;
        }
        // The casts around float32 norms would be over a quarter of a step's launches.
        self.has_float16_stream = self.has_float16_stream && graph.narrow_residual_stream()?;
        if self.options.provider == Provider::Cuda {
            adapt_for_cuda(graph)?;
            fuse_swiglu(graph)?;
        }
        Ok(Some(model))
    }
}

fn read_version(path: &Path) -> FileVersion {
    let metadata = path.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}
