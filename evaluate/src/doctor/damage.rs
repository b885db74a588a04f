//! Holds what quantizing has lost to the limit, and says where a loss over it comes from.

use super::diagnosis::Ranking;
use super::finding::{Finding, Kind, Severity, count};
use super::patient::Patient;
use super::wiring;
use crate::{Verification, max_kl};

/// An input range this many times the median site's comes from outliers.
const OUTLIER_FACTOR: f32 = 10.0;

/// What is known of the loss, beside the KL from a reference on the examination's text.
pub(super) struct Evidence<'a> {
    /// From the gate, run just now.
    pub verified: Option<&'a Verification>,
    /// From the gate of the job that wrote this very file.
    pub recorded: Option<&'a Verification>,
    /// From the same graph with float activations, on the examination's text.
    pub activations_kl: Option<f64>,
    /// The length of that text.
    pub tokens: usize,
}

struct Loss {
    kl: f64,
    /// What it is a distance from, and on which text.
    basis: String,
    /// The share of positions that keep their likeliest token.
    same_top: Option<f64>,
    /// The KL of the gate's prompt pass, which need not be its worst.
    prompt_kl: Option<f64>,
}

impl Loss {
    fn on_text(kl: f64, baseline: &str, tokens: usize) -> Self {
        let basis = format!("{baseline} on {tokens} tokens");
        Self { kl, basis, same_top: None, prompt_kl: None }
    }

    fn at_gate(gate: &Verification, baseline: &str) -> Option<Self> {
        let (name, worst) = gate.passes().max_by(|(_, a), (_, b)| a.kl.total_cmp(&b.kl))?;
        Some(Self {
            kl: worst.kl,
            basis: format!("{baseline} worst pass ({name}, {} tokens)", worst.positions),
            same_top: Some(worst.same_top),
            prompt_kl: Some(gate.prompt.kl),
        })
    }
}

pub(super) fn judge(patient: &mut Patient, evidence: Evidence) {
    let Evidence { verified, recorded, activations_kl, tokens } = evidence;
    let measured = verified
        .and_then(|gate| Loss::at_gate(gate, "the reference in the gate's"))
        .or_else(|| Some(Loss::on_text(patient.diagnosis.kl?, "the reference", tokens)));
    patient.diagnosis.kl = measured.as_ref().map(|loss| loss.kl);
    let whole = measured.or_else(|| Loss::at_gate(recorded?, "its float model in its job's"));
    if whole.is_none() && wiring::is_quantized(&patient.model.graph) {
        patient.report(unmeasured("KL", patient.diagnosis.max_kl));
    }

    let limit = patient.diagnosis.max_kl;
    let part =
        activations_kl.map(|kl| Loss::on_text(kl, "its own graph with float activations", tokens));
    let losses: Vec<_> = whole.into_iter().chain(part).collect();
    for Loss { kl, basis, .. } in &losses {
        let size = max_kl::loss(*kl);
        patient.checked(format!(
            "KL from {basis}: {kl:.5}, a {size} loss, against a limit of {limit}"
        ));
    }
    let Some(worst) = losses.into_iter().max_by(|a, b| a.kl.total_cmp(&b.kl)) else { return };
    patient.judged_kl = Some(worst.kl);
    if worst.kl.is_finite() && worst.kl > limit {
        patient.report(damage(&worst, patient.diagnosis.ranking.as_ref(), limit));
    } else if !worst.kl.is_finite() && !patient.has(Kind::NonFinite) {
        let summary = format!("KL from {} is not finite.", worst.basis);
        patient.report(
            Finding::fault(Kind::NonFinite, summary)
                .cause("Some logits are NaN or infinite on that text.")
                .remedy("Check the scales, and keep in float32 what overflows in float16."),
        );
    }
}

pub(super) fn unmeasured(measure: &str, limit: f64) -> Finding {
    Finding::new(Severity::Note, Kind::Unmeasured, "What quantizing the weights has lost was not measured.")
        .cause(format!("That takes the float model. Without it, a model that is far over its limit of {measure} {limit} can pass every other check."))
        .remedy("Run the doctor again, and name the float model with --reference.")
}

fn damage(loss: &Loss, ranking: Option<&Ranking>, limit: f64) -> Finding {
    let Loss { kl, basis, same_top, prompt_kl } = loss;
    let changed = same_top.map_or(String::new(), |same| {
        format!(" The likeliest token is another at {:.0}% of positions.", 100.0 * (1.0 - same))
    });
    let size = max_kl::loss(*kl);
    let summary = format!("A {size} loss: KL {kl:.4} from {basis}; the limit is {limit}.{changed}");
    let finding = Finding::fault(Kind::Damage, summary);
    match (prompt_kl.filter(|kl| *kl <= limit), ranking) {
        (Some(kl), _) => finding
            .cause(format!("The prompt pass is within the limit, at KL {kl:.4}, so the rest comes with the cache, the length or the text."))
            .remedy("Keep the cache in float, and calibrate on samples as long as the prompts."),
        (None, ranking) => explain(finding, ranking, "KL", limit),
    }
}

pub(super) fn explain(
    finding: Finding,
    ranking: Option<&Ranking>,
    measure: &str,
    limit: f64,
) -> Finding {
    let Some(ranking) = ranking else {
        return finding
            .cause("Its weights differ from the float model's. Its sites are ranked only where --reference is the very ONNX file that was quantized.")
            .remedy("Use more bits, or a quantizer that calibrates.");
    };
    let Ranking { kl_sites, kl_excluded, exclude, .. } = ranking;
    let (mut causes, mut remedies) = (Vec::new(), Vec::new());
    if let Some(kl) = ranking.kl_elsewhere.filter(|kl| *kl > limit) {
        let cost =
            if kl.is_finite() { format!("cost {measure} {kl:.3}") } else { "give NaN".to_owned() };
        causes.push(format!("Quantizers outside the linear layers alone {cost}."));
        remedies.push("Quantize only the linear layers.".to_owned());
    }
    if *kl_sites > limit {
        causes.push(format!(
            "On a short text, the linear layers alone cost {measure} {kl_sites:.3}."
        ));
        causes.extend(outliers(ranking));
        if !exclude.is_empty() {
            let matmuls = count(exclude.len(), "MatMul");
            remedies.push(format!(
                "Exclude the {matmuls} listed, which leaves {measure} {kl_excluded:.3}."
            ));
        }
        if *kl_excluded > limit {
            remedies.push("Exclusions alone do not meet the limit.".to_owned());
        }
    }
    if causes.is_empty() {
        causes.push("On a short text, no part that can be switched to float is over the limit alone: the errors add up, or lie in the weights, or ONNX Runtime fuses the graph wrongly.".to_owned());
        remedies.push("Quantize only the linear layers, or use more bits.".to_owned());
    }
    finding.cause(causes.join(" ")).remedy(remedies.join(" ")).nodes(exclude.clone())
}

fn outliers(ranking: &Ranking) -> Option<String> {
    let mut ranges: Vec<f32> = ranking.sites.iter().filter_map(|site| site.range).collect();
    ranges.sort_by(f32::total_cmp);
    let median = *ranges.get(ranges.len() / 2)?;
    let worst = ranking.sites.first()?;
    let range = worst.range.filter(|range| *range > OUTLIER_FACTOR * median)?;
    Some(format!(
        "Activation outliers stretch the input range of {} to {range:.0}, where the median site has {median:.1}, so its ordinary values are rounded away.",
        worst.nodes.first()?
    ))
}
