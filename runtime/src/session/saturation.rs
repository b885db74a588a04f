//! On x86 without VNNI, the kernel for u8 activations and s8 weights adds pairs of products in
//! 16 bits and saturates. ONNX Runtime can rewrite the weights to u8 as it loads, but that slows
//! other processors and weight-only graphs, so it is asked for only where it is needed.

use ortq_graph::{DataType, Graph, QuantizedMatMul};

pub(super) fn threatens(graph: &Graph) -> bool {
    processor_saturates() && multiplies_signed_integers(graph)
}

pub(super) fn multiplies_signed_integers(graph: &Graph) -> bool {
    let matmuls = QuantizedMatMul::all(graph);
    matmuls.iter().any(|one| one.multiplies_integers() && one.weight.dtype() == Some(DataType::I8))
}

/// Whether ONNX Runtime's default u8 x s8 kernel can overflow on this processor.
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
pub fn processor_saturates() -> bool {
    // With AVX-512, ONNX Runtime takes those kernels whether or not AVX-VNNI is there.
    if is_x86_feature_detected!("avx512bw") {
        !is_x86_feature_detected!("avx512vnni")
    } else {
        !is_x86_feature_detected!("avxvnni")
    }
}

/// Whether ONNX Runtime's default u8 x s8 kernel can overflow on this processor.
#[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
pub fn processor_saturates() -> bool {
    false
}
