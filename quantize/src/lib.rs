//! Post-training quantization of a language model's ONNX graph.
//!
//! There is one quantizer, and it works on graph structure, never on names. Its subject is the
//! *site*: one activation with the linear layers that read it, or the embedding table.
//!
//! 1. [`Transforms`] make the float model easier to quantize without changing what it computes:
//!    residual rotation (QuaRot, SpinQuant), SmoothQuant, the online Hadamard transform and outlier
//!    channels kept in float (LLM.int8), among others. One whose structure is missing declines.
//! 2. Each site is rounded, by GPTQ unless [`Weights`] says otherwise, at each precision that it may
//!    end up in.
//! 3. A sensitivity analysis measures the KL that each of those adds to the output.
//! 4. Mixed precision promotes the most sensitive sites, and the result is written into the graph.
//!
//! The [`Summary`] says what was done to each site, and why a transform declined.
//!
//! ```no_run
//! use ortq_quantize::{Calibration, Preset, Settings, quantize};
//!
//! # fn run(samples: Vec<Vec<u32>>, workspace: &ortq_calibrate::Workspace) -> ortq_quantize::Result<()> {
//! let mut settings = Settings::default();
//! settings.preset = Preset::W4;
//! let float = ortq_graph::Model::load("float/model.onnx")?;
//! let quantized = quantize(float, Calibration::Samples(samples), &settings, workspace)?;
//! quantized.model.save("w4/model.onnx")?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod calibration;
mod checkpoint;
mod emit;
mod encoders;
mod error;
mod exclusions;
mod experts;
mod fit;
mod float_model;
mod gradients;
mod half_precision;
mod kv_cache;
mod math;
mod mixed_precision;
mod names;
mod notes;
mod observe;
mod pipeline;
mod prepare;
mod recipe;
mod sensitivity;
mod sequential;
mod settings;
mod sinks;
mod site;
mod summary;
mod text;
mod trace;
mod transform;
mod validation;

pub use calibration::Calibration;
pub use error::{Error, Result};
pub use exclusions::check_exclusions;
pub use names::transform_name;
pub use pipeline::{Quantized, quantize, quantize_each, quantize_resumable};
pub use settings::{
    Activations, KvCache, Preset, RangeMethod, Rounding, Settings, Target, Transforms, Weights,
};
pub use summary::{Declined, Excluded, Precision, SiteSummary, Summary};

#[cfg(test)]
mod tests;
