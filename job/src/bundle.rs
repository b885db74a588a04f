//! A model, a binary and ONNX Runtime in one folder that needs nothing else.

mod archive;
mod platform;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use ortq_runtime::{Provider, Runtime};
use serde::Serialize;

pub use self::platform::Platform;
use crate::context::Context;
use crate::error::Error;
use crate::gate_record::check_gate;
use crate::manifest::{MANIFEST_FILE, find_mismatched_files};
use crate::output::Staging;
use crate::redaction::redact_report;
use crate::report::{REPORT_FILE, Report};
use crate::runnable::Runnable;
use crate::{files, source};

const RECORD_FILES: [&str; 2] = ["fingerprint.json", "job.yaml"];
const REPORT_FILES: [&str; 2] = [REPORT_FILE, "report.html"];

/// A request for a folder that runs a model with no network, Python or Rust.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bundle {
    /// A folder that a job wrote, or any other model.
    pub model: String,
    /// An `ortq` binary built for the platform, such as the edge build, or that platform's wheel or release archive.
    pub binary: PathBuf,
    /// Where it will run; by default where an archive's program does, and else on machines like this one.
    pub platform: Option<Platform>,
}

/// A folder that a [`Bundle`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Bundled {
    /// The folder.
    #[serde(serialize_with = "files::path_as_text")]
    pub output: PathBuf,
    /// Where it runs.
    pub platform: Platform,
    /// The size of all its files.
    pub bytes: u64,
}

impl Bundle {
    /// A bundle for machines like this one.
    pub fn new(model: impl Into<String>, binary: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), binary: binary.into(), platform: None }
    }

    /// Writes the folder `output`. A model that missed its quality gate, or whose files do not
    /// match their checksums, is refused.
    pub fn write(&self, output: impl AsRef<Path>, context: &Context) -> Result<Bundled, Error> {
        context.perform(|| write(self, output.as_ref(), context))
    }
}

fn write(request: &Bundle, output: &Path, context: &Context) -> Result<Bundled> {
    let staging = Staging::begin(output, &context.progress)?;
    let unpacked = archive::unpack_program(&request.binary, &staging.scratch())?;
    let binary = unpacked.as_ref().unwrap_or(&request.binary);
    let built_for = Platform::of_program(binary)
        .map_err(|error| Error::usage(format!("{}: {error}", binary.display())))?;
    let platform =
        request.platform.or(built_for.filter(|_| unpacked.is_some())).or(Platform::own());
    let platform = platform.ok_or(Error::usage("give --platform"))?;
    let (os, arch) = platform.os_and_arch();
    if built_for != Some(platform) {
        bail!(Error::usage(format!(
            "{} is not a program for {os} on {arch}; name that platform's wheel, release archive or program with --binary",
            request.binary.display()
        )));
    }
    let model = Runnable::find(&request.model, context)?;
    staging.protect(&model.folder)?;
    check_gate(&model.folder).context("the model is not bundled")?;
    context.progress.stage("verifying checksums");
    if let Some(mismatched @ [_, ..]) = find_mismatched_files(&model.folder).as_deref() {
        bail!(
            "the model is not bundled: {} in {} does not match its checksum in {MANIFEST_FILE}; \
             restore it, or run the job again",
            mismatched.join(", "),
            model.folder.display()
        );
    }
    let library = match &context.ort_library {
        Some(chosen) => chosen.clone(),
        None if Platform::own() == Some(platform) => {
            context.runtime(Provider::Cpu)?.library().to_owned()
        }
        None => Runtime::fetch(os, arch, Provider::Cpu, &|stage| context.progress.stage(stage))?,
    };

    context.progress.stage("copying");
    let program = platform.program();
    let mut copies = vec![(binary.clone(), PathBuf::from(program))];
    copies.extend(library_files(&library));
    for file in model_files(&model, context)? {
        let name = file
            .strip_prefix(&model.folder)
            .with_context(|| format!("{} is outside the model's folder", file.display()))?;
        copies.push((file.clone(), Path::new("model").join(name)));
    }
    let mut bytes = 0;
    for (from, to) in copies {
        let to = staging.folder().join(to);
        files::copy_into(&from, &to).with_context(|| format!("cannot copy {}", from.display()))?;
        bytes += to.metadata()?.len();
    }
    #[cfg(unix)]
    fs::set_permissions(
        staging.folder().join(program),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )?;
    staging.publish()?;
    Ok(Bundled { output: output.to_owned(), platform, bytes })
}

/// The library, under a name that the program looks for, and its licence.
fn library_files(library: &Path) -> Vec<(PathBuf, PathBuf)> {
    let name = library
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| name.contains("onnxruntime."));
    let mut files =
        vec![(library.to_owned(), Path::new("lib").join(name.unwrap_or("libonnxruntime.so")))];
    for notice in ["LICENSE", "ThirdPartyNotices.txt"] {
        let mut folders = library.ancestors().skip(1);
        // Python's package has the library in a folder of its own.
        let folder =
            folders.find(|folder| !folder.ends_with("onnxruntime/capi")).unwrap_or(library);
        let path = Some(folder.join(notice)).filter(|path| path.is_file());
        files.extend(path.map(|path| (path, Path::new("lib").join(notice))));
    }
    files
}

/// The graph with its weights, its companions, licences and records. Any other file may be user data.
fn model_files(model: &Runnable, context: &Context) -> Result<BTreeSet<PathBuf>> {
    let mut files = BTreeSet::from_iter(source::graph_files(&model.onnx)?);
    files.extend(ortq_folder::companion_files(&model.folder)?);
    // An earlier version stored excerpts in its reports.
    let quotes_rows =
        Report::open(&model.folder).is_ok_and(|report| redact_report(&report).is_some());
    if quotes_rows {
        context.progress.warn("the model's reports quote your rows, so they are not bundled");
    }
    for name in ortq_folder::file_names(&model.folder)? {
        let is_bundled = RECORD_FILES.contains(&name.as_str())
            || (REPORT_FILES.contains(&name.as_str()) && !quotes_rows)
            || crate::hub::is_licence(&name);
        let path = model.folder.join(name);
        if is_bundled && path.is_file() {
            ortq_folder::check_confined(&model.folder, &path)?;
            files.insert(path);
        }
    }
    Ok(files)
}
