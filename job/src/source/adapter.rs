//! A PEFT adapter's base model, and the folder that stands for the two together.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ortq_export::FineTune;
use ortq_folder::{ADAPTER_FILE, Adapter, EncoderConfig, WeightFiles};

use crate::hub;
use crate::progress::Progress;
use crate::unfinished::Unfinished;

const ASK_FOR_BASE: &str = "name its base model with --base, or with a job's `base`";

pub struct Merged {
    pub fine_tune: FineTune,
    /// Holds the merged model's config and tokenizer, and no weights.
    pub companions: Unfinished,
}

/// The adapter in `folder` with its base, if it is one. `model` is how the user named it.
pub fn with_base(
    model: &str,
    folder: &Path,
    base: Option<&str>,
) -> Result<Option<(Adapter, String)>> {
    let names = ortq_folder::file_names(folder).unwrap_or_default();
    if !Adapter::is_among(&names, base.is_some()) {
        return Ok(None);
    }
    let adapter = Adapter::read(folder)?;
    let base = match base {
        Some(base) => base.to_owned(),
        None => named_base(&adapter, Path::new(model) != folder)?,
    };
    Ok(Some((adapter, base)))
}

/// A note for a checkpoint that has an adapter's weights beside its own.
pub fn unapplied(folder: &Path) -> Vec<String> {
    let names = ortq_folder::file_names(folder).unwrap_or_default();
    let note = |(file, _)| {
        format!(
            "{file} is not applied, since its folder holds a whole model; --base says which model to apply it to"
        )
    };
    Adapter::weights_file(&names).map(note).into_iter().collect()
}

/// The model that the adapter's config names: a folder that exists, or else a Hub id.
/// What comes from the Hub may not name a folder of this machine.
fn named_base(adapter: &Adapter, is_from_hub: bool) -> Result<String> {
    let config = adapter.folder().join(ADAPTER_FILE);
    let Some(name) = adapter.base() else {
        bail!("{} has no `base_model_name_or_path`; {ASK_FOR_BASE}", config.display());
    };
    // PEFT reads it from the current folder. The other two find a base that was moved with its adapter.
    let starts = [PathBuf::new(), adapter.folder().to_owned(), adapter.folder().join("..")];
    let mut folders = starts.iter().map(|start| start.join(name)).filter(|_| !is_from_hub);
    if let Some(folder) = folders.find(|folder| WeightFiles::find(folder).is_ok()) {
        return Ok(std::path::absolute(folder)?.to_string_lossy().into_owned());
    }
    let id = format!("{name}@{}", adapter.revision().unwrap_or("main"));
    match hub::model_id(&id, Path::new("")) {
        Some(_) => Ok(id),
        None if is_from_hub => bail!("the adapter's base {name:?} is not a Hub id; {ASK_FOR_BASE}"),
        None => {
            bail!("the adapter's base {name:?} is no checkpoint on this machine; {ASK_FOR_BASE}")
        }
    }
}

impl Merged {
    /// `locate` gives a model's folder, downloading it if need be.
    pub fn new(
        adapter: Adapter,
        base: &str,
        locate: impl FnOnce(&str) -> Result<PathBuf>,
        progress: &Progress,
    ) -> Result<Self> {
        let shown = base.trim_end_matches("@main");
        let checkpoint = || {
            let folder = locate(base)?;
            WeightFiles::find(&folder)?;
            ortq_export::check_config(&folder)?;
            if ortq_export::is_prequantized(&folder) {
                bail!("it is already quantized, and an adapter merges only into float weights");
            }
            if EncoderConfig::is_pooled(&folder)? {
                bail!("it is an embedder, and adapters are merged only into text generators");
            }
            Ok(folder)
        };
        let folder = checkpoint().with_context(|| {
            format!("cannot use {shown} as the adapter's base (--base names another)")
        })?;
        progress.note(&format!("merging the adapter into {shown}"));
        let (fine_tune, companions) = (FineTune::new(folder, adapter), Unfinished::temporary()?);
        fine_tune.write_companions(companions.path())?;
        Ok(Self { fine_tune, companions })
    }

    /// The base's weights, and the adapter's with its config.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        let FineTune { base, adapter, .. } = &self.fine_tune;
        let WeightFiles { index, shards, .. } = WeightFiles::find(base)?;
        let own = [index, adapter.folder().join(ADAPTER_FILE), adapter.weights()?.0];
        Ok(shards.into_iter().chain(own).collect())
    }
}
