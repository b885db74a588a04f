//! Refuses an output file that would replace one of the command's inputs.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use same_file::Handle;

use crate::{Error, Runnable};

/// A file with one of these extensions belongs to some model, even if not to the one being run.
const MODEL_EXTENSIONS: [&str; 3] = ["onnx", "onnx_data", "safetensors"];

/// Fails if `output` is `input`, stdin or a file of `model`, under any name or link.
pub fn check_output_file(output: &Path, input: Option<&Path>, model: &Runnable) -> Result<()> {
    // Opening a pipe would block, and a pipe or a device is not replaced.
    let open = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let Some(existing) = open(output).map(Some) else { return Ok(()) };
    let is_model_file = |path: &PathBuf| open(path) == existing;
    let reason = if input.and_then(open) == existing || Handle::stdin().ok() == existing {
        "it is the input"
    } else if output
        .extension()
        .is_some_and(|found| MODEL_EXTENSIONS.iter().any(|known| found == *known))
        || model.list_files()?.iter().any(is_model_file)
    {
        "it is a file of a model"
    } else {
        return Ok(());
    };
    bail!(Error::usage(format!(
        "will not replace {}: {reason}; choose another name",
        output.display()
    )))
}
