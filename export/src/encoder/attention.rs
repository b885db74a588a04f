//! Attention in both directions, as ONNX Runtime's fused MultiHeadAttention.

use ortq_graph::{Attribute, DataType, MICROSOFT_DOMAIN, Node, Tensor, ValueId};

use super::description::{Encoder, Positions, Reach};
use crate::builder::{Builder, cast_to, integer};
use crate::error::Result;
use crate::linear::Group;
use crate::rotary::{Angles, Turned};

/// Finite, so that a padding token whose window holds only padding still gets finite values.
const HIDDEN: f32 = -1e9;
/// MPNet gives all tokens from this distance on the same bias.
const FURTHEST: i64 = 128;
const DISTANCE_TABLE: &str = "encoder.relative_attention_bias";

/// What all layers' attention shares, computed once a run.
pub(super) struct Sight {
    /// `[batch, tokens]`, 0 for padding.
    mask: ValueId,
    /// `[1, heads, tokens, tokens]`, added to every layer's scores.
    distance_bias: Option<ValueId>,
    /// `[1, 1, tokens, tokens]`, added to the scores of the layers that have a window.
    window_bias: Option<ValueId>,
    angles: Vec<Angles>,
}

impl Sight {
    pub fn new(
        builder: &mut Builder,
        model: &Encoder,
        mask: ValueId,
        places: ValueId,
    ) -> Result<Self> {
        let column =
            builder.with_constant("Unsqueeze", "distance/from", places, Tensor::vector([1i64]));
        let distances = builder.graph.op("Sub", "distance", [places, column], []);
        let window = model.layers.iter().find_map(|layer| layer.window);
        let mut angles = Vec::new();
        if let Positions::Rotary(rotaries) = &model.positions {
            let shape = builder.graph.op("Shape", "positions/shape", [mask], []);
            let positions = builder.graph.op("Expand", "positions", [places, shape], []);
            for (index, rotary) in rotaries.iter().enumerate() {
                angles.push(rotary.angles(builder, &format!("rotary.{index}"), positions));
            }
        }
        let by_distance = |rows| distance_bias(builder, [rows, model.heads.queries], distances);
        Ok(Self {
            distance_bias: model.distance_buckets.map(by_distance).transpose()?,
            window_bias: window.map(|window| window_bias(builder, window, distances)),
            mask: builder.graph.op("Cast", "mask", [mask], [cast_to(DataType::I32)]),
            angles,
        })
    }

    /// One layer's attention with its projections.
    pub fn attend(
        &self,
        builder: &mut Builder,
        model: &Encoder,
        layer: &str,
        reach: Reach,
        x: ValueId,
    ) -> Result<ValueId> {
        let (heads, bias) = (model.heads, model.attention_bias);
        let name = format!("{layer}.attention");
        let group = Group { layer, modules: &model.names.qkv, widths: &heads.widths(), bias };
        let mut parts = builder.project_apart(&group, x)?;
        if let Some(angles) = self.angles.get(reach.rotary) {
            for (part, (role, turned)) in
                parts.iter_mut().zip([("q", Turned::Queries), ("k", Turned::Keys)])
            {
                *part = angles.rotate(
                    builder,
                    &format!("{name}.{role}_rotary"),
                    *part,
                    heads.queries,
                    turned,
                )?;
            }
        }
        let score_bias = self.window_bias.filter(|_| reach.window.is_some()).or(self.distance_bias);
        let inputs = parts.into_iter().map(Some).chain([None, Some(self.mask)]);
        let node = Node::new("MultiHeadAttention", &name)
            .in_domain(MICROSOFT_DOMAIN)
            .with_inputs(inputs.chain(score_bias.map(Some)))
            .with_attribute("num_heads", integer(heads.queries))
            .with_attribute("mask_filter_value", Attribute::Float(HIDDEN));
        let mixed = builder.add(node)?;
        let output = format!("{layer}.{}", model.names.attention_output);
        builder.linear(&output, mixed, [model.hidden; 2], bias)
    }
}

fn window_bias(builder: &mut Builder, window: usize, distances: ValueId) -> ValueId {
    let apart = builder.graph.op("Abs", "window/apart", [distances], []);
    let is_far =
        builder.with_constant("Greater", "window/is_far", apart, Tensor::scalar(window as i64));
    let far = builder.graph.op("Cast", "window/far", [is_far], [cast_to(DataType::F32)]);
    let bias = builder.with_constant("Mul", "window/hide", far, Tensor::scalar(HIDDEN));
    builder.with_constant("Unsqueeze", "window", bias, Tensor::vector([0i64, 1]))
}

fn distance_bias(builder: &mut Builder, shape: [usize; 2], distances: ValueId) -> Result<ValueId> {
    let step = |step: &str| format!("{DISTANCE_TABLE}/{step}");
    let table = builder.parameter(&format!("{DISTANCE_TABLE}.weight"), &shape, 0.0)?;
    let buckets = Tensor::vector((-FURTHEST..=FURTHEST).map(bucket).collect::<Vec<_>>());
    let by_distance = builder.with_constant("Gather", &step("by_distance"), table, buckets);
    let by_head = builder.graph.op("Transpose", &step("by_head"), [by_distance], []);
    let bounds = [-FURTHEST, FURTHEST]
        .map(|end| builder.graph.constant(&step("bound"), Tensor::scalar(end)));
    let near = builder.graph.op("Clip", &step("near"), [distances, bounds[0], bounds[1]], []);
    let columns = builder.with_constant("Add", &step("columns"), near, Tensor::scalar(FURTHEST));
    let bias = builder.graph.op(
        "Gather",
        DISTANCE_TABLE,
        [by_head, columns],
        [("axis", Attribute::Int(1))],
    );
    Ok(builder.with_constant("Unsqueeze", &step("batch"), bias, Tensor::vector([0i64])))
}

/// T5's 16 buckets a direction: one for each distance under 8, and then two for each doubling.
fn bucket(key_after_query: i64) -> i64 {
    let distance = key_after_query.abs();
    let within = match distance {
        ..8 => distance,
        _ => (8 + i64::from((distance * distance / 64).ilog2())).min(15),
    };
    within + if key_after_query > 0 { 16 } else { 0 }
}
