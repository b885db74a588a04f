//! Gemma 4's experts, which work beside its dense MLP. Each of the two has norms of its own.

use ortq_graph::{Tensor, ValueId};

use super::dense::Dense;
use super::experts::Experts;
use super::{FeedForward, Size};
use crate::builder::Builder;
use crate::error::Result;
use crate::norm::Norm;

/// The dense MLP of a layer that has experts too.
pub(crate) struct NormedDense {
    pub mlp: Dense,
    pub norm: Norm,
}

impl FeedForward for NormedDense {
    fn build(&self, builder: &mut Builder, layer: &str, x: ValueId) -> Result<ValueId> {
        let (name, y) =
            (format!("{layer}.post_feedforward_layernorm_1"), self.mlp.build(builder, layer, x)?);
        self.norm.normalize(builder, &name, y, builder.hidden)
    }

    fn size(&self, hidden: usize) -> Size {
        self.mlp.size(hidden)
    }
}

/// Reads the residual stream itself.
pub(crate) struct NormedExperts {
    pub experts: Experts,
    pub norm: Norm,
}

impl FeedForward for NormedExperts {
    fn build(&self, builder: &mut Builder, layer: &str, stream: ValueId) -> Result<ValueId> {
        let (hidden, name) = (builder.hidden, |module: &str| format!("{layer}.{module}"));
        let unit =
            self.norm.without_weight().normalize(builder, &name("router.norm"), stream, hidden)?;
        let gain = builder.parameter(&name("router.scale"), &[hidden], 0.0)?;
        let scaled = builder.graph.op("Mul", &name("router.scale"), [unit, gain], []);
        let shrink = Tensor::scalar((hidden as f32).sqrt().recip());
        let scaled = builder.with_constant("Mul", &name("router/shrink"), scaled, shrink);
        let mut choice = self.experts.choose(builder, layer, scaled)?;

        let by_expert = name("router.per_expert_scale");
        let factors = builder.parameter(&by_expert, &[self.experts.count], 0.0)?;
        let factors = builder.graph.op("Gather", &by_expert, [factors, choice.experts], []);
        choice.weights =
            builder.graph.op("Mul", &name("router/weights"), [choice.weights, factors], []);

        let x =
            self.norm.normalize(builder, &name("pre_feedforward_layernorm_2"), stream, hidden)?;
        let y = self.experts.mix(builder, layer, x, &choice)?;
        self.norm.normalize(builder, &name("post_feedforward_layernorm_2"), y, hidden)
    }

    fn size(&self, hidden: usize) -> Size {
        self.experts.size(hidden)
    }
}
