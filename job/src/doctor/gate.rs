//! What the doctor can learn from a job's quality gate.

use anyhow::Result;
use ortq_calibrate::{CalibrationSettings, GateText, draw_unseen};
use ortq_evaluate::{Gate, VerificationText};
use ortq_runtime::{Tokenizer, context_length};

use crate::pipeline::verification_text;
use crate::report::Report;
use crate::request::GateSettings;
use crate::runnable::Runnable;

pub(super) struct Consulted {
    /// What a default job verifies on, if there is a reference to verify against.
    text: Option<VerificationText>,
    /// That of the job that wrote the model's folder, if one did.
    pub report: Option<Report>,
}

impl Consulted {
    pub fn new(
        model: &Runnable,
        reference: Option<&Runnable>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let text = reference.map(|reference| default_text([model, reference], tokenizer));
        Ok(Self { text: text.transpose()?, report: Report::open(&model.folder).ok() })
    }

    pub fn gate(&self) -> Option<Gate<'_>> {
        let recorded = self.report.as_ref().map(|report| Gate::Recorded(&report.gate.verification));
        self.text.as_ref().map(Gate::Run).or(recorded)
    }
}

fn default_text(models: [&Runnable; 2], tokenizer: &Tokenizer) -> Result<VerificationText> {
    let mut longest = usize::MAX;
    for model in models {
        longest = longest.min(context_length(&model.folder)?.unwrap_or(usize::MAX)).max(2);
    }
    let (mut settings, gate) = (CalibrationSettings::default(), GateSettings::default());
    settings.max_tokens = settings.max_tokens.min(longest);
    let (tokens, long_window) = (gate.tokens, gate.long_window.min(longest));
    let drawn =
        draw_unseen(&settings, GateText { data: &[], tokens, long_window }, tokenizer, &[])?;
    Ok(verification_text(&drawn, longest, gate.decode_steps))
}
