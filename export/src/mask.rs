//! What fused attention needs to know about the mask, computed once a run for all layers.

use ortq_graph::{Attribute, DataType, Tensor, ValueId};

use crate::builder::{Builder, cast_to};

/// Finite, so that a padding token, which may see nothing, still gets finite values.
const HIDDEN: f32 = -1e9;

pub(crate) struct Mask {
    /// How many sequences there are, as a vector of one number.
    pub batch: ValueId,
    /// For each row, the cache slot of its newest token.
    pub last_slots: ValueId,
    pub total_length: ValueId,
    /// `[batch, 1, new tokens, all tokens]`, added to the attention scores.
    pub bias: ValueId,
    /// `[batch, new tokens, 1]`: zero for padding, and one for the rest.
    pub real_tokens: ValueId,
}

impl Builder {
    /// Padding keeps its cache slots and is hidden by the bias, so it may lie on either side or
    /// between tokens. Lengths come from the mask, since the cache may be a larger, shared buffer.
    pub fn mask(&mut self, ids: ValueId, mask: ValueId) -> Mask {
        let mut length = |name, of, axis| {
            let range = [("start", Attribute::Int(axis)), ("end", Attribute::Int(axis + 1))];
            self.graph.op("Shape", name, [of], range)
        };
        let (batch, new, total) =
            (length("mask/batch", ids, 0), length("mask/new", ids, 1), length("mask/all", mask, 1));

        let narrow = self.graph.op("Cast", "mask/all_int32", [total], [cast_to(DataType::I32)]);
        let total_length = self.graph.op("Squeeze", "mask/total_length", [narrow], []);
        let last = self.with_constant("Sub", "mask/last_slot", narrow, Tensor::scalar(1i32));
        let last_slots = self.graph.op("Expand", "mask/last_slots", [last, batch], []);

        let visible = self.graph.op("Cast", "mask/visible", [mask], [cast_to(DataType::BOOL)]);
        let shown = self.graph.constant("mask/shown", Tensor::scalar(0f32));
        let hidden = self.graph.constant("mask/hidden", Tensor::scalar(HIDDEN));
        let by_key = self.graph.op("Where", "mask/by_key", [visible, shown, hidden], []);
        let row = self.with_constant("Unsqueeze", "mask/row", by_key, Tensor::vector([1i64, 2]));
        let shape =
            self.graph.op("Concat", "mask/shape", [new, total], [("axis", Attribute::Int(0))]);
        Mask {
            batch,
            last_slots,
            total_length,
            bias: self.graph.op("Expand", "mask/bias", [row, shape], []),
            real_tokens: self.real_tokens(visible, new, total),
        }
    }

    fn real_tokens(&mut self, visible: ValueId, new: ValueId, total: ValueId) -> ValueId {
        let past = self.graph.op("Sub", "mask/past", [total, new], []);
        let axis = self.graph.constant("mask/token_axis", Tensor::vector([1i64]));
        let latest = self.graph.op("Slice", "mask/latest", [visible, past, total, axis], []);
        let real = self.graph.op("Cast", "mask/real", [latest], [cast_to(DataType::F32)]);
        self.with_constant("Unsqueeze", "mask/real_tokens", real, Tensor::vector([2i64]))
    }
}
