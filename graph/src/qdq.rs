//! Emits QuantizeLinear and DequantizeLinear in the forms that ONNX Runtime fuses rightly.

use crate::{Attribute, DataType, Graph, Tensor, ValueId};

/// Which elements of a `[K, N]` weight share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    /// Scales are `[N]`. The only form that an integer MatMul takes.
    Column,
    /// Scales are `[ceil(K / size), N]`. Fuses to MatMulNBits under float activations.
    Block(usize),
}

/// The graph values that hold one quantized `[K, N]` weight.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedWeight {
    /// The rounded weight, of 4 or 8 bits.
    pub integers: ValueId,
    /// float32; see [`Graph::scales`].
    pub scales: ValueId,
    /// Shaped like the scales and typed like the integers. `None` means all zero.
    pub zero_points: Option<ValueId>,
    /// Which elements share a scale and a zero point.
    pub granularity: Granularity,
}

impl Graph {
    /// Stores scales in the float type they come in, and returns them as float32.
    /// ONNX Runtime folds the Cast before it fuses, so narrow scales cost only less disk.
    pub fn scales(&mut self, name: &str, scales: Tensor) -> ValueId {
        let is_wide = scales.dtype() == DataType::F32;
        let stored = self.constant(name, scales);
        if is_wide {
            return stored;
        }
        let to = ("to", Attribute::Int(DataType::F32.0.into()));
        self.op("Cast", &format!("{name}/widen"), [stored], [to])
    }

    /// Adds the DequantizeLinear of a weight. It fuses only if one MatMul alone reads it.
    pub fn dequantize_weight(&mut self, name: &str, weight: QuantizedWeight) -> ValueId {
        let inputs = [weight.integers, weight.scales].into_iter().chain(weight.zero_points);
        let attributes = match weight.granularity {
            Granularity::Column => vec![("axis", Attribute::Int(1))],
            Granularity::Block(size) => {
                vec![("axis", Attribute::Int(0)), ("block_size", Attribute::Int(size as i64))]
            }
        };
        self.op("DequantizeLinear", &format!("{name}/dequantize"), inputs, attributes)
    }

    /// Passes an activation through uint8 with one static scale.
    pub fn quantize_activation(
        &mut self,
        name: &str,
        x: ValueId,
        scale: f32,
        zero_point: u8,
    ) -> ValueId {
        let scale = self.constant(&format!("{name}/scale"), Tensor::scalar(scale));
        let zero = self.constant(&format!("{name}/zero_point"), Tensor::scalar(zero_point));
        let integers = self.op("QuantizeLinear", &format!("{name}/quantize"), [x, scale, zero], []);
        self.op("DequantizeLinear", &format!("{name}/dequantize"), [integers, scale, zero], [])
    }
}
