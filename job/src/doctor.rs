//! What is wrong with a model, why, and what to do.

mod encoder;
#[cfg(feature = "full")]
mod gate;
mod records;
mod remedies;
mod request;

use ortq_evaluate::{Diagnosis, Examination, Gate, Grade, Verdict, grade};
use ortq_runtime::{EncoderTask, SessionOptions, Tokenizer};
use serde::Serialize;

pub use self::request::Doctor;
use crate::context::Context;
use crate::error::Result;
use crate::runnable::Runnable;
use crate::unfinished::Unfinished;

/// Raised when a key changes its meaning or goes.
const VERSION: u32 = 1;
const PROMPTS: [&str; 3] =
    ["What is the capital of France?", "Say hello in one short sentence.", "What is 2 plus 3?"];
/// Model-written paragraphs of several kinds. Their starts together pass 256 tokens.
const TEXT: &str = include_str!("doctor/probe.txt");
const PIECE_TOKENS: usize = 56;

/// What a [`Doctor`] found.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct DoctorReport {
    /// The version of the JSON format.
    pub version: u32,
    /// Whether no finding is a fault.
    pub healthy: bool,
    /// What the findings amount to, and whether the loss from quantizing was measured at all.
    pub verdict: Verdict,
    /// The model, as it was named.
    pub model: String,
    /// The float model, if one was named.
    pub reference: Option<String>,
    /// What the model gives, if it is an encoder. Every KL is then the error of that task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<EncoderTask>,
    /// The checks, the findings and the most sensitive sites.
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
}

impl Doctor {
    /// Examines `model` by itself.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// Runs every check. A broken model is no error: see [`DoctorReport::healthy`].
    pub fn run(&self, context: &Context) -> Result<DoctorReport> {
        context.perform(|| examine(self, context))
    }
}

fn examine(request: &Doctor, context: &Context) -> anyhow::Result<DoctorReport> {
    let model = Runnable::find(&request.model, context)?;
    let reference = request.reference.as_deref().map(|name| Runnable::find(name, context));
    let reference = reference.transpose()?;
    let tokenizer = Tokenizer::open(&model.folder)?;
    let mut text = Vec::new();
    for paragraph in TEXT.replace('\r', "").split("\n\n") {
        text.extend(tokenizer.encode(paragraph, true)?.into_iter().take(PIECE_TOKENS));
    }
    let prompts = if request.prompts.is_empty() {
        PROMPTS.map(String::from).into()
    } else {
        request.prompts.clone()
    };

    let task = EncoderTask::of_model(&model.onnx)?;
    let texts = task.map(|task| encoder::texts(&model.folder, task, TEXT)).transpose()?;

    let scratch = Unfinished::temporary()?;
    let examination = Examination {
        runtime: &context.runtime(request.provider)?,
        options: &SessionOptions {
            provider: request.provider,
            map_weights_in_place: true,
            ..context.session_options()
        },
        model: &model.onnx,
        reference: reference.as_ref().map(|reference| reference.onnx.as_path()),
        text: &text,
        prompts: &prompts,
        raw: request.raw,
        max_kl: request.max_kl,
        scratch: scratch.path(),
        progress: &|stage, done, total| context.progress.update(stage, done, total),
    };
    #[cfg(feature = "full")]
    let consulted =
        gate::Consulted::new(&model, reference.as_ref().filter(|_| task.is_none()), &tokenizer)?;
    #[cfg(feature = "full")]
    let gate = consulted.gate();
    #[cfg(not(feature = "full"))]
    let gate = None;
    let Grade { mut verdict, mut diagnosis, .. } =
        grade(&examination, texts.as_ref().map(Gate::Run).or(gate))?;
    remedies::add_generation(&mut diagnosis, request, &prompts, context);
    #[cfg(feature = "full")]
    remedies::add_quantization(&mut diagnosis, (request, task), consulted.report.as_ref(), context);
    records::verify_checksums(&model.folder, &mut diagnosis, &mut verdict);
    records::check_recorded_gate(&model.folder, &mut diagnosis, &mut verdict);

    // A check whose run was stopped could pass for a finding.
    context.progress.check_cancelled()?;
    let (model, reference) = (request.model.clone(), request.reference.clone());
    Ok(DoctorReport {
        version: VERSION,
        healthy: diagnosis.is_healthy(),
        verdict,
        model,
        reference,
        task,
        diagnosis,
    })
}
