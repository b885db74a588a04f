//! A model as files that ONNX Runtime can open.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_graph::Model;
use ortq_runtime::ModelFiles;

use crate::context::Context;
use crate::error::Result;
use crate::gate_record::check_gate;
use crate::manifest::{MANIFEST_FILE, Manifest};
use crate::unfinished::Unfinished;

/// A model as files that ONNX Runtime can open. Keep it for as long as the files are in use.
#[derive(Debug)]
pub struct Runnable {
    /// Holds the config and the tokenizer.
    pub folder: PathBuf,
    /// The graph, which [`Generator::open`](ortq_runtime::Generator::open) takes.
    pub onnx: PathBuf,
    exported: Option<Export>,
}

/// The temporary export of a checkpoint or an adapter.
#[derive(Debug)]
struct Export {
    _directory: Unfinished,
    source_files: Vec<PathBuf>,
}

impl Runnable {
    /// Takes a folder, an `.onnx` file or a Hub id. A checkpoint or an adapter is exported to a temporary folder.
    /// The edge build takes only ONNX models that are on disk.
    pub fn find(model: &str, context: &Context) -> Result<Self> {
        context.perform(|| Self::locate(model, context))
    }

    /// Fails if the job that wrote the model recorded that it missed its quality gate.
    pub fn check_gate(&self) -> Result<()> {
        Ok(check_gate(&self.folder)?)
    }

    /// Whether the files are a temporary export, which no other process changes.
    pub fn is_temporary(&self) -> bool {
        self.exported.is_some()
    }

    /// The user's files that the model consists of: graph, weights, configs, tokenizer and reports.
    pub fn list_files(&self) -> Result<Vec<PathBuf>> {
        if let Some(export) = &self.exported {
            return Ok(export.source_files.clone());
        }
        let list = || {
            let mut files = ortq_folder::companion_files(&self.folder)?;
            files.extend(Model::load(&self.onnx)?.files());
            files.extend([self.onnx.clone(), self.folder.join(MANIFEST_FILE)]);
            let written = Manifest::read(&self.folder).into_iter().flat_map(|listed| listed.files);
            files.extend(written.map(|name| self.folder.join(name)));
            anyhow::Ok(files)
        };
        Ok(list()?)
    }

    /// The folder of a model's config and tokenizer, without exporting or opening its weights. Takes
    /// what [`find`](Self::find) takes, and also a folder that holds no weights.
    pub fn find_folder(model: &str, context: &Context) -> Result<PathBuf> {
        context.perform(|| match ModelFiles::locate(model) {
            Ok(files) => Ok(files.folder),
            #[cfg(feature = "full")]
            Err(_) if !Path::new(model).is_file() => {
                let found =
                    crate::source::Companions::find(model, context.base(), &context.progress);
                Ok(found?.tokenizer)
            }
            Err(_) if Path::new(model).is_dir() => Ok(model.into()),
            Err(_) => Ok(Self::locate(model, context)?.folder),
        })
    }

    #[cfg(feature = "full")]
    fn locate(model: &str, context: &Context) -> anyhow::Result<Self> {
        let source = crate::source::resolve(model, context.base(), &context.progress)?;
        if let Some(onnx) = source.onnx {
            return Ok(Self { folder: source.folder, onnx, exported: None });
        }
        context.progress.stage("exporting the checkpoint (`ortq export` keeps the result)");
        let model = source.load()?;
        source.warn_of_oddities(&context.progress)?;
        let exported = Unfinished::temporary()?;
        let onnx = ortq_export::write_folder(&source.folder, &model, exported.path())?;
        let mut source_files = source.weight_files()?;
        for directory in source.folders() {
            source_files.extend(ortq_folder::companion_files(directory)?);
        }
        let folder = exported.path().to_owned();
        Ok(Self { folder, onnx, exported: Some(Export { _directory: exported, source_files }) })
    }

    #[cfg(not(feature = "full"))]
    fn locate(model: &str, _: &Context) -> anyhow::Result<Self> {
        use anyhow::Context as _;
        let files = ModelFiles::locate(model)
            .context("this edge build opens only ONNX models that are on disk")?;
        Ok(Self { folder: files.folder, onnx: files.graph, exported: None })
    }

    /// The size of the graph's file and of those that hold its weights.
    pub(crate) fn bytes(&self) -> anyhow::Result<u64> {
        let mut files = Model::load(&self.onnx)?.files();
        files.insert(self.onnx.clone());
        Ok(files.iter().filter_map(|file| fs::metadata(file).ok()).map(|file| file.len()).sum())
    }
}
