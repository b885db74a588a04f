//! A model as a float ONNX folder.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use serde::Serialize;
use serde_json::json;

use crate::context::Context;
use crate::error::Result;
use crate::gate_record::check_gate;
use crate::local_paths::LocalFolders;
use crate::output::Staging;
use crate::report::{self, REPORT_FILE};
use crate::watch::Watch;
use crate::{files, source};

/// A folder that [`export`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The folder.
    #[serde(serialize_with = "files::path_as_text")]
    pub output: PathBuf,
    /// The size of the weights.
    pub bytes: u64,
    /// Whether they are the integers of an AWQ or GPTQ checkpoint, and not float32.
    pub prequantized: bool,
}

/// Writes `model`, which is a Hub id, a checkpoint or ONNX folder or an `.onnx` file, as a float
/// ONNX model in the folder `output`.
pub fn export(model: &str, output: impl AsRef<Path>, context: &Context) -> Result<Exported> {
    let output = output.as_ref().to_owned();
    context.perform(|| {
        let staging = Staging::begin(&output, &context.progress)?;
        let source = source::resolve(model, context.base(), &context.progress)?;
        source.folders().into_iter().try_for_each(|folder| staging.protect(folder))?;
        // The export would have no report, and so would pass for a good model.
        check_gate(&source.folder).context("cannot export it")?;

        context.progress.stage("Exporting");
        let (watch, loaded) = (source.files().map(Watch::start), source.load()?);
        source.warn_of_oddities(&context.progress)?;
        watch?.vouch(Ok(ortq_export::write_folder(&source.folder, &loaded, &staging.folder())?))?;
        let (bytes, prequantized) = (loaded.graph.weight_bytes(), source.is_prequantized());
        if prequantized {
            write_uncompared_report(model, bytes, &staging.folder())?;
        }
        staging.publish()?;
        Ok(Exported { output, bytes, prequantized })
    })
}

/// A quantized folder always says what is known of its quality, even if that is nothing.
fn write_uncompared_report(model: &str, bytes: u64, folder: &Path) -> anyhow::Result<()> {
    let mut name = model.to_owned();
    LocalFolders::of([model]).cut_from(&mut name);
    let report = json!({
        "version": report::VERSION,
        "model": name,
        "compared": false,
        "kl": null,
        "same_top": null,
        "ppl_ratio": null,
        "bytes": bytes,
        "static_share": 0.0,
        "excluded": [],
        "warnings": ["not compared: the checkpoint holds no float weights"],
    });
    files::write(&folder.join(REPORT_FILE), &files::json_text(&report)?)
}
