//! Which files of a model's repository are needed.

use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use ortq_folder::{ADAPTER_FILE, Adapter};
use ortq_runtime::ModelFiles;

use super::cache::Cache;
use super::card::{CARD, is_licence};
use super::id::{Kind, RepositoryId};
use super::repository::{Listing, Repository};
use super::settings::is_offline;
use crate::gate_record::REPORT_FILE;
use crate::manifest::MANIFEST_FILE;
use crate::model_kind::check_model_kind;
use crate::progress::Progress;

/// Float graphs, best first. The last is the first half of optimum's legacy pair.
const GRAPHS: [&str; 3] = ["model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"];

/// The Hub id that `model` is, unless it is a path from `folder` or looks like a mistyped one:
/// `out/modle`, where there is a folder `out`. A revision, or a copy in the cache, makes it an id.
pub fn model_id(model: &str, folder: &Path) -> Option<RepositoryId> {
    let exists = |name: &str| folder.join(name).symlink_metadata().is_ok();
    let id = RepositoryId::parse(model).filter(|_| !exists(model))?;
    let is_near = |entry: DirEntry| {
        strsim::osa_distance(&entry.file_name().to_string_lossy(), model) == 1
            && entry.path().join(ortq_folder::CONFIG_FILE).exists()
    };
    let looks_local = match model.split_once('/') {
        Some((owner, _)) => folder.join(owner).is_dir(),
        None => fs::read_dir(folder.join(".")).into_iter().flatten().flatten().any(is_near),
    };
    let is_cached = || Cache::of(Kind::Model, &id).find(&id.revision).is_some();
    (!looks_local || model.contains('@') || is_cached()).then_some(id)
}

/// The folder that holds the model's files, downloading only those that are needed and missing.
/// With `as_adapter`, a PEFT adapter is taken even where a whole model lies beside it.
pub fn fetch_model(id: &RepositoryId, as_adapter: bool, progress: &Progress) -> Result<PathBuf> {
    fetch(id, true, as_adapter, progress)
}

/// A folder that holds the model's config and tokenizer, and perhaps no weights.
pub fn fetch_companions(id: &RepositoryId, progress: &Progress) -> Result<PathBuf> {
    fetch(id, false, false, progress)
}

/// Whether the repository holds a float ONNX graph, which is used if its checkpoint cannot be.
pub fn has_graph(id: &RepositoryId, progress: &Progress) -> Result<bool> {
    if is_offline() {
        let snapshot = Cache::of(Kind::Model, id).find(&id.revision);
        return Ok(snapshot.is_some_and(|snapshot| ModelFiles::locate(snapshot).is_ok()));
    }
    let listing = Repository::open(Kind::Model, id, progress)?.list(&id.revision)?;
    Ok(!graph_files(&listing.files).is_empty())
}

fn fetch(id: &RepositoryId, whole: bool, as_adapter: bool, progress: &Progress) -> Result<PathBuf> {
    let cache = Cache::of(Kind::Model, id);
    if is_offline() {
        let missing = || {
            anyhow!(
                "{id} is not a path here and is not in the Hugging Face cache; unset HF_HUB_OFFLINE to download it"
            )
        };
        return cache.find(&id.revision).ok_or_else(missing);
    }
    let repository = Repository::open(Kind::Model, id, progress)?;
    let listing = match repository.list(&id.revision) {
        Ok(listing) => listing,
        Err(failure) if failure.is_passing() => {
            return cache
                .find(&id.revision)
                .ok_or(failure)
                .with_context(|| format!("cannot get {id}"));
        }
        Err(failure) => return Err(failure.into()),
    };
    let folder = cache.snapshot(&listing.commit);
    let download = |name: &str| Ok(repository.download(&listing.commit, name)?);
    let is_adapter = Adapter::is_among(&listing.files, as_adapter);
    if is_adapter {
        download(ADAPTER_FILE)?;
    }
    if !whole {
        return download_companions(&listing.files, download).map(|()| folder);
    }
    let needed = if is_adapter { download_adapter } else { download_needed };
    needed(&listing, &folder, download).with_context(|| format!("cannot get {id}"))?;
    // Only a result's model card needs these, so the model is of use without them.
    for name in listing.files.iter().filter(|name| *name == CARD || is_licence(name)) {
        let _ = download(name);
    }
    // A published result's report says whether it missed its gate.
    if [MANIFEST_FILE, REPORT_FILE].iter().all(|file| listing.files.iter().any(|name| name == file))
    {
        download(REPORT_FILE).with_context(|| format!("cannot get {id}"))?;
    }
    // Recorded last, so that offline runs keep to the previous commit until this one is whole.
    cache.record(&id.revision, &listing.commit);
    Ok(folder)
}

fn download_companions(names: &[String], download: impl Fn(&str) -> Result<()>) -> Result<()> {
    names.iter().filter(|name| ortq_folder::is_companion(name)).try_for_each(|name| download(name))
}

/// Its config is checked first, so that a kind which cannot be merged costs no more.
fn download_adapter(
    listing: &Listing,
    folder: &Path,
    download: impl Fn(&str) -> Result<()>,
) -> Result<()> {
    Adapter::read(folder)?;
    let (weights, _) = Adapter::weights_file(&listing.files)
        .context("it holds no adapter_model.safetensors or adapter_model.bin")?;
    download_companions(&listing.files, &download)?;
    download(weights)
}

fn download_needed(
    listing: &Listing,
    folder: &Path,
    download: impl Fn(&str) -> Result<()>,
) -> Result<()> {
    let names = &listing.files;
    let graph = graph_files(names);
    let weights = ortq_folder::weights_file(names);
    if weights.is_none() && graph.is_empty() {
        bail!("it holds no model.safetensors, pytorch_model.bin or model.onnx");
    }
    download_companions(names, &download)?;
    // The config is checked first, so that a model we cannot export costs no large download.
    check_model_kind(folder, None)?;
    let verdict = match ortq_export::check_config(folder) {
        // A QLoRA merge keeps that section beside float weights, which only the tensors can tell.
        // No such merge is known for FP8, whose checkpoints are large.
        Err(ortq_export::Error::Config { field, problem })
            if field.starts_with("quantization_config")
                && !problem.contains("fp8")
                && graph.is_empty() =>
        {
            Ok(())
        }
        verdict => verdict,
    };
    match (weights, verdict) {
        (Some(_), Ok(())) => {
            let weights = ortq_folder::WeightFiles::choose(folder, names)?;
            download(&weights)?;
            ortq_folder::weight_shards(&folder.join(weights))?
                .iter()
                .try_for_each(|shard| download(shard))
        }
        (_, Err(error)) if graph.is_empty() => Err(error.into()),
        _ => graph.into_iter().try_for_each(download),
    }
}

/// The best ONNX graph among `names`, with its external data.
fn graph_files(names: &[String]) -> Vec<&str> {
    let candidates = GRAPHS.iter().flat_map(|name| [format!("onnx/{name}"), (*name).to_owned()]);
    let Some(graph) = candidates.into_iter().find(|graph| names.contains(graph)) else {
        return Vec::new();
    };
    let partner = graph.replace("decoder_model.onnx", "decoder_with_past_model.onnx");
    names
        .iter()
        .map(String::as_str)
        .filter(|name| name.starts_with(&graph) || name.starts_with(&partner))
        .collect()
}
