//! One side of a quantized MatMul: its integers, and the scales and zero points that go with them.

use super::origin::{Origin, Scope};
use crate::{DataType, Granularity, Node, NodeId, Tensor, ValueId};

/// Which elements share a scale. Axes are as the graph gives them, so they may be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// One scale for all.
    PerTensor,
    /// One scale for each index along this axis.
    PerAxis(i64),
    /// One scale for each run of elements along an axis.
    Blockwise {
        /// The axis that is cut into blocks.
        axis: i64,
        /// The elements in a block.
        size: usize,
    },
    /// The scales are computed at run time, or applied by another node.
    Unknown,
}

/// An activation or a weight that is held as integers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedOperand<'a> {
    /// From the MatMul back to its DequantizeLinear. `None` if the operator takes integers itself.
    pub dequantized: Option<Origin<'a>>,
    /// A stored tensor, or the output of a node such as QuantizeLinear.
    pub integers: Origin<'a>,
    /// `None` if the operator leaves scaling to a later node, as MatMulInteger does.
    pub scales: Option<Origin<'a>>,
    /// `None` if they are left out, and so take the operator's default.
    pub zero_points: Option<Origin<'a>>,
    /// Which elements share a scale.
    pub scaling: Scaling,
    /// The width of elements that are packed into bytes, as MatMulNBits's are.
    packed_bits: Option<usize>,
}

/// A float value that passes through a QuantizeLinear and a DequantizeLinear, both with the same
/// constant float32 scale and uint8 zero point.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StaticQuantizer {
    /// What the QuantizeLinear reads.
    pub input: ValueId,
    /// The step between two integers.
    pub scale: f32,
    /// The integer that stands for zero.
    pub zero_point: u8,
}

/// Which inputs of a node hold an operand's integers, scales and zero points.
#[derive(Clone, Copy)]
pub(super) struct Slots(pub usize, pub Option<usize>, pub usize);

impl<'a> QuantizedOperand<'a> {
    /// The operand that a DequantizeLinear turns into this value.
    pub(crate) fn behind(scope: &Scope<'a>, value: ValueId) -> Option<Self> {
        let origin = scope.origin(value);
        let node = origin.producer().filter(|node| node.is_dequantize())?;
        let (axis, block) = (node.int("axis").unwrap_or(1), node.int("block_size").unwrap_or(0));
        let operand = Self::in_slots(&origin.scope, node, Slots(0, Some(1), 2), axis, block)?;
        Some(Self { dequantized: Some(origin), ..operand })
    }

    /// The weight of a MatMulNBits.
    pub(super) fn packed(scope: &Scope<'a>, node: &Node) -> Option<Self> {
        let operand =
            Self::in_slots(scope, node, Slots(1, Some(2), 3), 0, node.int("block_size")?)?;
        let bits = node.int("bits").unwrap_or(4).try_into().ok()?;
        Some(Self { packed_bits: Some(bits), ..operand })
    }

    pub(super) fn in_slots(
        scope: &Scope<'a>,
        node: &Node,
        Slots(integers, scales, zero_points): Slots,
        axis: i64,
        block_size: i64,
    ) -> Option<Self> {
        let scales = scales.and_then(|slot| node.input(slot));
        // Scales may themselves be stored quantized.
        let stored_scales = scales.and_then(|scales| scope.origin_through_qdq(scales).constant());
        let scaling = match (usize::try_from(block_size), stored_scales.map(Tensor::element_count))
        {
            (Ok(size @ 1..), _) => Scaling::Blockwise { axis, size },
            (Ok(0), Some(1)) => Scaling::PerTensor,
            (Ok(0), Some(2..)) => Scaling::PerAxis(axis),
            _ => Scaling::Unknown,
        };
        Some(Self {
            dequantized: None,
            integers: scope.origin(node.input(integers)?),
            scales: scales.map(|value| scope.origin(value)),
            zero_points: node.input(zero_points).map(|value| scope.origin(value)),
            scaling,
            packed_bits: None,
        })
    }

    /// Its DequantizeLinear. The id holds in the graph of [`Self::dequantized`]'s scope.
    pub fn dequantizer(&self) -> Option<(NodeId, &'a Node)> {
        let Origin { scope, source, .. } = self.dequantized.as_ref()?;
        let id = scope.graph().value(*source).producer()?;
        Some((id, scope.graph().node(id)))
    }

    /// The casts and changes of layout between its DequantizeLinear and the MatMul.
    pub fn steps(&self) -> &[&'a Node] {
        self.dequantized.as_ref().map_or(&[], |origin| &origin.steps)
    }

    /// Whether the MatMul reads it straight from a standard DequantizeLinear that gives the type
    /// of its scales. Only then do the other fields say exactly what is multiplied.
    pub fn is_plain_qdq(&self) -> bool {
        let is_plain = |node: &Node| node.domain.is_empty() && node.int("output_dtype").is_none();
        self.steps().is_empty() && self.dequantizer().is_some_and(|(_, node)| is_plain(node))
    }

    /// The tensor in the file: the integers, or floats that a QuantizeLinear rounds at run time.
    /// `None` for an activation.
    pub fn stored(&self) -> Option<&'a Tensor> {
        self.integers.scope.origin_through_qdq(self.integers.source).constant()
    }

    /// The type of the integers, where the graph tells it. MatMulNBits packs its own into uint8.
    pub fn dtype(&self) -> Option<DataType> {
        let of_quantizer = |node: &Node| match node.input(2) {
            Some(zero_points) => self.integers.scope.origin(zero_points).dtype(),
            None => match node.int("output_dtype").unwrap_or(0) {
                0 => Some(DataType::U8),
                number => number.try_into().ok().map(DataType),
            },
        };
        let quantizer = self.integers.producer().filter(|node| node.is_quantize());
        let of_zero_points = || self.zero_points.as_ref()?.dtype();
        self.integers.dtype().or_else(|| of_quantizer(quantizer?)).or_else(of_zero_points)
    }

    /// The width of one integer.
    pub fn bits(&self) -> Option<usize> {
        self.packed_bits.or_else(|| self.dtype()?.bits())
    }

    /// The scaling of a `[K, N]` weight, if it is one of the two that ortq writes.
    pub fn granularity(&self) -> Option<Granularity> {
        match self.scaling {
            Scaling::PerAxis(1 | -1) => Some(Granularity::Column),
            Scaling::Blockwise { axis: 0 | -2, size } => Some(Granularity::Block(size)),
            _ => None,
        }
    }

    /// The quantizer of an activation, if it has the form that
    /// [`Graph::quantize_activation`](crate::Graph::quantize_activation) writes.
    pub fn static_quantizer(&self) -> Option<StaticQuantizer> {
        let grid = |scope: &Scope, node: &Node| {
            let scalar = |slot| {
                let tensor = scope.graph().constant_value(node.input(slot)?);
                tensor.filter(|tensor| tensor.element_count() == 1)
            };
            Some((scalar(1)?.to_vec::<f32>().ok()?[0], scalar(2)?.to_vec::<u8>().ok()?[0]))
        };
        let is_standard = |node: &&Node| node.is_quantize() && node.domain.is_empty();
        let quantize = self.integers.producer().filter(is_standard)?;
        let (scale, zero_point) = grid(&self.integers.scope, quantize)?;
        let undone = grid(&self.dequantized.as_ref()?.scope, self.dequantizer()?.1)?;
        let quantizer = StaticQuantizer { input: quantize.input(0)?, scale, zero_point };
        (self.is_plain_qdq() && self.integers.steps.is_empty() && undone == (scale, zero_point))
            .then_some(quantizer)
    }
}
