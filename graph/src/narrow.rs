//! Makes chosen nodes of a float32 graph compute in float16, with casts at their edges.

mod stream;

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::grouped_attention::{
    self, BIAS, CACHES, HEAD_SINK, KEYS, PASTS, QUERIES, ROTARY_TABLES, VALUES,
};
use crate::{
    Attribute, DataType, Graph, MatMulForm, Node, NodeId, QuantizedMatMul, Result, Tensor,
    TensorType, ValueId,
};

/// A mask must stay finite, or a padding token that sees nothing would give NaN.
const LOWEST_BIAS: f32 = -30_000.0;

/// The inputs that share the outputs' float type. Other norms and softmax are absent on purpose:
/// squares and sums are what overflows.
fn float_inputs(node: &Node) -> &'static [usize] {
    match node.op_type.as_str() {
        grouped_attention::OP_TYPE => &[
            QUERIES,
            KEYS,
            VALUES,
            PASTS[0],
            PASTS[1],
            ROTARY_TABLES[0],
            ROTARY_TABLES[1],
            BIAS,
            HEAD_SINK,
        ],
        "RotaryEmbedding" if !node.domain.is_empty() => &[0, 2, 3],
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => &[0, 1, 2, 3, 4],
        "DequantizeLinear" => &[1],
        "MatMul" | "Add" | "Sub" | "Mul" => &[0, 1],
        "Sigmoid" | "Gelu" | "Relu" | "Tanh" | "Reshape" | "Split" | "Transpose" | "Slice"
        | "Gather" => &[0],
        _ => &[],
    }
}

impl Graph {
    /// The fused attention nodes whose cache is float32.
    pub fn float32_attention(&self) -> BTreeSet<NodeId> {
        let is_wide = |node: &Node| {
            let declared = node.input(PASTS[0]).and_then(|past| self.value(past).tensor_type());
            node.is_grouped_attention() && declared.is_some_and(|past| past.dtype == DataType::F32)
        };
        self.nodes().filter(|(_, node)| is_wide(node)).map(|(id, _)| id).collect()
    }

    /// Weight-only MatMuls, fused attention, and the simple steps that follow only from those,
    /// unless they touch a value in `too_large`. The residual stream is never among them.
    pub fn narrowable(&self, too_large: &HashSet<ValueId>) -> Result<BTreeSet<NodeId>> {
        let (attention, mut chosen) = (self.float32_attention(), BTreeSet::new());
        for id in self.topological_order()? {
            let node = self.node(id);
            let is_narrow = |value: ValueId| {
                self.value(value).producer().is_some_and(|id| chosen.contains(&id))
            };
            let mut activations = self.activations_read(node).peekable();
            let follows = activations.peek().is_some() && activations.all(is_narrow);
            let weight = self.narrowable_weight(id);
            let is_wanted = match node.op_type.as_str() {
                "DequantizeLinear" => false,
                "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => false,
                "MatMul" if self.reads_quantized(node, 1) => weight.is_some(),
                _ => follows || attention.contains(&id),
            };
            if is_wanted && !self.activations(id).any(|value| too_large.contains(&value)) {
                chosen.extend(weight.into_iter().chain([id]));
            }
        }
        Ok(chosen)
    }

