//! What every check is given: the request, the model, and the findings so far.

use std::path::Path;

use ndarray::Array2;
use ortq_graph::Model;
use ortq_runtime::{ModelFiles, Runtime, Session, SessionOptions, Task, find_task};

use super::diagnosis::Diagnosis;
use super::finding::{Finding, Kind};
use crate::{Error, Verification, VerificationText};

/// What to examine, and with what.
pub struct Examination<'a> {
    /// The ONNX Runtime to run both models in.
    pub runtime: &'a Runtime,
    /// The provider and threads of every session.
    pub options: &'a SessionOptions,
    /// An `.onnx` file or its folder.
    pub model: &'a Path,
    /// The float model, likewise.
    pub reference: Option<&'a Path>,
    /// About 300 tokens of varied text.
    pub text: &'a [u32],
    /// Requests that deserve a short reply.
    pub prompts: &'a [String],
    /// Whether the prompts skip the chat template.
    pub raw: bool,
    /// The KL above which the model counts as damaged. `None` is the [limit](crate::max_kl) for
    /// its precision.
    pub max_kl: Option<f64>,
    /// An existing folder with room for a copy of both models.
    pub scratch: &'a Path,
    /// Called with a stage's name, the steps done and the steps in all.
    pub progress: &'a dyn Fn(&str, usize, usize),
}

/// A job's quality gate, as the doctor can consult it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Gate<'a> {
    /// Run it on this text, against the examination's reference.
    Run(&'a VerificationText),
    /// What it measured when the model was made. It counts only while the model's weights are those
    /// in its fingerprint.
    Recorded(&'a Verification),
}

/// The model under examination, and what is known of it so far.
pub(super) struct Patient<'a> {
    pub examination: &'a Examination<'a>,
    pub files: ModelFiles,
    pub model: Model,
    pub diagnosis: Diagnosis,
    /// The KL that was held to the limit.
    pub judged_kl: Option<f64>,
}

/// Logits for one text.
pub(super) struct Readings<'a> {
    pub tokens: &'a [u32],
    pub own: Array2<f32>,
    pub reference: Option<Array2<f32>>,
}

impl Patient<'_> {
    /// How the model's graph is fed, and what of it is compared.
    pub fn task(&self) -> Result<Box<dyn Task + '_>, Error> {
        Ok(find_task(&self.model.graph, Some(&self.files.folder))?)
    }

    pub fn report(&mut self, finding: Finding) {
        self.diagnosis.findings.push(finding);
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.diagnosis.findings.iter().any(|finding| finding.kind == kind)
    }

    pub fn checked(&mut self, what: impl Into<String>) {
        self.diagnosis.checked.push(what.into());
    }

    pub fn progress(&self, stage: &str, done: usize, total: usize) {
        (self.examination.progress)(stage, done, total);
    }

    /// Loads an altered copy of the model. Its files last as long as the folder returned.
    pub fn open_copy(
        &self,
        copy: &Model,
        fused: bool,
    ) -> Result<(Session, tempfile::TempDir), Error> {
        let &Examination { runtime, options, scratch, .. } = self.examination;
        let folder = tempfile::tempdir_in(scratch).map_err(|error| Error::file(scratch, error))?;
        let path = folder.path().join("copy.onnx");
        copy.save(&path)?;
        let options = SessionOptions { unoptimized: !fused, ..options.clone() };
        Ok((Session::open(runtime, path, &options)?, folder))
    }
}
