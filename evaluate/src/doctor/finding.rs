//! One result of a check.

use serde::Serialize;

/// One thing that is wrong, with its cause and what to do.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// Which check found it.
    pub kind: Kind,
    /// What was seen, in a sentence.
    pub summary: String,
    /// Why it happens.
    pub cause: String,
    /// What the user can do about it.
    pub remedy: String,
    /// The nodes concerned, the first or worst first.
    pub nodes: Vec<String>,
}

/// How much a finding matters. The gravest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The model is broken.
    Fault,
    /// It works here, but slowly, or not in every client.
    Warning,
    /// An observation that is not held against the model.
    Note,
}

/// What a finding is about, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A scale is zero, infinite or NaN.
    BadScale,
    /// The attention mask passes through a quantizer.
    QuantizedMask,
    /// Attention probabilities pass through a quantizer.
    QuantizedSoftmax,
    /// The residual stream passes through a quantizer.
    QuantizedResidual,
    /// Rotary angles pass through a quantizer.
    QuantizedPositions,
    /// The KV cache has the scale that calibration gives an empty tensor.
    UncalibratedCache,
    /// ONNX Runtime fuses a valid pattern into a kernel that fails or computes wrongly.
    Misfused,
    /// Quantized MatMuls get no integer kernel, and are dequantized on every run.
    Unfused,
    /// Signed weights overflow this processor's 16-bit sums in a default session.
    Saturation,
    /// ONNX Runtime cannot load the graph, or fails at some length.
    RunFailure,
    /// The logits hold a NaN or an infinity.
    NonFinite,
    /// A position is predicted differently as the prompt's length changes.
    LengthDependence,
    /// A position is predicted differently through the KV cache.
    CacheDisagreement,
    /// An encoder's result for a text changes with the others in its batch.
    BatchDependence,
    /// The chat template is missing, broken, skipped, or unlike the reference's.
    Template,
    /// The token that ends a reply is not declared in `eos_token_id`.
    StopToken,
    /// A greedy reply repeats itself without end.
    Loop,
    /// A greedy reply does not end within the tokens allowed.
    MissedStop,
    /// KL from the float model is over the limit.
    Damage,
    /// The model no longer matches its fingerprint.
    Drift,
    /// A reply differs from the fingerprint's only because two tokens were almost level.
    NearTie,
    /// With no float model, the loss from quantizing the weights is unknown.
    Unmeasured,
    /// A file of the model is missing, or differs from the checksum that its job recorded.
    ChecksumMismatch,
    /// The job that wrote the model recorded that it missed its quality gate.
    MissedGate,
}

impl Finding {
    pub(super) fn new(severity: Severity, kind: Kind, summary: impl Into<String>) -> Self {
        let (cause, remedy, nodes) = Default::default();
        Self { severity, kind, summary: summary.into(), cause, remedy, nodes }
    }

    /// A fault with no cause or remedy yet.
    pub fn fault(kind: Kind, summary: impl Into<String>) -> Self {
        Self::new(Severity::Fault, kind, summary)
    }

    /// Sets the cause.
    pub fn cause(self, cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), ..self }
    }

    /// Sets the remedy.
    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }

    pub(super) fn nodes(self, nodes: Vec<String>) -> Self {
        Self { nodes, ..self }
    }
}

/// "1 MatMul", "2 MatMuls".
pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