    /// The float values of a narrowable node whose size depends on the text.
    pub fn activations(&self, id: NodeId) -> impl Iterator<Item = ValueId> + '_ {
        let node = self.node(id);
        let is_weight = node.is_dequantize();
        self.activations_read(node).chain(node.writes()).filter(move |_| !is_weight)
    }

    /// Makes these nodes compute in float16, with casts where they meet the others.
    /// With `with_cache`, the graph then takes and gives attention's cache as float16 too.
    pub fn narrow(&mut self, nodes: &BTreeSet<NodeId>, with_cache: bool) -> Result<()> {
        let mut halves = HashMap::new();
        for id in self.topological_order()?.into_iter().filter(|id| nodes.contains(id)) {
            let mut node = self.node(id).clone();
            let retyped = if with_cache { self.retype_cache(&node) } else { Vec::new() };
            for &slot in float_inputs(&node) {
                let Some(wide) = node.input(slot).filter(|wide| !retyped.contains(wide)) else {
                    continue;
                };
                let is_mask = node.is_grouped_attention() && slot == BIAS;
                node.inputs[slot] =
                    Some(*halves.entry(wide).or_insert_with(|| self.halved(wide, is_mask)));
            }
            let mut casts = Vec::new();
            for output in node.outputs.iter_mut().flatten().filter(|wide| !retyped.contains(wide)) {
                let name = self.value(*output).name().to_owned();
                let half = self.add_value(&format!("{name}/half"));
                halves.insert(*output, half);
                let cast = Node::new("Cast", &format!("{name}/widen"))
                    .with_inputs([half])
                    .with_outputs([*output]);
                casts.push(cast.with_attribute("to", Attribute::Int(DataType::F32.0.into())));
                *output = half;
            }
            self.replace_node(id, node)?;
            casts.into_iter().try_for_each(|cast| self.add_node(cast).map(drop))?;
        }
        self.prune();
        Ok(())
    }

    fn activations_read<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = ValueId> + 'a {
        let count = match node.op_type.as_str() {
            grouped_attention::OP_TYPE => 3,
            "RotaryEmbedding" => 1,
            _ => usize::MAX,
        };
        let slots = float_inputs(node)
            .iter()
            .take(count)
            .filter(|slot| !self.reads_quantized(node, **slot));
        slots
            .filter_map(|slot| node.input(*slot))
            .filter(|value| self.constant_value(*value).is_none())
    }

    fn reads_quantized(&self, node: &Node, slot: usize) -> bool {
        let source = node.input(slot).and_then(|value| self.producer(value));
        source.is_some_and(Node::is_dequantize)
    }

    /// The DequantizeLinear of a weight-only MatMul whose scales are stored as float16.
    fn narrowable_weight(&self, id: NodeId) -> Option<NodeId> {
        let QuantizedMatMul { form, node, weight, .. } = QuantizedMatMul::at(self, id)?;
        let is_weight_only =
            form == MatMulForm::MatMul && weight.is_plain_qdq() && !self.reads_quantized(node, 0);
        let is_half = weight.scales.as_ref()?.matrix()?.tensor.dtype() == DataType::F16;
        (is_weight_only && is_half).then_some(weight.dequantizer()?.0)
    }

    /// Declares as float16 the cache tensors that this node alone touches, and lists them.
    fn retype_cache(&mut self, node: &Node) -> Vec<ValueId> {
        let pairs = CACHES
            .iter()
            .filter_map(|&(past, present)| Some([node.input(past)?, node.output(present)?]));
        let is_own = |&[past, present]: &[ValueId; 2]| {
            node.is_grouped_attention()
                && self.inputs.contains(&past)
                && self.sole_consumer(past).is_some()
                && self.value(present).consumers().is_empty()
        };
        let values: Vec<_> = pairs.filter(is_own).flatten().collect();
        for &value in &values {
            let declared = self.value(value).tensor_type();
            self.set_type(value, declared.map(|wide| TensorType { dtype: DataType::F16, ..wide }));
        }
        values
    }

    fn halved(&mut self, mut wide: ValueId, is_mask: bool) -> ValueId {
        let name = self.value(wide).name().to_owned();
        if is_mask {
            let lowest = self.constant(&format!("{name}/lowest"), Tensor::scalar(LOWEST_BIAS));
            wide = self.op("Max", &format!("{name}/bounded"), [wide, lowest], []);
        }
        self.op(
            "Cast",
            &format!("{name}/narrow"),
            [wide],
            [("to", Attribute::Int(DataType::F16.0.into()))],
        )
    }
}
