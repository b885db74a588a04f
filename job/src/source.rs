//! From the MODEL that a user names to files on this machine.

mod adapter;
mod head;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ortq_folder::WeightFiles;
use ortq_graph::Model;
use ortq_runtime::ModelFiles;

use self::adapter::Merged;
use crate::hub;
use crate::model_kind::check_model_kind;
use crate::progress::Progress;

pub const PREQUANTIZED_ERROR: &str =
    "the checkpoint is already quantized (AWQ or GPTQ); `ortq export` converts it to ONNX as it is";

pub struct Source {
    /// Holds the config and the tokenizer, and a checkpoint's weights unless it is an adapter's.
    pub folder: PathBuf,
    /// The graph, or `None` for a checkpoint or an adapter.
    pub onnx: Option<PathBuf>,
    merged: Option<Merged>,
}

/// Takes a folder, an `.onnx` file, or a Hub id with an optional `@revision`. A path that exists wins.
/// If that is a PEFT adapter, `base` takes the place of the model that its config names.
pub fn resolve(model: &str, base: Option<&str>, progress: &Progress) -> Result<Source> {
    let locate = |model: &str, base: Option<&str>| match hub::model_id(model, Path::new("")) {
        Some(id) => hub::fetch_model(&id, base.is_some(), progress),
        None => existing(model),
    };
    let path = locate(model, base)?;
    let Some((adapter, base)) = adapter::with_base(model, &path, base)? else {
        let source = Source::at(&path)?;
        check_model_kind(&source.folder, source.onnx.as_deref())?;
        if base.is_some() && source.onnx.is_none() {
            progress.warn(&format!("{model} is not a PEFT adapter, so it takes no base model"));
        }
        return Ok(source);
    };
    adapter.weights()?;
    let merged = Merged::new(adapter, &base, |base| locate(base, None), progress)?;
    Ok(Source { folder: merged.companions.path().to_owned(), onnx: None, merged: Some(merged) })
}

/// Folders that hold a model's config and its tokenizer, found without fetching any weights.
pub struct Companions {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    /// Whether neither the model nor an adapter's base is a Hub id.
    pub is_local: bool,
}

impl Companions {
    /// `model` is a Hub id or a folder.
    pub fn find(model: &str, base: Option<&str>, progress: &Progress) -> Result<Self> {
        let locate = |model: &str| match hub::model_id(model, Path::new("")) {
            Some(id) => hub::fetch_companions(&id, progress),
            None => existing(model),
        };
        let is_path = |model: &str| hub::model_id(model, Path::new("")).is_none();
        let folder = locate(model)?;
        let Some((adapter, base)) = adapter::with_base(model, &folder, base)? else {
            return Ok(Self {
                config: folder.clone(),
                tokenizer: folder,
                is_local: is_path(model),
            });
        };
        let config = locate(&base)?;
        Ok(Self {
            tokenizer: if adapter.has_tokenizer() { folder } else { config.clone() },
            config,
            is_local: is_path(model) && is_path(&base),
        })
    }
}

fn existing(model: &str) -> Result<PathBuf> {
    match fs::metadata(model) {
        Ok(_) => Ok(model.into()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let as_id = format!("{model}@main");
            let hint = hub::model_id(&as_id, Path::new(""))
                .map(|_| format!("; for the Hub's, write {as_id}"));
            bail!(
                "cannot open the model {model:?}: no such folder or file{}",
                hint.unwrap_or_default()
            )
        }
        Err(error) => Err(error).with_context(|| format!("cannot open the model {model:?}")),
    }
}

