//! Where a model's graph and its companion files lie.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_folder::{GenaiConfig, has_companions};

use crate::{Error, Result};

const PROMPT_GRAPH: &str = "decoder_model";
const STEP_GRAPH: &str = "decoder_with_past_model";
const USUAL_NAMES: [&str; 4] = [
    "model.onnx",
    "decoder_model_merged.onnx",
    "decoder_model.onnx",
    "decoder_with_past_model.onnx",
];

/// An ONNX model on disk.
///
/// Links are not resolved: in the Hugging Face cache, a file's neighbours lie beside its link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelFiles {
    /// The `.onnx` file.
    pub graph: PathBuf,
    /// The folder of the config and tokenizer files.
    pub folder: PathBuf,
}

impl ModelFiles {
    /// Takes an `.onnx` file, or a folder that holds one itself or under `onnx/`.
    pub fn locate(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_folder = fs::metadata(path).map_err(|error| Error::file(path, error))?.is_dir();
        let graph = if is_folder { graph_in(path)? } else { path.to_owned() };
        let absolute = std::path::absolute(&graph).map_err(|error| Error::file(path, error))?;
        let beside = absolute.parent().unwrap_or(&absolute);
        let folder = match beside.parent() {
            _ if is_folder && has_companions(path) => path,
            _ if has_companions(beside) => beside,
            Some(above) if beside.ends_with("onnx") || GenaiConfig::exists(above) => above,
            _ => beside,
        };
        Ok(Self { folder: folder.to_owned(), graph })
    }

    /// The graph for the first pass and, in optimum's legacy pair, the one for the steps after it.
    pub fn pair(&self) -> (PathBuf, Option<PathBuf>) {
        let name = self.graph.file_name().unwrap_or_default().to_string_lossy();
        let first = self.graph.with_file_name(name.replacen(STEP_GRAPH, PROMPT_GRAPH, 1));
        let steps = self.graph.with_file_name(name.replacen(PROMPT_GRAPH, STEP_GRAPH, 1));
        if first != steps && first.is_file() && steps.is_file() {
            (first, Some(steps))
        } else {
            (self.graph.clone(), None)
        }
    }
}

fn graph_in(folder: &Path) -> Result<PathBuf> {
    let places = [folder.join("onnx"), folder.to_owned()];
    let declared = GenaiConfig::read(folder)?.graph_file().map(|name| folder.join(name));
    let usual =
        USUAL_NAMES.iter().flat_map(|name| places.iter().map(move |place| place.join(name)));
    if let Some(graph) = declared.into_iter().chain(usual).find(|path| path.is_file()) {
        return Ok(graph);
    }
    let entries = places.iter().flat_map(fs::read_dir).flatten().flatten();
    let mut graphs: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "onnx"))
        .collect();
    graphs.sort();
    match graphs.as_slice() {
        [] => Err(Error::file(folder, "no .onnx file here or under onnx/")),
        [graph] => Ok(graph.clone()),
        [first, ..] => Err(Error::file(
            folder,
            format!("{} .onnx files; name one, such as {}", graphs.len(), first.display()),
        )),
    }
}
