//! What calibration, sensitivity and diagnosis need to know of a model's task.

use ndarray::ArrayView2;
use ortq_graph::{Tensor, ValueId};

use crate::Result;

/// How one graph is fed and judged. [`find_task`](crate::find_task) gives a graph's own.
pub trait Task: Send + Sync {
    /// Every input of the graph by name, for one pass over a sample's token ids with no state from
    /// an earlier pass. Fails if the graph has an input that this task cannot feed.
    fn feeds(&self, sample: &[u32]) -> Result<Vec<(String, Tensor)>>;

    /// The graph output by which a quantized model is compared with the float one.
    fn compared_output(&self) -> ValueId;

    /// How far a candidate's compared output is from the reference's for one sample, each as a
    /// matrix whose columns are its last axis. Zero if they mean the same; infinite if the shapes
    /// differ or a value is not finite.
    fn divergence(&self, reference: ArrayView2<f32>, candidate: ArrayView2<f32>) -> f64;
}
