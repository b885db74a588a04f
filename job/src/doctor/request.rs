//! What the doctor is asked to examine.

use ortq_runtime::Provider;

/// A request to examine a model that any tool quantized, or none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Doctor {
    /// A folder, an `.onnx` file or a Hub id.
    pub model: String,
    /// The float model: with it the quality gate is run, and loops can be attributed.
    pub reference: Option<String>,
    /// Prompts whose replies should end. Empty takes built-in ones.
    pub prompts: Vec<String>,
    /// Whether to send the prompts without the chat template.
    pub raw: bool,
    /// The most KL that passes. By default it is the gate's limit for the model's precision.
    pub max_kl: Option<f64>,
    /// Where the model runs.
    pub provider: Provider,
}
