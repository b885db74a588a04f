//! The gated delta net (Yang et al., arXiv:2412.06464), as Qwen3.5 has it: linear attention whose
//! state is one matrix a head, however long the text.

use ortq_graph::{Attribute, MICROSOFT_DOMAIN, Node, ValueId};

use super::convolution::CausalConvolution;
use super::{Mixer, Place, Size};
use crate::activation::Activation;
use crate::builder::{Builder, integer};
use crate::error::Result;
use crate::linear::{Group, Modules};
use crate::norm::Norm;

const INPUTS: Modules = Modules {
    packed: "linear_attn.in_proj",
    parts: &[
        "linear_attn.in_proj_qkv",
        "linear_attn.in_proj_z",
        "linear_attn.in_proj_b",
        "linear_attn.in_proj_a",
    ],
};
/// Added to the squared length of each query and key.
const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    /// Those of the queries too. Each serves an equal run of value heads.
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
    /// Of the convolution over queries, keys and values.
    pub taps: usize,
    /// Applied to each head's output.
    pub norm: Norm,
}

impl Mixer for DeltaNet {
    fn build(&self, builder: &mut Builder, place: &Place, x: ValueId) -> Result<ValueId> {
        let name = format!("{}.linear_attn", place.layer);
        let step = |step: &str| format!("{name}/{step}");
        let widths = self.input_widths();
        let group = Group { layer: place.layer, modules: &INPUTS, widths: &widths, bias: false };
        let parts = builder.project_apart(&group, x)?;
        let (qkv, gate, rate, interval) = (parts[0], parts[1], parts[2], parts[3]);

        let convolution = CausalConvolution {
            module: "linear_attn.conv1d",
            taps: self.taps,
            bias: false,
            silu: true,
        };
        let qkv = convolution.build(builder, place, qkv, widths[0])?;
        let [queries, keys, values] = self.unit_queries_and_keys(builder, &name, qkv)?;
        let rate = builder.graph.op("Sigmoid", &step("rate"), [rate], []);
        let decay = self.log_decay(builder, &name, interval)?;
        let shape = [self.value_heads, self.key_size, self.value_size];
        let [past, present] = builder.fixed_state(place.index, "recurrent", &shape)?;
        let node = Node::new("LinearAttention", &name)
            .in_domain(MICROSOFT_DOMAIN)
            .with_inputs([queries, keys, values, past, decay, rate])
            .with_outputs([present])
            .with_attribute("q_num_heads", integer(self.key_heads))
            .with_attribute("kv_num_heads", integer(self.value_heads))
            .with_attribute("scale", Attribute::Float((self.key_size as f32).sqrt().recip()))
            .with_attribute("update_rule", Attribute::string("gated_delta"));
        let mixed = builder.add(node)?;

        let heads = [self.value_heads, self.value_size];
        let mixed = self.norm.normalize_heads(builder, &format!("{name}.norm"), mixed, heads)?;
        let gate = Activation::Silu.apply(&mut builder.graph, &step("gate"), gate);
        let y = builder.graph.op("Mul", &step("gated"), [mixed, gate], []);
        builder.linear(&format!("{name}.out_proj"), y, [self.values(), builder.hidden], false)
    }

    fn size(&self, hidden: usize) -> Size {
        let channels = self.input_widths().iter().sum::<usize>() + self.values();
        Size { parameters: hidden as f64 * channels as f64, widest: self.values() }
    }
}

impl DeltaNet {
    fn keys(&self) -> usize {
        self.key_heads * self.key_size
    }

    fn values(&self) -> usize {
        self.value_heads * self.value_size
    }

    fn input_widths(&self) -> [usize; 4] {
        [2 * self.keys() + self.values(), self.values(), self.value_heads, self.value_heads]
    }

    /// Splits `qkv`, and gives each head's query and key a length of one.
    fn unit_queries_and_keys(
        &self,
        builder: &mut Builder,
        name: &str,
        qkv: ValueId,
    ) -> Result<[ValueId; 3]> {
        let widths = [self.keys(), self.keys(), self.values()];
        let parts = builder.split(&format!("{name}/split"), qkv, &widths)?;
        // The L2 norm as an RMS norm, which ONNX Runtime has one kernel for.
        let size = self.key_size as f32;
        let norm = Norm::Fixed { epsilon: LENGTH_EPSILON / size, gain: size.sqrt().recip() };
        let heads = [self.key_heads, self.key_size];
        let mut unit =
            |role, x| norm.normalize_heads(builder, &format!("{name}.{role}_unit"), x, heads);
        Ok([unit("q", parts[0])?, unit("k", parts[1])?, parts[2]])
    }

    /// `-exp(A_log) * softplus(interval + dt_bias)`
    fn log_decay(&self, builder: &mut Builder, name: &str, interval: ValueId) -> Result<ValueId> {
        let bias = builder.parameter(&format!("{name}.dt_bias"), &[self.value_heads], 0.0)?;
        let speed = builder.parameter(&format!("{name}.A_log"), &[self.value_heads], 0.0)?;
        builder.edit_parameter(speed, |log| -log.exp())?;
        let x = builder.graph.op("Add", &format!("{name}/interval"), [interval, bias], []);
        let x = builder.graph.op("Softplus", &format!("{name}/softplus"), [x], []);
        Ok(builder.graph.op("Mul", &format!("{name}/decay"), [x, speed], []))
    }
}
