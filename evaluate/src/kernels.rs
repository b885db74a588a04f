//! Whether ONNX Runtime turns the written QDQ patterns into the kernels they were written for.
//!
//! A pattern that it leaves alone still computes rightly, but dequantizes its weight on every run.

use std::fs;
use std::path::Path;

use ortq_graph::{Graph, Model, QuantizedMatMul, QuantizedOperand};
use ortq_runtime::{Decoder, Keep, OptimizedNode, Runtime, SessionOptions, optimized_nodes};
use serde::{Deserialize, Serialize};

use crate::Error;

const INTEGER_KERNELS: [&str; 4] =
    ["MatMulIntegerToFloat", "QLinearMatMul", "QGemm", "MatMulInteger"];

/// A graph's quantized MatMuls as written, beside the kernels that ONNX Runtime runs for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernels {
    /// MatMuls written with a quantized activation and a quantized weight.
    pub static_written: usize,
    /// Integer kernels in the optimized graph.
    pub integer: usize,
    /// MatMuls written with a float activation and a quantized weight.
    pub weight_only_written: usize,
    /// MatMulNBits nodes in the optimized graph.
    pub matmul_nbits: usize,
}

impl Kernels {
    /// Counts both. `optimized` comes from [`ortq_runtime::optimized_nodes`] on the same file.
    pub fn count(written: &Graph, optimized: &[OptimizedNode]) -> Self {
        Self::among(written, &optimized.iter().map(|node| &*node.op_type).collect::<Vec<_>>())
    }

    /// Opens a decoder, and counts from the profile of one pass. That spares loading the file a
    /// second time, and writing its weights to `scratch`, unless the graph has branches.
    pub fn open_and_count(
        runtime: &Runtime,
        path: &Path,
        options: &SessionOptions,
        scratch: &Path,
    ) -> Result<(Decoder, Self), Error> {
        let written = Model::load(path)?.graph;
        // One pass does not take every branch.
        if QuantizedMatMul::all(&written).iter().any(|one| !std::ptr::eq(one.graph, &written)) {
            let kernels = Self::count(&written, &optimized_nodes(runtime, path, options, scratch)?);
            return Ok((Decoder::open(runtime, path, options)?, kernels));
        }
        let failed = |error| Error::file(scratch, error);
        let folder = tempfile::tempdir_in(scratch).map_err(failed)?;
        let profile = Some(folder.path().join("profile"));
        let mut decoder =
            Decoder::open(runtime, path, &SessionOptions { profile, ..options.clone() })?;
        decoder.logits(&[0], Keep::Last)?;
        decoder.end_profile();

        let mut profile = String::new();
        for file in fs::read_dir(&folder).map_err(failed)? {
            let bytes = file.and_then(|file| fs::read(file.path())).map_err(failed)?;
            profile += &String::from_utf8_lossy(&bytes);
        }
        // It is not parsed as JSON, because nodes' names stand in it unescaped.
        let operators = profile.split("\"op_name\"").skip(1);
        let operators: Vec<_> = operators.filter_map(|rest| rest.split('"').nth(1)).collect();
        Ok((decoder, Self::among(&written, &operators)))
    }

    fn among(written: &Graph, operators: &[&str]) -> Self {
        let running = |kernels: &[&str]| {
            operators.iter().filter(|operator| kernels.contains(operator)).count()
        };
        let mut kernels = Self {
            integer: running(&INTEGER_KERNELS),
            matmul_nbits: running(&["MatMulNBits"]),
            ..Self::default()
        };
        for matmul in QuantizedMatMul::all(written).iter().filter(|one| is_fusable(&one.weight)) {
            match matmul.activation.as_ref().filter(|activation| is_fusable(activation)) {
                Some(_) => kernels.static_written += 1,
                None => kernels.weight_only_written += 1,
            }
        }
        kernels
    }

    /// How many quantized MatMuls got no kernel of their kind.
    pub fn unfused(&self) -> usize {
        self.static_written.saturating_sub(self.integer)
            + self.weight_only_written.saturating_sub(self.matmul_nbits)
    }
}

/// Whether it comes from a DequantizeLinear, with at most a Transpose in between.
fn is_fusable(operand: &QuantizedOperand) -> bool {
    operand.dequantized.is_some() && operand.steps().iter().all(|step| step.op_type == "Transpose")
}
