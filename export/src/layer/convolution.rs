//! LFM2's gated short convolution, and the causal convolution that the gated delta net shares.

use ortq_graph::{Attribute, MICROSOFT_DOMAIN, Node, ValueId};

use super::{Mixer, Place, Size};
use crate::builder::Builder;
use crate::error::Result;
use crate::linear::{Group, Modules};

/// A convolution of each channel by itself over the latest tokens. Its state is their inputs.
#[derive(Clone, Copy)]
pub(crate) struct CausalConvolution {
    /// Relative to the layer.
    pub module: &'static str,
    /// How many tokens it sees, the current one included.
    pub taps: usize,
    pub bias: bool,
    /// Whether SiLU follows.
    pub silu: bool,
}

impl CausalConvolution {
    /// Padding enters as zeros, so a sequence after it starts as if it stood alone.
    pub fn build(
        &self,
        builder: &mut Builder,
        place: &Place,
        x: ValueId,
        channels: usize,
    ) -> Result<ValueId> {
        let name = format!("{}.{}", place.layer, self.module);
        let step = |step: &str| format!("{name}/{step}");
        let swap = || [("perm", Attribute::Ints(vec![0, 2, 1]))];
        let weight =
            builder.parameter(&format!("{name}.weight"), &[channels, 1, self.taps], 0.0)?;
        let bias = self.bias.then(|| builder.parameter(&format!("{name}.bias"), &[channels], 0.0));
        let [past, present] =
            builder.fixed_state(place.index, "conv", &[channels, self.taps - 1])?;

        let x = builder.graph.op("Mul", &step("unpadded"), [x, place.mask.real_tokens], []);
        let x = builder.graph.op("Transpose", &step("channels_first"), [x], swap());
        let node = Node::new("CausalConvWithState", &name)
            .in_domain(MICROSOFT_DOMAIN)
            .with_inputs([Some(x), Some(weight), bias.transpose()?, Some(past)])
            .with_outputs([present])
            .with_attribute(
                "activation",
                Attribute::string(if self.silu { "silu" } else { "none" }),
            );
        let y = builder.add(node)?;
        Ok(builder.graph.op("Transpose", &step("tokens_first"), [y], swap()))
    }
}

/// A causal convolution with a gate before it and one after it.
#[derive(Clone, Copy)]
pub(crate) struct ShortConvolution {
    pub taps: usize,
    /// On the convolution and both linear layers.
    pub bias: bool,
}

impl Mixer for ShortConvolution {
    fn build(&self, builder: &mut Builder, place: &Place, x: ValueId) -> Result<ValueId> {
        let (&Self { taps, bias }, layer, hidden) = (self, place.layer, builder.hidden);
        let modules = &Modules { packed: "conv.in_proj", parts: &[] };
        let parts =
            builder.project_apart(&Group { layer, modules, widths: &[hidden; 3], bias }, x)?;
        let (gate_in, gate_out, x) = (parts[0], parts[1], parts[2]);
        let x = builder.graph.op("Mul", &format!("{layer}.conv/gate_in"), [gate_in, x], []);
        let convolution = CausalConvolution { module: "conv.conv", taps, bias, silu: false };
        let y = convolution.build(builder, place, x, hidden)?;
        let y = builder.graph.op("Mul", &format!("{layer}.conv/gate_out"), [gate_out, y], []);
        builder.linear(&format!("{layer}.conv.out_proj"), y, [hidden, hidden], bias)
    }

    fn size(&self, hidden: usize) -> Size {
        Size { parameters: 4.0 * hidden as f64 * hidden as f64, widest: hidden }
    }
}
