//! Recognizes a quantized MatMul, in the forms that any tool writes.

use super::operand::{QuantizedOperand, Slots};
use super::origin::Scope;
use crate::{Graph, Node, NodeId, ValueId};

/// The operator that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MatMulForm {
    /// A MatMul behind DequantizeLinear, which ONNX Runtime may fuse.
    MatMul,
    /// A Gemm behind DequantizeLinear. Its attributes may transpose and scale the operands.
    Gemm,
    /// An operator that multiplies integers itself: MatMulInteger, MatMulIntegerToFloat,
    /// DynamicQuantizeMatMul, QLinearMatMul, QGemm or QAttention.
    Integer,
    /// MatMulNBits: a float activation, and a blockwise weight that is packed into bytes.
    NBits,
}

/// A matrix multiplication whose second operand is quantized.
///
/// It describes and does not judge: each caller asks for the form that it can handle.
///
/// ```
/// use ortq_graph::{DataType, Granularity, Graph, QuantizedMatMul, QuantizedWeight, Tensor, TensorType};
///
/// # fn main() -> Result<(), ortq_graph::Error> {
/// let mut graph = Graph::new("layer");
/// let x = graph.add_input("x", TensorType::any_shape(DataType::F32));
/// let weight = QuantizedWeight {
///     integers: graph.constant("w", Tensor::from_values([2, 2], vec![1i8, 2, 3, 4])?),
///     scales: graph.constant("scales", Tensor::vector([0.5f32, 0.25])),
///     zero_points: None,
///     granularity: Granularity::Column,
/// };
/// let weight = graph.dequantize_weight("w", weight);
/// graph.op("MatMul", "projection", [x, weight], []);
///
/// let found = QuantizedMatMul::all(&graph);
/// assert!(found[0].activation.is_none());
/// assert_eq!(found[0].weight.dtype(), Some(DataType::I8));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedMatMul<'a> {
    /// The graph or branch that holds the node, and in which the ids here hold.
    pub graph: &'a Graph,
    /// The id of `node`.
    pub id: NodeId,
    /// The node that multiplies.
    pub node: &'a Node,
    /// What kind of operator that is.
    pub form: MatMulForm,
    /// The activation, as the node reads it.
    pub input: ValueId,
    /// What the node writes.
    pub output: ValueId,
    /// `None` if the activation reaches the node in float, never having been rounded.
    pub activation: Option<QuantizedOperand<'a>>,
    /// The second operand. Inside attention it can be another activation, which is not
    /// [stored](QuantizedOperand::stored).
    pub weight: QuantizedOperand<'a>,
}

impl<'a> QuantizedMatMul<'a> {
    /// What this node of the graph multiplies, if it is a quantized MatMul.
    pub fn at(graph: &'a Graph, id: NodeId) -> Option<Self> {
        Self::in_scope(&Scope::root(graph), id)
    }

    /// Those of a graph, and then those of its branches.
    pub fn all(graph: &'a Graph) -> Vec<Self> {
        let of_scope = |scope: Scope<'a>| {
            scope.graph().nodes().filter_map(move |(id, _)| Self::in_scope(&scope, id))
        };
        Scope::all(graph).into_iter().flat_map(of_scope).collect()
    }

    fn in_scope(scope: &Scope<'a>, id: NodeId) -> Option<Self> {
        let (graph, node) = (scope.graph(), scope.graph().node(id));
        let (input, output) = (node.input(0)?, node.output(0)?);
        let qdq = |form| {
            let weight = QuantizedOperand::behind(scope, node.input(1)?)?;
            Some((form, QuantizedOperand::behind(scope, input), weight))
        };
        let (form, activation, weight) = match node.op_type.as_str() {
            "MatMul" if node.domain.is_empty() => qdq(MatMulForm::MatMul)?,
            "Gemm" if node.domain.is_empty() => qdq(MatMulForm::Gemm)?,
            "MatMulNBits" => (MatMulForm::NBits, None, QuantizedOperand::packed(scope, node)?),
            op_type => {
                let (activation, weight) = integer_slots(op_type)?;
                let operand = |slots, axis| QuantizedOperand::in_slots(scope, node, slots, axis, 0);
                let activation = activation.and_then(|slots| operand(slots, -2));
                (MatMulForm::Integer, activation, operand(weight, -1)?)
            }
        };
        Some(Self { graph, id, node, form, input, output, activation, weight })
    }

    /// Whether it is written as a MatMul or Gemm behind DequantizeLinear.
    pub fn is_qdq(&self) -> bool {
        matches!(self.form, MatMulForm::MatMul | MatMulForm::Gemm)
    }

    /// Whether both operands are integers by the time they meet, so that an integer kernel may run.
    pub fn multiplies_integers(&self) -> bool {
        self.form == MatMulForm::Integer || self.activation.is_some()
    }
}

/// Where an integer operator takes its activation, unless that is float, and its weight.
fn integer_slots(op_type: &str) -> Option<(Option<Slots>, Slots)> {
    Some(match op_type {
        "MatMulInteger" => (Some(Slots(0, None, 2)), Slots(1, None, 3)),
        "MatMulIntegerToFloat" => (Some(Slots(0, Some(2), 4)), Slots(1, Some(3), 5)),
        "DynamicQuantizeMatMul" => (None, Slots(1, Some(2), 3)),
        "QLinearMatMul" | "QGemm" => (Some(Slots(0, Some(1), 2)), Slots(3, Some(4), 5)),
        "QAttention" => (Some(Slots(0, Some(3), 6)), Slots(1, Some(4), 7)),
        _ => return None,
    })
}
