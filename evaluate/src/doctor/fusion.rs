//! Valid graphs that ONNX Runtime's integer kernels compute wrongly or slowly.

use ortq_graph::{DataType, MatMulForm, QuantizedMatMul, Scaling};
use ortq_runtime::{Provider, optimized_nodes, processor_saturates};

use super::finding::{Finding, Kind, Severity, count};
use super::patient::{Examination, Patient};
use super::wiring::{self, label};
use crate::{Error, Kernels};

/// Two products of 255 and this just fit the 16 bits in which the kernel adds them.
const LARGEST_SAFE_WEIGHT: u8 = 64;

pub(super) fn examine_patterns(patient: &mut Patient) -> Result<(), Error> {
    let mut layers = wiring::linear_layers(&patient.model.graph);
    layers.retain(runs_on_integers);
    let mut misfused: Vec<(&str, Vec<String>)> = Vec::new();
    for layer in &layers {
        let Some(pattern) = misfused_pattern(layer) else { continue };
        let name = label(layer.graph, layer.node);
        match misfused.iter_mut().find(|(known, _)| *known == pattern) {
            Some((_, nodes)) => nodes.push(name),
            None => misfused.push((pattern, vec![name])),
        }
    }

    let misfused = misfused.into_iter().map(|(pattern, nodes)| {
        let matmuls = count(nodes.len(), "MatMul");
        Finding::fault(Kind::Misfused, format!("ONNX Runtime fuses {matmuls} with {pattern} wrongly."))
            .cause("Its integer kernel takes only one scale an activation and one an output channel. Given others, it fails or gives wrong results.")
            .remedy("Use one scale for each activation and one for each output channel, or leave the activations in float.")
            .nodes(nodes)
    });
    let findings: Vec<_> = misfused.chain(saturation(&layers)?).collect();
    patient.diagnosis.findings.extend(findings);
    Ok(())
}

/// ONNX Runtime fuses a MatMul only with a DequantizeLinear that it reads directly.
fn runs_on_integers(layer: &QuantizedMatMul) -> bool {
    layer.multiplies_integers() && layer.activation.iter().all(|input| input.steps().is_empty())
}

fn misfused_pattern(layer: &QuantizedMatMul) -> Option<&'static str> {
    let (activation, weight) = (layer.activation.as_ref()?, &layer.weight);
    // 4-bit weights are never fused with a quantized activation, nor these with a quantized output.
    let is_eight_bits = matches!(weight.stored()?.dtype(), DataType::U8 | DataType::I8);
    let has_rounded_output = wiring::after_rounding(layer.graph, layer.output).is_some();
    if !layer.is_qdq() || !is_eight_bits || has_rounded_output {
        return None;
    }
    let is_direct = layer.form == MatMulForm::MatMul && weight.steps().is_empty();
    match (activation.scaling, weight.scaling) {
        (Scaling::PerAxis(_) | Scaling::Blockwise { .. }, _) => {
            Some("per-channel or per-token activation scales")
        }
        (_, Scaling::Blockwise { .. }) => Some("a quantized activation and blockwise weights"),
        (_, Scaling::PerAxis(0 | -2)) if is_direct => Some("weight scales along the input axis"),
        _ => None,
    }
}

fn saturation(layers: &[QuantizedMatMul]) -> Result<Option<Finding>, Error> {
    if !processor_saturates() {
        return Ok(None);
    }
    let is_unsafe = |byte: &u8| byte.cast_signed().unsigned_abs() > LARGEST_SAFE_WEIGHT;
    let mut nodes = Vec::new();
    for layer in layers {
        if let Some(weight) = layer.weight.stored().filter(|weight| weight.dtype() == DataType::I8)
            && weight.bytes()?.iter().any(is_unsafe)
        {
            nodes.push(label(layer.graph, layer.node));
        }
    }
    let matmuls = count(nodes.len(), "MatMul");
    let summary =
        format!("On this processor, other clients saturate in {matmuls} with signed weights.");
    let finding = Finding::new(Severity::Warning, Kind::Saturation, summary)
        .cause("Without VNNI, the u8 x s8 kernel adds in 16 bits and overflows. ortq avoids that kernel; a default session does not.")
        .remedy("Use unsigned weights (--target portable, or weight_type=QUInt8), or set session.x64quantprecision=1 in each client.")
        .nodes(nodes);
    Ok(Some(finding).filter(|finding| !finding.nodes.is_empty()))
}

pub(super) fn examine_kernels(patient: &mut Patient) -> Result<(), Error> {
    let (examination, graph) = (patient.examination, &patient.model.graph);
    if examination.options.provider != Provider::Cpu || !wiring::is_quantized(graph) {
        return Ok(());
    }
    patient.progress("counting fused kernels", 0, 0);
    let Examination { runtime, options, scratch, .. } = examination;
    let optimized = optimized_nodes(runtime, &patient.files.graph, options, scratch)?;
    let kernels = Kernels::count(graph, &optimized);
    let written = kernels.static_written + kernels.weight_only_written;
    if kernels.unfused() > 0 {
        let stayed_float = |name: &String| {
            optimized.iter().any(|node| {
                node.name.starts_with(name)
                    && ["MatMul", "Gemm", "FusedMatMul"].contains(&&*node.op_type)
            })
        };
        let layers = wiring::outer_qdq_layers(graph);
        let names = layers.iter().map(|layer| label(graph, layer.node));
        let summary =
            format!("{} of {written} quantized MatMuls get no integer kernel.", kernels.unfused());
        let finding = Finding::new(Severity::Warning, Kind::Unfused, summary)
            .cause("They are dequantized on every run, which is slower than float. Usual reasons: signed activations or zero points that several MatMuls share, a float bias on a Gemm, or 4-bit weights under a quantized activation.")
            .remedy("Use unsigned 8-bit activations (activation_type=QUInt8).")
            .nodes(names.filter(stayed_float).collect());
        patient.report(finding);
    }
    patient.checked(format!(
        "ONNX Runtime's fusions: {} integer and {} MatMulNBits kernels",
        kernels.integer, kernels.matmul_nbits
    ));
    Ok(())
}
