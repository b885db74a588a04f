//! Building an ONNX Runtime session from options, and loading a graph into it.

use std::path::Path;

use ort::ep::cuda::AttentionBackend;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ortq_graph::Graph;

use super::adapt::{Adapted, Rewritten};
use super::device_lock::lock_device;
use super::options::SessionOptions;
use super::placement::Placement;
use super::{saturation, weight_copy};
use crate::error::one_line;
use crate::{Error, Provider, Result, Runtime, default_threads, provider};

pub(crate) fn builder(
    runtime: &Runtime,
    graph: &Graph,
    options: &SessionOptions,
) -> Result<SessionBuilder> {
    builder_with(ort::ep::CUDA::default(), runtime, graph, options)
}

/// On CUDA, its session captures a run as a CUDA graph, and replays that for later runs of the same id.
pub(crate) fn capturing_builder(
    runtime: &Runtime,
    graph: &Graph,
    options: &SessionOptions,
) -> Result<SessionBuilder> {
    builder_with(ort::ep::CUDA::default().with_cuda_graph(true), runtime, graph, options)
}

fn builder_with(
    cuda: ort::ep::CUDA,
    runtime: &Runtime,
    graph: &Graph,
    options: &SessionOptions,
) -> Result<SessionBuilder> {
    runtime.check_cancelled()?;
    runtime.check_can_run(graph)?;
    let level = if options.unoptimized {
        GraphOptimizationLevel::Disable
    } else {
        GraphOptimizationLevel::All
    };
    let threads = options.threads.filter(|&threads| threads > 0).unwrap_or_else(default_threads);
    let mut builder = SessionBuilder::new(runtime.environment())
        .map_err(Error::run)?
        .with_optimization_level(level)
        .map_err(Error::run)?
        .with_intra_threads(threads)
        .map_err(Error::run)?
        .with_intra_op_spinning(!options.one_shot)
        .map_err(Error::run)?
        // Threads take work in shrinking shares, so the last to start holds up a step less.
        .with_config_entry("session.dynamic_block_base", "4")
        .map_err(Error::run)?
        // Plans are kept by input shape, and the shapes change with every token.
        .with_memory_pattern(false)
        .map_err(Error::run)?;
    if let Some(prefix) = &options.profile {
        // ONNX Runtime says nothing if it cannot write there.
        let folder = prefix
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        tempfile::tempfile_in(folder).map_err(|error| Error::file(folder, error))?;
        builder = builder.with_profiling(prefix).map_err(Error::run)?;
    }
    if options.provider == Provider::Cuda {
        // The default ones but cuDNN, which newer GPUs prefer and which compiles a plan for each length.
        let backends = AttentionBackend::FLASH_ATTENTION
            | AttentionBackend::EFFICIENT_ATTENTION
            | AttentionBackend::TRT_FUSED_ATTENTION
            | AttentionBackend::TRT_FLASH_ATTENTION
            | AttentionBackend::TRT_CROSS_ATTENTION
            | AttentionBackend::MATH;
        let cuda = cuda.with_attention_backend(backends).build().error_on_failure();
        builder = builder.with_execution_providers([cuda]).map_err(|error| {
            provider::cuda_failure(&error.to_string())
                .unwrap_or_else(|| Error::Cuda(one_line(error)))
        })?;
    } else if saturation::threatens(graph) {
        builder = builder.with_precise_qmm().map_err(Error::run)?;
    }
    let cpu = ort::ep::CPU::default().with_arena_allocator(!options.one_shot).build();
    builder.with_execution_providers([cpu]).map_err(Error::run)
}

pub(crate) struct Loaded {
    pub session: ort::session::Session,
    /// Why the file runs as it is written, and not as it was to be rewritten for speed.
    pub fallback: Option<String>,
}

/// `source` is the file that `adapted` was read from.
pub(crate) fn commit(
    builder: SessionBuilder,
    adapted: Adapted,
    source: &Path,
    options: &SessionOptions,
) -> Result<Loaded> {
    let Adapted { graph, rewritten, mut fallback } = adapted;
    drop(graph);
    let _guard = lock_device(options.provider);
    let (builder, placement) = match options.provider {
        Provider::Cpu => (builder, None),
        Provider::Cuda => {
            Placement::watch(builder).map(|(builder, watch)| (builder, Some(watch)))?
        }
    };
    let copies_weights = weight_copy::is_required(options);
    let load_rewritten =
        |builder, rewritten| load_rewritten(builder, rewritten, source, copies_weights);
    let as_written = |builder| {
        if copies_weights && let Some(model) = weight_copy::load_if_external(source)? {
            return load_rewritten(
                builder,
                Rewritten { model, operators: None, is_optional: false },
            );
        }
        load(builder, source, |builder| builder.commit_from_file(source))
    };
    let session = match rewritten {
        None => as_written(builder)?,
        Some(rewritten) if !rewritten.is_optional => load_rewritten(builder, rewritten)?,
        Some(rewritten) => load_rewritten(builder.clone(), rewritten).or_else(|error| {
            fallback = Some(error.to_string());
            as_written(builder)
        })?,
    };
    placement.as_ref().map_or(Ok(()), Placement::check)?;
    Ok(Loaded { session, fallback })
}

/// ONNX Runtime maps the weights that it still reads: from a copy, or from the model's own files.
fn load_rewritten(
    mut builder: SessionBuilder,
    Rewritten { model, operators, .. }: Rewritten,
    source: &Path,
    copies_weights: bool,
) -> Result<ort::session::Session> {
    let (linked, _copy_directory) = match copies_weights {
        true => weight_copy::link_to_copy(&model, source)?,
        false => (model.linked()?, None),
    };
    drop(model);
    if let Some(operators) = operators {
        builder = builder.with_operators(operators).map_err(Error::run)?;
    }
    if let Some(folder) = &linked.folder {
        let key = "session.model_external_initializers_file_folder_path";
        builder = builder.with_config_entry(key, folder).map_err(Error::run)?;
    }
    load(builder, source, |builder| builder.commit_from_memory(&linked.bytes))
}

fn load(
    mut builder: SessionBuilder,
    source: &Path,
    commit: impl Fn(&mut SessionBuilder) -> ort::Result<ort::session::Session>,
) -> Result<ort::session::Session> {
    let session = match commit(&mut builder) {
        // The rewrite of s8 weights to u8 fails where they share a tensor. With no integer fusion
        // there is nothing to saturate, so the result is as exact, only slower.
        Err(error) if error.to_string().contains("Attempt to replace the existing tensor") => {
            let level = GraphOptimizationLevel::Level1;
            commit(&mut builder.with_optimization_level(level).map_err(Error::run)?)
        }
        other => other,
    };
    session.map_err(|error| {
        provider::cuda_failure(&error.to_string())
            .unwrap_or_else(|| Error::file(source, format!("ONNX Runtime refuses it: {error}")))
    })
}
