//! The dense MLP, gated (SwiGLU, GeGLU) or plain.

use ortq_graph::ValueId;

use super::{FeedForward, Size};
use crate::activation::Activation;
use crate::builder::Builder;
use crate::error::Result;
use crate::linear::{Group, Modules};

#[derive(Clone, Copy)]
pub(crate) struct Dense {
    /// Relative to the layer, as is `output`. In a gated MLP the gate comes first.
    pub input: Modules,
    pub output: &'static str,
    pub width: usize,
    pub gated: bool,
    pub activation: Activation,
    pub bias: bool,
}

impl Dense {
    fn input_widths(&self) -> Vec<usize> {
        vec![self.width; if self.gated { 2 } else { 1 }]
    }
}

impl FeedForward for Dense {
    fn build(&self, builder: &mut Builder, layer: &str, x: ValueId) -> Result<ValueId> {
        let group =
            Group { layer, modules: &self.input, widths: &self.input_widths(), bias: self.bias };
        let mut parts = builder.project_apart(&group, x)?.into_iter();
        let name = format!("{layer}.mlp.activation");
        let mut y = self.activation.apply(&mut builder.graph, &name, parts.next().unwrap_or(x));
        for linear in parts {
            y = builder.graph.op("Mul", &format!("{name}/gate"), [y, linear], []);
        }
        let output = format!("{layer}.{}", self.output);
        builder.linear(&output, y, [self.width, builder.hidden], self.bias)
    }

    fn size(&self, hidden: usize) -> Size {
        let channels = self.input_widths().iter().sum::<usize>() + self.width;
        Size { parameters: hidden as f64 * channels as f64, widest: self.width }
    }
}
