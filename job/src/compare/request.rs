//! What a comparison is asked to measure.

use std::path::PathBuf;

use ortq_calibrate::Source;
use ortq_runtime::Provider;

/// A request to measure how far quantized models are from their float model, and how they run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compare {
    /// The float model: a folder, an `.onnx` file or a Hub id.
    pub float: String,
    /// The models to compare with it.
    pub quantized: Vec<String>,
    /// The text to score.
    pub data: Vec<Source>,
    /// The column to read from tables, where it cannot be told from the rows.
    pub column: Option<String>,
    /// How many windows to score from each source.
    pub windows: usize,
    /// Tokens in a window, of which the second half is scored. It is cut to the model's context,
    /// and may then be at most 32,768, or 4,096 if a model has no KV cache.
    pub window_tokens: usize,
    /// Prompts for every model to answer. Empty takes built-in ones.
    pub prompts: Vec<String>,
    /// The longest reply; 0 skips the replies.
    pub max_new_tokens: usize,
    /// Whether to measure speed and memory.
    pub speed: bool,
    /// The most KL that passes. With none, only NaN, errors and the task fail a model.
    pub max_kl: Option<f64>,
    /// Where the quantized models run. The float model is scored on the CPU.
    pub provider: Provider,
    /// A file of rows with their answers, on which every model is scored.
    pub task: Option<PathBuf>,
    /// As a job's [`max_task_drop`](crate::GateSettings::max_task_drop).
    pub max_task_drop: Option<f64>,
}

impl Compare {
    /// A comparison on the built-in text and prompts.
    pub fn new(
        float: impl Into<String>,
        quantized: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            float: float.into(),
            quantized: quantized.into_iter().map(Into::into).collect(),
            data: vec![Source::builtin()],
            column: None,
            windows: 8,
            window_tokens: 512,
            prompts: Vec::new(),
            max_new_tokens: 64,
            speed: true,
            max_kl: None,
            provider: Provider::Cpu,
            task: None,
            max_task_drop: None,
        }
    }
}
