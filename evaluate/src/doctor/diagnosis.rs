//! What the doctor found.

use serde::Serialize;

use super::finding::{Finding, Kind, Severity};
use crate::max_kl;

/// The result of [`diagnose`](crate::diagnose).
#[derive(Clone, Debug, Default, Serialize)]
pub struct Diagnosis {
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// What was examined, a phrase each.
    pub checked: Vec<String>,
    /// From the reference: on the gate's worst pass if that was run, else on the examination's text.
    pub kl: Option<f64>,
    /// The limit that KL was held to.
    pub max_kl: f64,
    /// `None` for a float model, or where no site could be switched to float.
    pub ranking: Option<Ranking>,
}

impl Diagnosis {
    /// Whether no finding is a fault. Warnings and notes do not count.
    pub fn is_healthy(&self) -> bool {
        self.findings.iter().all(|finding| finding.severity != Severity::Fault)
    }
}

/// A diagnosis in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// No fault was found, and what quantizing lost, if anything, is within the limit.
    Healthy,
    /// No fault was found, but with no float model the loss could be of any size.
    Unmeasured,
    /// It works, but has lost more than the limit allows.
    Degraded,
    /// It has lost most of its quality, or has some other fault.
    Broken,
}

/// The result of [`grade`](crate::grade).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Grade {
    /// What the findings amount to.
    pub verdict: Verdict,
    /// The findings, and what was checked.
    pub diagnosis: Diagnosis,
}

impl Grade {
    /// `kl` is the figure that was held to the limit.
    pub(super) fn of(diagnosis: Diagnosis, kl: Option<f64>) -> Self {
        let findings = || diagnosis.findings.iter();
        let mut faults = findings().filter(|finding| finding.severity == Severity::Fault);
        let verdict = if diagnosis.is_healthy() {
            let is_unmeasured = findings().any(|finding| finding.kind == Kind::Unmeasured);
            if is_unmeasured { Verdict::Unmeasured } else { Verdict::Healthy }
        } else if faults.all(|fault| fault.kind == Kind::Damage)
            && kl.is_some_and(|kl| kl <= max_kl::USABLE)
        {
            Verdict::Degraded
        } else {
            Verdict::Broken
        };
        Self { verdict, diagnosis }
    }
}

/// The sites by sensitivity, and those to leave in float.
///
/// KL is from the reference or, with none, from the same graph with float activations.
#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    /// The worst first.
    pub sites: Vec<RankedSite>,
    /// Whether the sites' sensitivity includes the rounding of their weights.
    pub includes_weights: bool,
    /// With every site quantized, and nothing else.
    pub kl_sites: f64,
    /// With only the quantizers that belong to no linear layer; `None` if there are none.
    pub kl_elsewhere: Option<f64>,
    /// The MatMuls to leave in float. Empty if the sites are within the limit.
    pub exclude: Vec<String>,
    /// `kl_sites` with those excluded.
    pub kl_excluded: f64,
}

/// One activation with its linear layers, and what quantizing them costs.
#[derive(Clone, Debug, Serialize)]
pub struct RankedSite {
    /// The linear layers that read one activation.
    pub nodes: Vec<String>,
    /// The error of their output relative to its size, on float inputs.
    pub error: f64,
    /// With only this site quantized. Measured for the worst few.
    pub kl: Option<f64>,
    /// The range that the activation's quantizer covers.
    pub range: Option<f32>,
}
