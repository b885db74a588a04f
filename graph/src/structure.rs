//! Recognizes the parts of a transformer by how nodes are connected, never by their names.

mod norms;
mod operand;
mod origin;
mod quantized;
mod sites;

pub use norms::{Norm, NormKind, Slot, find_norms};
pub use operand::{QuantizedOperand, Scaling, StaticQuantizer};
pub use origin::{Origin, Scope, StoredMatrix};
pub use quantized::{MatMulForm, QuantizedMatMul};
pub use sites::{Product, Site, find_sites};
