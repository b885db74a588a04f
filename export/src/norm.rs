//! Norms, fused with the residual add before them wherever there is one.

use ortq_graph::{Attribute, MICROSOFT_DOMAIN, Node, Tensor, ValueId};

use crate::builder::Builder;
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) enum Norm {
    /// Scales by the stored weight plus `offset`.
    Rms {
        epsilon: f32,
        offset: f32,
    },
    /// An RMS norm with no weight of its own.
    Fixed {
        epsilon: f32,
        gain: f32,
    },
    Layer {
        epsilon: f32,
        affine: bool,
    },
    LayerWithoutBias {
        epsilon: f32,
    },
}

/// The residual stream. A branch's output waits here, so that the next norm can add it in.
pub(crate) struct Stream {
    pub sum: ValueId,
    pub pending: Option<ValueId>,
}

impl Stream {
    pub fn new(embedded: ValueId) -> Self {
        Self { sum: embedded, pending: None }
    }

    /// Adds in what is pending, for a reader that is not a norm, and returns the sum.
    pub fn settle(&mut self, builder: &mut Builder, name: &str) -> ValueId {
        if let Some(pending) = self.pending.take() {
            self.sum = builder.graph.op("Add", &format!("{name}/add"), [self.sum, pending], []);
        }
        self.sum
    }
}

impl Norm {
    pub fn epsilon(self) -> f32 {
        let (Self::Rms { epsilon, .. }
        | Self::Fixed { epsilon, .. }
        | Self::Layer { epsilon, .. }
        | Self::LayerWithoutBias { epsilon }) = self;
        epsilon
    }

    /// The RMS norm that only divides.
    pub fn without_weight(self) -> Self {
        Self::Fixed { epsilon: self.epsilon(), gain: 1.0 }
    }

    /// Normalizes each of the `count` heads of `[batch, tokens, count * size]` by itself.
    pub fn normalize_heads(
        self,
        builder: &mut Builder,
        name: &str,
        x: ValueId,
        [count, size]: [usize; 2],
    ) -> Result<ValueId> {
        let heads = builder.reshape_tokens(&format!("{name}/heads"), x, &[count, size]);
        let normalized = self.normalize(builder, name, heads, size)?;
        Ok(builder.reshape_tokens(&format!("{name}/join"), normalized, &[count * size]))
    }

    /// Adds in what is pending and normalizes. The stream moves on to the new sum if `keep_sum`.
    pub fn normalize_stream(
        self,
        builder: &mut Builder,
        name: &str,
        stream: &mut Stream,
        keep_sum: bool,
    ) -> Result<ValueId> {
        let Some(pending) = stream.pending.take() else {
            return self.normalize(builder, name, stream.sum, builder.hidden);
        };
        let (op_type, epsilon) = match self {
            Self::Rms { epsilon, .. } | Self::Fixed { epsilon, .. } => {
                ("SkipSimplifiedLayerNormalization", epsilon)
            }
            Self::Layer { epsilon, .. } | Self::LayerWithoutBias { epsilon } => {
                ("SkipLayerNormalization", epsilon)
            }
        };
        let (gain, bias) = self.parameters(builder, name, builder.hidden)?;
        let mut node = Node::new(op_type, name)
            .in_domain(MICROSOFT_DOMAIN)
            .with_inputs([stream.sum, pending, gain].into_iter().chain(bias))
            .with_attribute("epsilon", Attribute::Float(epsilon));
        if keep_sum {
            stream.sum = builder.graph.add_value(&format!("{name}/sum"));
            node = node.with_outputs([None, None, Some(stream.sum)]);
        }
        builder.add(node)
    }

    /// Normalizes over the last axis.
    pub fn normalize(
        self,
        builder: &mut Builder,
        name: &str,
        x: ValueId,
        width: usize,
    ) -> Result<ValueId> {
        let (gain, bias) = self.parameters(builder, name, width)?;
        Ok(match self {
            Self::Layer { epsilon, .. } | Self::LayerWithoutBias { epsilon } => {
                let inputs = [x, gain].into_iter().chain(bias);
                builder.graph.op(
                    "LayerNormalization",
                    name,
                    inputs,
                    [("epsilon", Attribute::Float(epsilon))],
                )
            }
            // Opset 21 has no RMS norm. ONNX Runtime fuses exactly this spelling of it.
            Self::Rms { epsilon, .. } | Self::Fixed { epsilon, .. } => {
                let squares = builder.with_constant(
                    "Pow",
                    &format!("{name}/square"),
                    x,
                    Tensor::scalar(2f32),
                );
                let mean = builder.with_constant(
                    "ReduceMean",
                    &format!("{name}/mean"),
                    squares,
                    Tensor::vector([-1i64]),
                );
                let padded = builder.with_constant(
                    "Add",
                    &format!("{name}/epsilon"),
                    mean,
                    Tensor::scalar(epsilon),
                );
                let root = builder.graph.op("Sqrt", &format!("{name}/root"), [padded], []);
                let unit = builder.graph.op("Div", &format!("{name}/divide"), [x, root], []);
                builder.graph.op("Mul", name, [unit, gain], [])
            }
        })
    }

    fn parameters(
        self,
        builder: &mut Builder,
        name: &str,
        width: usize,
    ) -> Result<(ValueId, Option<ValueId>)> {
        let (gain, bias) = (format!("{name}.weight"), format!("{name}.bias"));
        Ok(match self {
            Self::Rms { offset, .. } => (builder.parameter(&gain, &[width], offset)?, None),
            Self::Fixed { gain: value, .. } => {
                (builder.graph.constant(&gain, Tensor::vector(vec![value; width])), None)
            }
            Self::LayerWithoutBias { .. } => (builder.parameter(&gain, &[width], 0.0)?, None),
            Self::Layer { affine: true, .. } => (
                builder.parameter(&gain, &[width], 0.0)?,
                Some(builder.parameter(&bias, &[width], 0.0)?),
            ),
            Self::Layer { affine: false, .. } => {
                let mut filled = |name, value: f32| {
                    builder.graph.constant(name, Tensor::vector(vec![value; width]))
                };
                (filled(&gain, 1.0), Some(filled(&bias, 0.0)))
            }
        })
    }
}
