//! What slow work needs from its caller.

use std::path::Path;

use ortq_runtime::{Provider, Runtime};

/// What slow work needs from its caller.
#[derive(Clone, Copy)]
pub struct Workspace<'a> {
    /// The loaded ONNX Runtime, with the token that cancels the work.
    pub runtime: &'a Runtime,
    /// The device that blocks run on.
    pub provider: Provider,
    /// How many threads to use; by default, one a core.
    pub threads: Option<usize>,
    /// An existing folder on real disk, with room for about twice the float weights.
    pub scratch: &'a Path,
    /// The model's folder, whose config gives the cache dimensions that a graph leaves symbolic.
    pub folder: Option<&'a Path>,
    /// Called with a stage's name, the steps done and the steps in all.
    pub progress: &'a dyn Fn(&str, usize, usize),
}

impl<'a> Workspace<'a> {
    /// Makes copies that report no progress. Unlike the workspace, it can go to other threads.
    pub fn quiet(&self) -> impl Fn() -> Workspace<'a> + Copy + Send + Sync + use<'a> {
        let Self { runtime, provider, threads, scratch, folder, .. } = *self;
        move || Self { runtime, provider, threads, scratch, folder, progress: &|_, _, _| {} }
    }
}