impl Source {
    fn at(path: &Path) -> Result<Self> {
        let graph = ModelFiles::locate(path).map(|files| Self {
            folder: files.folder,
            onnx: Some(files.graph),
            merged: None,
        });
        if !path.is_dir() {
            if path
                .extension()
                .is_some_and(|end| ["safetensors", "bin", "json"].iter().any(|known| end == *known))
            {
                bail!("{} is one file of a checkpoint; name its folder", path.display());
            }
            return Ok(graph?);
        }
        let names = ortq_folder::file_names(path)?;
        let checkpoint = Self { folder: path.to_owned(), onnx: None, merged: None };
        match (ortq_folder::weights_file(&names), graph) {
            // Our own export is faster than any other, so a checkpoint that we can export comes first.
            (Some(weights), Ok(_))
                if weights.contains("model") && ortq_export::check_config(path).is_ok() =>
            {
                Ok(checkpoint)
            }
            (_, Ok(graph)) => Ok(graph),
            (Some(_), Err(_)) => Ok(checkpoint),
            (None, Err(error)) => Err(error)
                .context("no model.safetensors or pytorch_model.bin was found, and no ONNX model"),
        }
    }

    /// The model as one float32 graph in the form that the quantizer reads, its weights still on disk.
    pub fn load(&self) -> Result<Model> {
        if let Some(Merged { fine_tune, .. }) = &self.merged {
            let base = fine_tune.base.display();
            return fine_tune
                .export()
                .with_context(|| format!("cannot export {base} with the adapter"));
        }
        match &self.onnx {
            Some(graph) => Ok(match ModelFiles::locate(graph)?.pair() {
                (only, None) => {
                    let mut model = Model::load(only)?.normalized()?;
                    ortq_export::add_pooling(&mut model, &self.folder)?;
                    model
                }
                (prompt, Some(steps)) => {
                    Model::from_legacy_pair(&Model::load(prompt)?, Model::load(steps)?)?
                }
            }),
            None => ortq_export::export(&self.folder)
                .with_context(|| format!("cannot export {}", self.folder.display())),
        }
    }

    /// Tells the observer how a checkpoint that was saved in an unusual way is read, and returns the same.
    pub fn warn_of_oddities(&self, progress: &Progress) -> Result<Vec<String>> {
        let notes = match (&self.merged, &self.onnx) {
            (Some(merged), _) => merged.fine_tune.notes()?,
            (None, None) => {
                [ortq_export::notes(&self.folder)?, adapter::unapplied(&self.folder)].concat()
            }
            (None, Some(_)) => Vec::new(),
        };
        notes.iter().for_each(|note| progress.warn(note));
        Ok(notes)
    }

    /// Whether this is an AWQ or GPTQ checkpoint.
    pub fn is_prequantized(&self) -> bool {
        self.onnx.is_none() && ortq_export::is_prequantized(&self.folder)
    }

    /// Fails unless this is a float decoder, before any time is spent on it.
    pub fn load_for_quantizing(&self) -> Result<Model> {
        if self.is_prequantized() {
            bail!(PREQUANTIZED_ERROR);
        }
        let model = self.load()?;
        ortq_runtime::find_task(&model.graph, Some(&self.folder))?.feeds(&[0])?;
        Ok(model)
    }

    /// The user's folders that the model is read from.
    pub fn folders(&self) -> Vec<&Path> {
        match &self.merged {
            Some(Merged { fine_tune, .. }) => vec![&fine_tune.base, fine_tune.adapter.folder()],
            None => vec![&self.folder],
        }
    }

    /// Every file that the model is read from.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        Ok([ortq_folder::companion_files(&self.folder)?, self.weight_files()?].concat())
    }

    /// The files of the graph or the checkpoint.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        if let Some(merged) = &self.merged {
            return merged.weight_files();
        }
        let Some(graph) = &self.onnx else {
            let WeightFiles { index, shards, .. } = WeightFiles::find(&self.folder)?;
            return Ok(shards.into_iter().chain([index]).collect());
        };
        graph_files(graph)
    }
}

/// A graph's file and those that hold its weights; for optimum's legacy pair, of both graphs.
pub fn graph_files(graph: &Path) -> Result<Vec<PathBuf>> {
    let (first, second) = ModelFiles::locate(graph)?.pair();
    let mut files = Vec::new();
    for graph in [Some(first), second].into_iter().flatten() {
        files.extend(Model::load(&graph)?.files());
        files.push(graph);
    }
    Ok(files)
}
