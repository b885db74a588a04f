//! Self-attention with its cache, as ONNX Runtime's fused GroupQueryAttention.

mod projection;

use ortq_graph::grouped_attention;
use ortq_graph::{Attribute, DataType, Dim, MICROSOFT_DOMAIN, Node, TensorType, ValueId, names};

use super::{Mixer, Place, Size};
use crate::builder::{ALL_TOKENS, BATCH, Builder, PAST_TOKENS, integer};
use crate::error::Result;
use crate::frequencies::Frequencies;
use crate::heads::Heads;
use crate::linear::Modules;
use crate::norm::Norm;
use crate::rotary::Rotary;
use ortq_folder::Rope;

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub names: AttentionNames,
    pub heads: Heads,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Applied to each head's query and key.
    pub head_norm: Option<Norm>,
    /// Applied to each head's value.
    pub value_norm: Option<Norm>,
    pub keys: Keys,
    /// Whether the query projection also gives a sigmoid gate for the output, head by head.
    pub gated: bool,
    /// Which of the architecture's rotaries turns the queries and keys.
    pub rotary: Option<usize>,
    /// How many tokens attention sees, the current one included.
    pub window: Option<usize>,
    /// The factor on attention scores.
    pub scale: f32,
    /// The soft cap on attention scores.
    pub cap: Option<f32>,
}

/// Where keys and values come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keys {
    /// A projection each.
    Own,
    /// One projection for both.
    AlsoValues,
    /// The cache of this earlier layer.
    SharedWith(usize),
}

/// Where the checkpoint keeps each part, relative to the layer.
#[derive(Clone, Copy)]
pub(crate) struct AttentionNames {
    pub module: &'static str,
    pub qkv: Modules,
    pub output: &'static str,
    /// Of queries and of keys, relative to `module`.
    pub head_norms: [&'static str; 2],
}

impl Mixer for Attention {
    fn build(&self, builder: &mut Builder, place: &Place, x: ValueId) -> Result<ValueId> {
        let name = format!("{}.{}", place.layer, self.names.module);
        let (qkv, gate) = self.project(builder, &name, place, x)?;
        let mut mixed = self.attend(builder, &name, place, &qkv)?;
        if let Some(gate) = gate {
            let open = builder.graph.op("Sigmoid", &format!("{name}/gate"), [gate], []);
            mixed = builder.graph.op("Mul", &format!("{name}/gated"), [mixed, open], []);
        }
        let output = format!("{}.{}", place.layer, self.names.output);
        builder.linear(&output, mixed, [self.heads.widths()[0], builder.hidden], self.output_bias)
    }

    fn size(&self, hidden: usize) -> Size {
        let (projected, mixed) = (self.projected_widths(), self.heads.widths()[0]);
        let channels = projected.iter().sum::<usize>() + mixed;
        Size { parameters: hidden as f64 * channels as f64, widest: mixed }
    }
}

impl Attention {
    /// Causal attention over all tokens, with no biases and no positions of its own.
    pub fn new(names: AttentionNames, heads: Heads) -> Self {
        Self {
            names,
            heads,
            qkv_bias: false,
            output_bias: false,
            head_norm: None,
            value_norm: None,
            keys: Keys::Own,
            gated: false,
            rotary: None,
            window: None,
            scale: heads.usual_scale(),
            cap: None,
        }
    }

    /// The same, with or without a bias on every linear layer.
    pub fn biased(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    /// `rope` as an entry of the architecture's rotaries, for layers with these heads and head norms.
    pub fn rotary_for(&self, rope: &Rope) -> Rotary {
        let may_pack = self.head_norm.is_none();
        Rotary {
            frequencies: Frequencies::of(rope),
            heads: self.heads,
            may_pack,
            query_growth: None,
        }
    }

    /// The layer's past keys and values, and its present ones.
    fn cache(&self, builder: &mut Builder, index: usize) -> Result<[Vec<ValueId>; 2]> {
        let roles = ["key", "value"];
        if let Keys::SharedWith(earlier) = self.keys {
            let filled =
                roles.map(|role| builder.graph.value_named(&names::present(earlier, role)));
            return Ok([filled.into(), Vec::new()]);
        }
        let declared = |tokens| {
            let shape = [
                Dim::named(BATCH),
                Dim::Fixed(self.heads.keys),
                Dim::named(tokens),
                Dim::Fixed(self.heads.size),
            ];
            TensorType::new(DataType::F32, shape)
        };
        let (mut past, mut present) = (Vec::new(), Vec::new());
        for role in roles {
            past.push(builder.graph.add_input(&names::past(index, role), declared(PAST_TOKENS)));
            let name = names::present(index, role);
            let output = builder.graph.add_value(&name);
            builder.graph.add_output(output, &name, declared(ALL_TOKENS))?;
            present.push(output);
        }
        Ok([past, present])
    }

    fn attend(
        &self,
        builder: &mut Builder,
        name: &str,
        place: &Place,
        qkv: &[ValueId],
    ) -> Result<ValueId> {
        let (heads, &Place { index, mask, .. }) = (self.heads, place);
        let [past, present] = self.cache(builder, index)?;
        let mut inputs: Vec<_> = (0..3).map(|part| qkv.get(part).copied()).collect();
        inputs.extend(past.into_iter().map(Some));
        inputs.extend([
            Some(mask.last_slots),
            Some(mask.total_length),
            None,
            None,
            None,
            Some(mask.bias),
        ]);
        let mut node = Node::new(grouped_attention::OP_TYPE, name)
            .in_domain(MICROSOFT_DOMAIN)
            .with_inputs(inputs)
            .with_outputs(present)
            .with_attribute("num_heads", integer(heads.queries))
            .with_attribute("kv_num_heads", integer(heads.keys))
            .with_attribute("scale", Attribute::Float(self.scale));
        if let Some(window) = self.window {
            node = node.with_attribute("local_window_size", integer(window));
        }
        if let Some(cap) = self.cap {
            node = node.with_attribute("softcap", Attribute::Float(cap));
        }
        builder.add(node)
    }
}
