//! ONNX Runtime's GroupQueryAttention: its name, and the places of its inputs and outputs.

use crate::Node;

/// Its operator type.
pub const OP_TYPE: &str = "GroupQueryAttention";

/// The queries, or all three packed together.
pub const QUERIES: usize = 0;
/// Absent where they are packed.
pub const KEYS: usize = 1;
/// Likewise.
pub const VALUES: usize = 2;
/// The inputs that hold the cached keys and values.
pub const PASTS: [usize; 2] = [3, 4];
/// Each sequence's last slot in the cache, with the new tokens.
pub const LAST_SLOTS: usize = 5;
/// The length of the longest sequence.
pub const TOTAL_LENGTH: usize = 6;
/// The cosines and sines, where the node does the rotary positions itself.
pub const ROTARY_TABLES: [usize; 2] = [7, 8];
/// Added to the scores.
pub const BIAS: usize = 10;
/// A learned score that takes weight and has no value.
pub const HEAD_SINK: usize = 11;
/// Those of a quantized cache's keys and values.
pub const CACHE_SCALES: [usize; 2] = [12, 13];

/// The outputs that continue [`PASTS`]. A node without them only reads its cache.
pub const PRESENTS: [usize; 2] = [1, 2];
/// For the keys and for the values, the input with the output that continues it.
pub const CACHES: [(usize, usize); 2] = [(PASTS[0], PRESENTS[0]), (PASTS[1], PRESENTS[1])];

impl Node {
    /// Whether it is a GroupQueryAttention.
    pub fn is_grouped_attention(&self) -> bool {
        self.op_type == OP_TYPE
    }
}
