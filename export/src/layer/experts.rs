//! A mixture of experts: gated MLPs, of which a router chooses a few for each token.

use ortq_graph::{Tensor, ValueId};

use super::dense::Dense;
use super::routing::{Routing, top};
use super::{FeedForward, Size};
use crate::activation::Activation;
use crate::builder::Builder;
use crate::error::Result;
use crate::linear::{Group, Modules};

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";

#[derive(Clone, Copy)]
pub(crate) struct Experts {
    pub names: ExpertNames,
    pub count: usize,
    /// How many of them each token goes to.
    pub chosen: usize,
    /// Of each one's inner activation.
    pub width: usize,
    pub activation: Activation,
    /// Whether a token's weights sum to one over its chosen experts, and not over all.
    pub renormalized: bool,
    /// An MLP that every token goes through as well.
    pub shared: Option<Dense>,
}

/// Relative to the layer. Where a list is given, a checkpoint may use any of its names.
#[derive(Clone, Copy)]
pub(crate) struct ExpertNames {
    /// The router's matrix.
    pub router: &'static [&'static str],
    /// The module that holds the experts, one by one under their numbers unless they are stacked.
    pub experts: &'static str,
    /// All experts' gates and up projections as one tensor.
    pub stacked_inputs: &'static [&'static str],
    /// All their down projections.
    pub stacked_outputs: &'static [&'static str],
}

/// Each token's experts and their weights, both `[batch, tokens, chosen]`.
pub(super) struct Choice {
    pub experts: ValueId,
    pub weights: ValueId,
}

impl FeedForward for Experts {
    fn build(&self, builder: &mut Builder, layer: &str, x: ValueId) -> Result<ValueId> {
        let choice = self.choose(builder, layer, x)?;
        let mixed = self.mix(builder, layer, x, &choice)?;
        let Some(shared) = &self.shared else { return Ok(mixed) };
        let shared = shared.build(builder, layer, x)?;
        let name = format!("{layer}.{}/with_shared", self.names.experts);
        Ok(builder.graph.op("Add", &name, [mixed, shared], []))
    }

    fn size(&self, hidden: usize) -> Size {
        let parameters = hidden as f64 * self.count as f64 * (3 * self.width + 1) as f64;
        let shared =
            self.shared.map_or(Size { parameters: 0.0, widest: 0 }, |mlp| mlp.size(hidden));
        Size { parameters: parameters + shared.parameters, widest: self.width.max(shared.widest) }
    }
}

impl Experts {
    /// Runs the router on `x`.
    pub(super) fn choose(&self, builder: &mut Builder, layer: &str, x: ValueId) -> Result<Choice> {
        let matrix = builder.weights.stored_name(layer, self.names.router);
        let name = matrix.strip_suffix(".weight").unwrap_or(&matrix);
        let mut scores = builder.linear(name, x, [builder.hidden, self.count], false)?;
        let softmax = |builder: &mut Builder, x| {
            builder.graph.op("Softmax", &format!("{name}/softmax"), [x], [])
        };
        if !self.renormalized {
            scores = softmax(builder, scores);
        }
        let count = Tensor::vector([self.chosen as i64]);
        let count = builder.graph.constant(&format!("{name}/chosen"), count);
        let [best, experts] = top(builder, &format!("{name}/choose"), scores, count, true)?;
        let weights = if self.renormalized { softmax(builder, best) } else { best };
        Ok(Choice { experts, weights })
    }

    /// The weighted sum of the chosen experts' answers to `x`.
    pub(super) fn mix(
        &self,
        builder: &mut Builder,
        layer: &str,
        x: ValueId,
        choice: &Choice,
    ) -> Result<ValueId> {
        let name = format!("{layer}.{}", self.names.experts);
        let modules = &self.unstack(builder, layer, &name)?;
        let routing = Routing::new(builder, &name, choice.experts, [self.chosen, self.count])?;
        let widths = &[self.width; 2];

        let sorted = routing.dispatch(builder, x);
        let inner = routing.each_expert(builder, "gate_up", sorted, |builder, expert, x| {
            let layer = &format!("{name}.{expert}");
            builder.project_joined(&Group { layer, modules, widths, bias: false }, x)
        })?;
        let halves = builder.split(&format!("{name}/halves"), inner, widths)?;
        let gate =
            self.activation.apply(&mut builder.graph, &format!("{name}.activation"), halves[0]);
        let inner =
            builder.graph.op("Mul", &format!("{name}.activation/gate"), [gate, halves[1]], []);
        let answers = routing.each_expert(builder, "down", inner, |builder, expert, x| {
            builder.linear(
                &format!("{name}.{expert}.{DOWN}"),
                x,
                [self.width, builder.hidden],
                false,
            )
        })?;
        Ok(routing.combine(builder, answers, choice.weights))
    }

    /// Gives stacked experts names of their own, and returns those of each one's input layers.
    fn unstack(&self, builder: &mut Builder, layer: &str, experts: &str) -> Result<Modules> {
        let weights = &mut builder.weights;
        let inputs = weights.stored_name(layer, self.names.stacked_inputs);
        let is_apart = |tensor| weights.has(&format!("{experts}.0.{DOWN}.{tensor}"));
        if !weights.has(&inputs) && (is_apart("weight") || is_apart("qweight")) {
            return Ok(Modules { packed: GATE_UP, parts: &["gate_proj", "up_proj"] });
        }
        let outputs = weights.stored_name(layer, self.names.stacked_outputs);
        for (stack, module, shape) in [
            (inputs, GATE_UP, [self.count, 2 * self.width, builder.hidden]),
            (outputs, DOWN, [self.count, builder.hidden, self.width]),
        ] {
            weights
                .unstack(&stack, shape, |expert| format!("{experts}.{expert}.{module}.weight"))?;
        }
        Ok(Modules { packed: GATE_UP, parts: &[] })
    }
}
